import math

import pytest
import torch
from real_gpu import NATIVE
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import xsplit
from xsplit._gate import assert_close
from xsplit._gate.compare import TOLERANCES, V32_TOLERANCE, Tolerance
from xsplit._gate.inputs import latent_cache
from xsplit.compat import flash_mla_with_kvcache, get_mla_metadata

PAGES, PAGE, TOPK = 6, 64, 128


def dense(device, q_len, lengths=(190, 3), heads=16, kv_heads=1):
    """FlashMLA's arguments, the float64 out and lse `[B, Q, H]`, and the tolerance."""
    torch.manual_seed(0)
    q = torch.randn(2, q_len, heads, 576).to(device, torch.bfloat16)
    cache = torch.randn(PAGES, PAGE, kv_heads, 576).to(device, torch.bfloat16)
    table = torch.randperm(PAGES).view(2, -1).to(device, torch.int32)
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    call = {"q": q, "k_cache": cache, "block_table": table, "cache_seqlens": seq_lens}
    call |= {"softmax_scale": 0.05, "causal": q_len == 2}
    keys = cache.double()[table].flatten(1, 2).repeat_interleave(heads // kv_heads, 2)
    scores = 0.05 * torch.einsum("bqhd,bnhd->bqhn", q.double(), keys)
    ends = seq_lens[:, None] - torch.arange(q_len, device=device).flip(0) * call["causal"]
    hidden = torch.arange(keys.size(1), device=device) >= ends[..., None, None]
    scores = scores.masked_fill(hidden, -math.inf)
    out = torch.einsum("bqhn,bnhd->bqhd", scores.softmax(-1).nan_to_num(0), keys[..., :512])
    return call, (out, scores.logsumexp(-1)), TOLERANCES[q.dtype]


def sparse(device, format, q_len=1, extra=False, sink=False, heads=64, view=torch.float8_e4m3fn):
    torch.manual_seed(0)
    dim = 576 if format == "v32" else 512
    q = torch.randn(2, q_len, heads, dim).to(device, torch.bfloat16)
    call = {"q": q, "block_table": None, "cache_seqlens": None, "is_fp8_kvcache": format != "plain"}
    names = [("k_cache", "indices", "topk_length")]
    names += [("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")] * extra
    fp8 = "e4m3fnuz" if view == torch.float8_e4m3fnuz else "e4m3fn"
    parts = []
    for cache_name, indices_name, lengths_name in names:
        cache = latent_cache(format, PAGES, PAGE, dim, torch.device(device))
        cache = cache if format == "v4" else cache.contiguous()
        slots = torch.arange(PAGES * PAGE, device=device)
        values = torch.randn(len(slots), dim).to(device)
        xsplit.write_latents(cache, values, slots, format=format, fp8=fp8)
        indices = torch.randint(len(slots), (2, q_len, TOPK)).to(device, torch.int32)
        indices[:, :, 5::7] = -1
        indices[1, 1:] = -1  # with several queries, an empty row
        call[cache_name] = cache[:, :, None] if format == "plain" else cache[:, :, None].view(view)
        call[indices_name], listed = indices, indices.clone()
        if format != "v32":
            call[lengths_name] = torch.tensor([TOPK, 70], dtype=torch.int32, device=device)
            listed[1, :, 70:] = -1
        parts.append(xsplit.SparseKV(cache, listed.flatten(0, 1), format=format, fp8=fp8))
    out, lse = xsplit.reference.sparse_decode(q.flatten(0, 1), *parts, return_lse=True)
    if sink:
        sinks = (4 + torch.randn(heads)).to(device)
        sinks[1] = -math.inf
        out = xsplit.reference.sparse_decode(q.flatten(0, 1), *parts, sinks=sinks)
        sinks[0], out[:, 0] = math.inf, 0
        call["attn_sink"] = sinks
    want = out.unflatten(0, (2, q_len)), lse.unflatten(0, (2, q_len))
    return call, want, V32_TOLERANCE if format == "v32" else TOLERANCES[q.dtype]


IN_FLASH_MLA = {
    "dense": lambda device: dense(device, 1),
    "dense, causal": lambda device: dense(device, 2),
    "dense, not causal": lambda device: dense(device, 3),
    "dense, 2 KV heads": lambda device: dense(device, 2, kv_heads=2),
    "dense, 3 KV heads": lambda device: dense(device, 3, heads=9, kv_heads=3),
    "dense, 8 KV heads": lambda device: dense(device, 1, heads=8, kv_heads=8),
    "v32": lambda device: sparse(device, "v32"),
    "v4": lambda device: sparse(device, "v4", q_len=2, view=torch.uint8),
    "v4, extra and sink": lambda device: sparse(device, "v4", q_len=2, extra=True, sink=True),
}
CASES = IN_FLASH_MLA | {
    "dense, empty": lambda device: dense(device, 1, lengths=(0, 65), heads=5),
    "v4 as int8, few heads": lambda device: sparse(device, "v4", heads=8, view=torch.int8),
    "v4 as e4m3fnuz": lambda device: sparse(device, "v4", heads=8, view=torch.float8_e4m3fnuz),
    "plain": lambda device: sparse(device, "plain", heads=8, sink=True),
}


def attend(call, function=flash_mla_with_kvcache, metadata=get_mla_metadata):
    return function(**{"head_dim_v": 512, "tile_scheduler_metadata": metadata()[0]} | call)


def check_case(name, device, backend):
    call, (want_out, want_lse), tolerance = CASES[name](device)
    with xsplit.trace() as calls:
        out, lse = attend(call)
    assert [entry.backend for entry in calls] == [backend] * call["k_cache"].size(2)
    assert lse.is_contiguous()
    assert_close((out, lse.mT), (want_out, want_lse.nan_to_num(neginf=math.inf)), tolerance)
    return call, out, lse, tolerance


@pytest.mark.parametrize("name", CASES)
def test_follows_flash_mla(name):
    check_case(name, "cpu", "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_follows_flash_mla_on_a_gpu(name):
    check_case(name, "cuda", NATIVE)


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_FLASH_MLA)
def test_agrees_with_the_real_flash_mla(name):
    real = pytest.importorskip("sgl_kernel.flash_mla")
    call, out, lse, tolerance = check_case(name, "cuda", NATIVE)
    their_out, their_lse = attend(call, real.flash_mla_with_kvcache, real.get_mla_metadata)
    each_may_err = Tolerance(*(2 * bound for bound in tolerance))
    assert_close((out, lse.mT), (their_out.double(), their_lse.mT.double()), each_may_err)


@pytest.mark.parametrize("layout", ["contiguous", "padded heads", "queries first"])
@pytest.mark.parametrize("name", ["dense", "dense, 2 KV heads", "plain", "v4, extra and sink"])
def test_writes_to_out(name, layout):
    call = CASES[name]("cpu")[0]
    want, want_lse = attend(call)
    out = {
        "contiguous": torch.empty_like(want),
        "padded heads": torch.empty_like(want.repeat(1, 1, 2, 1))[:, :, : want.size(2)],
        "queries first": torch.empty_like(want.transpose(0, 1).contiguous()).transpose(0, 1),
    }[layout].fill_(math.nan)
    returned, lse = attend(call | {"out": out})
    assert returned is out and torch.equal(out, want) and torch.equal(lse, want_lse)


@pytest.mark.parametrize("name", ["dense", "dense, 2 KV heads", "plain"])
def test_a_gradient_through_out_is_refused(name):
    call, (want, _), _ = CASES[name]("cpu")
    call["q"].requires_grad_()
    out, _ = attend(call | {"out": torch.empty(want.shape).bfloat16()})
    with pytest.raises(xsplit.BackendError, match="no backward"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["dense", "dense, 2 KV heads", "plain"])
def test_an_out_within_the_cache_is_refused(name):
    call, (want, _), _ = CASES[name]("cpu")
    out = call["k_cache"].view(-1)[: want.numel()].view(want.shape)
    with pytest.raises(xsplit.ArgumentError, match=r"out overlaps.*cache"):
        attend(call | {"out": out})


@pytest.mark.parametrize("case", ["dense, 2 KV heads", "v4, extra and sink"])
def test_a_wrapper_tensor_is_named_and_out_is_untouched(case):
    call, (want, _), _ = CASES[case]("cpu")
    call["out"] = torch.zeros(want.shape).bfloat16()
    for name in [name for name, value in call.items() if torch.is_tensor(value)]:
        with pytest.raises(xsplit.ArgumentTypeError, match=f"^{name} must be a plain tensor"):
            attend(call | {name: AsyncCollectiveTensor(call[name])})
    assert not call["out"].any()


def test_metadata_takes_the_older_arguments_too():
    call, want, _ = dense("cpu", 1)
    metadata = get_mla_metadata(call["cache_seqlens"], 16, num_heads_k=1)
    inputs = [call[name] for name in ("q", "k_cache", "block_table", "cache_seqlens")]
    out, lse = flash_mla_with_kvcache(*inputs, 512, *metadata, 0.05)
    assert_close((out, lse.mT), want)


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("dense", "head_dim_v", 576),
        ("dense", "num_splits", torch.zeros(3)),
        ("dense", "descale_k", torch.ones(2)),
        ("dense", "is_fp8_kvcache", True),
        ("dense", "attn_sink", torch.zeros(16)),
        ("dense", "extra_topk_length", torch.zeros(2)),
        ("dense", "cache_seqlens", None),
        ("dense", "k_cache", torch.zeros(PAGES, PAGE, 3, 576).bfloat16()),
        ("dense", "out", torch.zeros(2, 1, 16, 576).bfloat16()),
        ("v32", "out", torch.zeros(2, 1, 64, 512)),
        ("v32", "causal", True),
        ("v32", "indices", torch.zeros(2, TOPK).int()),
        ("v32", "attn_sink", torch.zeros(3)),
    ],
)
def test_what_cannot_be_honoured_is_named(case, name, value):
    with pytest.raises(xsplit.XsplitError, match=name):
        attend(CASES[case]("cpu")[0] | {name: value})
