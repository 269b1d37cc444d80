"""Values at the ends of their range reach every backend in a form that it can serve."""

import pytest
import torch

import xsplit
from xsplit._gate import Dense, Mla, Sparse, assert_close
from xsplit._planning.scalars import fixed_fields
from xsplit._runtime import prepared
from xsplit._spec import abi

CPU = torch.device("cpu")


@pytest.mark.parametrize("cap", [1e30, 1e38, 3.4e38, 1e300, 10**400], ids=lambda cap: str(cap)[:7])
def test_a_huge_softcap_is_none(cap):
    call = Dense((40, 7)).build(CPU)
    assert call.changed(softcap=cap).checked()[0] == call.checked()[0]
    assert torch.equal(
        xsplit.decode(**call.arguments | {"softcap": cap}), xsplit.decode(**call.arguments)
    )


@pytest.mark.parametrize("cap", [1e-25, 1e-38, 5e-324])
def test_a_tiny_softcap_levels_the_scores(cap):
    call = Dense((40, 7)).build(CPU)
    capped = call.changed(softcap=cap)
    assert (1e18 / torch.tensor(capped.checked()[0].softcap)).isfinite()
    got = xsplit.decode(**capped.arguments, return_lse=True)
    assert_close(got, call.changed(scale=0.0).reference())


@pytest.mark.parametrize("kind", [Dense, Mla])
@pytest.mark.parametrize("page", [-1, 2**30])
def test_the_torch_backend_hides_a_page_outside_the_cache(kind, page, monkeypatch):
    monkeypatch.setattr(prepared, "check_values", lambda problem, given: None)  # as on a GPU
    call = kind((32, 7), page=16).build(CPU)
    want = call.changed(seq_lens=call["seq_lens"].clamp(max=16)).reference()
    call["block_table"][0, 1] = page
    got = getattr(xsplit, call.operator)(**call.arguments, return_lse=True, backend="torch")
    assert_close(got, want)


@pytest.mark.parametrize("kind", [Dense, Mla, Sparse])
def test_a_cache_with_no_pages_keeps_its_page_size(kind):
    """Kernels divide a position by it, to find the entry of the table that they read."""
    call = (Sparse((9,), (2,)) if kind is Sparse else kind((1024,), page=16)).build(CPU)
    problem, given = call.checked()
    caches = {name: getattr(given, name) for name in abi.CACHES if getattr(given, name) is not None}
    given = given._replace(**{name: cache[:0] for name, cache in caches.items()})
    fields = fixed_fields(problem, given)
    for name, prefix in (("k", ""), ("extra", "extra_")):
        size = caches[name].size(1) if name in caches else 1
        assert (fields[f"{prefix}pages"], fields[f"{prefix}page_size"]) == (0, size)
        assert 1023 * fields[f"{prefix}page_magic"] >> fields[f"{prefix}page_shift"] == 1023 // size
