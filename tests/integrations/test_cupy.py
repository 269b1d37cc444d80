import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from real_gpu import NATIVE

import xsplit
from xsplit._gate import Dense, Mla, Nvfp4, Sparse, assert_close, assert_same_bits

LENS = (900, 0, 70)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def gpu():
    return torch.device("cuda", torch.cuda.current_device())


def as_arrays(cupy, value):
    """CuPy views of the tensors in `value`."""
    if isinstance(value, dict):
        return {name: as_arrays(cupy, held) for name, held in value.items()}
    if isinstance(value, xsplit.SparseKV):
        return replace(value, **as_arrays(cupy, vars(value)))
    if not torch.is_tensor(value) or value.dtype == torch.float8_e4m3fn:
        return value
    if value.dtype == torch.bfloat16:
        bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
        return cupy.from_dlpack(value.view(torch.int16)).view(bfloat16)
    return cupy.from_dlpack(value)


def as_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.from_dlpack(array.view("int16")).view(torch.bfloat16)
    return torch.from_dlpack(array)


@pytest.mark.slow
def test_importing_xsplit_imports_no_host_library():
    program = (
        "import sys, xsplit; xsplit.compat, xsplit.distributed, xsplit.integrations.transformers;"
        "print({'cupy', 'transformers', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spec",
    [
        Dense(LENS, dtype=torch.float16, q_len=2, tree=True, sinks=True, layout="head-major"),
        Dense(LENS, dtype=torch.float16, kv_dtype=torch.float8_e4m3fn, scales="tensors"),
        Dense(LENS, layout="packed"),
        Mla(LENS, dtype=torch.float16),
        Sparse((200, 3), (9, 30), sinks=True),
        Nvfp4(LENS, layout="packed"),
    ],
    ids=["tree", "fp8 tensors beside arrays", "bfloat16", "mla", "sparse", "nvfp4"],
)
def test_arrays_give_the_bits_of_tensors(cupy, gpu, spec):
    call, operator = spec.build(gpu), getattr(xsplit, spec.operator)
    arrays = as_arrays(cupy, call.arguments)
    with xsplit.trace() as calls:
        out, lse = operator(**arrays, return_lse=True)
    assert [entry.backend for entry in calls] == [NATIVE]
    assert isinstance(lse, cupy.ndarray) and out.dtype == arrays["q"].dtype
    got = as_tensor(out), as_tensor(lse)
    assert_close(got, call.reference())
    assert_same_bits(got, operator(**call.arguments, return_lse=True), "from CuPy")


@pytest.mark.gpu
def test_runs_in_place_on_cupys_stream(cupy, gpu):
    call = Dense(LENS, dtype=torch.float16).build(gpu)
    want, q = call.reference(), call["q"].clone()
    given = torch.zeros_like(q)
    arrays = as_arrays(cupy, call.changed(out=given).arguments)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        xsplit.decode(**arrays, return_lse=True)  # loading a kernel could hide the race below
    stream.synchronize()
    call["q"].zero_()
    torch.cuda.synchronize()
    # Only a call that queues behind this work, and reads q in place, can be right.
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(1_000_000_000)
        call["q"].copy_(q)
    with stream, xsplit.trace() as calls:
        out, lse = xsplit.decode(**arrays, return_lse=True)
    assert not stream.done, "the call should not wait for the stream"
    stream.synchronize()
    assert out is arrays["out"] and [entry.backend for entry in calls] == [NATIVE]
    assert_close((given, as_tensor(lse)), want)


@pytest.mark.gpu
def test_writing_and_merging(cupy, gpu):
    values, slots = torch.randn(3, 512, device=gpu), torch.tensor([5, -1, 0], device=gpu)
    caches = torch.zeros(2, 4, 2, 584, dtype=torch.uint8, device=gpu)
    xsplit.write_latents(caches[0], values, slots, format="v4")
    xsplit.write_latents(*(as_arrays(cupy, t) for t in (caches[1], values, slots)), format="v4")
    assert caches.any() and torch.equal(*caches)

    parts = torch.randn(3, 4, 64, device=gpu).half(), torch.randn(3, 4, device=gpu)
    merged = xsplit.merge_states(*(as_arrays(cupy, part) for part in parts))
    assert_same_bits(tuple(map(as_tensor, merged)), xsplit.merge_states(*parts), "from CuPy")
    listed = xsplit.merge_states(*([*as_arrays(cupy, part)] for part in parts))
    assert_same_bits(tuple(map(as_tensor, listed)), xsplit.merge_states(*parts), "from lists")


@pytest.mark.gpu
def test_rotating_and_writing(cupy, gpu):
    caches, qkv = torch.zeros(2, 2, 4, 2, 2, 64, device=gpu), torch.randn(3, 3, 2, 64, device=gpu)
    queries, slots = qkv[0].repeat(2, 1, 1, 1), torch.tensor([5, 2, 0], device=gpu)
    cos_sin = torch.randn(8, 32, device=gpu)
    for i, given in enumerate((lambda t: t, lambda t: as_arrays(cupy, t))):
        rotation = {"rotary": xsplit.Rotary(given(cos_sin)), "positions": given(slots)}
        xsplit.write_kv(*map(given, (*caches[i], *qkv[1:], slots)), q=given(queries[i]), **rotation)
    assert caches.any() and torch.equal(*caches) and torch.equal(*queries)


@pytest.mark.gpu
def test_a_reversed_array_is_refused_by_name(cupy, gpu):
    arrays = as_arrays(cupy, Dense(LENS, dtype=torch.float16).build(gpu).arguments)
    with pytest.raises(xsplit.ArgumentError, match="k_cache"):
        xsplit.decode(**arrays | {"k_cache": arrays["k_cache"][::-1]})


@pytest.mark.gpu
def test_a_pair_of_arrays_is_a_query(cupy, gpu):
    call = Mla(LENS, dtype=torch.float16).build(gpu)
    arrays = as_arrays(cupy, call.arguments)
    arrays["q"] = arrays["q"][..., :512], arrays["q"][..., 512:]
    assert torch.equal(as_tensor(xsplit.mla_decode(**arrays)), xsplit.mla_decode(**call.arguments))
