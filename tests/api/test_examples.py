import runpy

import pytest
import torch
from real_gpu import NATIVE

import xsplit
from xsplit._gate import assert_close
from xsplit_build import ROOT

ON_ANY_DEVICE = ["compiled", "continuous_batching", "sglang_cache", "vllm_cache"]


def check_example(name, backend, *arguments):
    """Gives how many results the example made, and how many calls that took."""
    torch.manual_seed(0)
    with xsplit.trace() as calls:
        results = list(runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["run"](*arguments))
    assert results and {entry.backend for entry in calls} == {backend}
    for _, out, expected in results:
        no_lse = torch.zeros(out.shape[:-1], device=out.device)
        assert_close((out, no_lse), (expected, no_lse))
    return len(results), len(calls)


def test_every_example_is_run_here():
    assert {path.stem for path in ROOT.glob("examples/*.py")} == {*ON_ANY_DEVICE, "cupy_arrays"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_example(name):
    results, calls = check_example(name, "torch", "cpu")
    assert results == calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_example_on_a_gpu(name):
    torch.compiler.reset()
    results, calls = check_example(name, NATIVE, "cuda")
    replays_graphs = name in ("compiled", "continuous_batching")
    assert calls < results if replays_graphs else calls == results


@pytest.mark.gpu
def test_cupy_example():
    pytest.importorskip("cupy")
    assert check_example("cupy_arrays", NATIVE) == (1, 1)
