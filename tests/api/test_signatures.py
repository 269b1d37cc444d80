"""A remembered call must never serve tensors of another layout."""

import pytest
import torch

from xsplit._runtime.call_cache import SignatureCache

BASE = torch.zeros(64)[:32].view(4, 8)


@pytest.mark.parametrize(
    "other",
    [
        (BASE[:3], None),
        (BASE.t().contiguous().t(), None),
        (BASE.view(torch.int32), None),
        (BASE[None], None),
        (BASE.as_strided((4, 8), (8, 1), 1), None),
        (BASE.to("meta"), None),
        (BASE.clone().requires_grad_(), None),
        (None, BASE),
        (BASE, BASE),
    ],
    ids=["shape", "strides", "dtype", "rank", "alignment", "device", "grad", "slot", "count"],
)
def test_each_layout_has_its_own_entry(other):
    cache = SignatureCache()
    first = cache.get((), (BASE, None), object)
    second = cache.get((), other, object)
    assert second is not first
    for _ in range(2):
        assert cache.get((), (BASE.clone(), None), object) is first
    assert cache.get((), other, object) is second


def test_a_tensor_that_is_reshaped_in_place_is_seen_anew():
    cache, tensor = SignatureCache(), BASE.clone()
    first = cache.get((), (tensor,), object)
    assert cache.get((), (tensor.t_(),), object) is not first


@pytest.mark.parametrize(("plain", "slot"), [((), [1.0]), (([],), BASE)], ids=["list", "no hash"])
def test_what_cannot_be_compared_is_not_remembered(plain, slot):
    cache = SignatureCache()
    assert cache.get(plain, (slot,), object) is not cache.get(plain, (slot,), object)
