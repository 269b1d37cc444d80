"""The narrow caches at the API: refusals, plans, and q as a pair. The gate has their values."""

import json
import pickle
from dataclasses import replace

import pytest
import torch

import xsplit
from xsplit._gate import Dense, Mla, Nvfp4, Sparse, assert_same_bits
from xsplit._planning.scalars import fixed_fields
from xsplit._spec import abi

CPU, BF16, E4M3FN = torch.device("cpu"), torch.bfloat16, torch.float8_e4m3fn
NVFP4 = Nvfp4((20, 3)).build(CPU)
K, SCALES = NVFP4["k_cache"], NVFP4["k_block_scales"]
MLA, MLA8 = Mla((20, 3)).build(CPU), Mla((20, 3), kv_dtype=E4M3FN).build(CPU)
V41 = Sparse((9,), (2,), format="v41").build(CPU)
PLAIN8 = Sparse((9,), (2,), format="plain", plain_dtype=E4M3FN).build(CPU)
NOPE, PE = MLA["q"].split([512, 64], -1)
BOTH = {"k_block_scales": SCALES, "v_block_scales": SCALES}


def extra(call, **fields):
    return call.changed(extra=replace(call["extra"], **fields))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (NVFP4.changed(**dict.fromkeys(BOTH)), TypeError, "needs k_block_scales"),
        (NVFP4.changed(v_block_scales=None), ValueError, "needs both"),
        (Dense((20, 3)).build(CPU).changed(**BOTH), TypeError, "NVFP4.*uint8"),
        (NVFP4.changed(k_cache=K[..., :32]), ValueError, r"\[pages, P, Hkv, 64\]"),
        (NVFP4.changed(v_cache=K[..., :20]), ValueError, "multiple of 8 bytes"),
        (NVFP4.changed(q=NVFP4["q"][..., :24]), ValueError, "multiple of 16"),
        (NVFP4.changed(k_block_scales=SCALES[1:]), ValueError, r"k_block_scales.*\[4, 16, 2, 8\]"),
        (NVFP4.changed(v_block_scales=SCALES.view(torch.uint8)), TypeError, "float8_e4m3fn"),
        (MLA.changed(kv_scale=2.0), ValueError, "kv_scale is for an fp8 cache"),
        (V41.changed(kv_scale=torch.ones(1)), ValueError, "kv_scale is for an fp8 cache"),
        (MLA8.changed(kv_scale=torch.ones(2)), ValueError, "kv_scale must have shape"),
        (MLA8.changed(kv_scale="1"), TypeError, "kv_scale must be a number"),
        (MLA8.changed(q=MLA8["q"][..., :320]), ValueError, r"\[pages, P, 320\]"),
        (MLA.changed(q=(NOPE, PE, PE)), TypeError, "a pair"),
        (MLA.changed(q=(PE, NOPE)), ValueError, "512 and 64 or 256 and 64"),
        (MLA.changed(q=(NOPE, PE[:1])), ValueError, "differ only in their widths"),
        (MLA.changed(q=(NOPE, PE.half())), TypeError, "q_pe must be torch.bfloat16"),
        (extra(V41, format="v4"), ValueError, "only 'v41' and 'v41_fp4' can be mixed"),
        (extra(V41, format="v41_fp4"), ValueError, r"\[pages, P, 288\]"),
        (extra(PLAIN8, cache=PLAIN8["extra"].cache.bfloat16()), TypeError, "like main's"),
    ],
)
def test_what_does_not_fit_its_format_is_refused(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        getattr(xsplit, call.operator)(**call.arguments)
    assert isinstance(caught.value, xsplit.XsplitError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict.fromkeys(BOTH), "needs k_block_scales"),
        ({"k": torch.ones(1, 2, 64)}, r"k must have shape \[T, 2, 128\]"),
        (BOTH, "k_block_scales overlaps v_block_scales"),
    ],
)
def test_a_refused_write_changes_nothing(changes, message):
    caches = {name: NVFP4[name] for name in ("k_cache", "v_cache", *BOTH)}
    before = K.clone()
    tokens = {"k": torch.ones(1, 2, 128), "v": torch.ones(1, 2, 128), "slots": torch.tensor([0])}
    with pytest.raises(xsplit.XsplitError, match=message):
        xsplit.write_kv(**caches | tokens | changes)
    assert torch.equal(K, before)


def test_out_may_not_overlap_block_scales():
    out = torch.zeros(2, 8, 128, dtype=BF16)
    scales = out.view(E4M3FN).flatten()[: SCALES.numel()].view_as(SCALES)
    with pytest.raises(xsplit.ArgumentError, match="out overlaps the input v_block_scales"):
        xsplit.decode(**NVFP4.changed(v_block_scales=scales).arguments, out=out)


@pytest.mark.parametrize("dim", [576, 320])
def test_a_pair_gives_the_bits_of_one_tensor(dim):
    call = Mla((20, 3), dim=dim).build(CPU).changed(return_lse=True)
    nope, pe = call["q"].split([dim - 64, 64], -1)
    pair = call.changed(q=(nope.transpose(0, 1).contiguous().transpose(0, 1), pe))
    for module in (xsplit, xsplit.reference):
        got, want = (module.mla_decode(**each.arguments) for each in (pair, call))
        assert_same_bits(got, want, "for a pair")
        assert got[0].shape == (2, 16, dim - 64)


@pytest.mark.parametrize("scale", [0.25, torch.tensor(0.25)])
@pytest.mark.parametrize("call", [MLA8, PLAIN8], ids=["mla", "sparse"])
def test_kv_scale_multiplies_the_cache(call, scale):
    if call is MLA8:
        wide = call.changed(kv_cache=call["kv_cache"].bfloat16() / 4)
    else:
        parts = {name: call[name] for name in ("main", "extra")}
        wide = call.changed(
            **{n: replace(p, cache=p.cache.bfloat16() / 4) for n, p in parts.items()}
        )
    torch.testing.assert_close(call.changed(kv_scale=scale).reference(), wide.reference())


@pytest.mark.parametrize(
    ("call", "shape", "key_bytes"),
    [
        (NVFP4, xsplit.GqaShape(8, 2, 128, BF16, torch.float4_e2m1fn_x2), 144),
        (MLA8, xsplit.MlaShape(16, BF16, E4M3FN), 576),
        (Mla((9,), dim=320).build(CPU), xsplit.MlaShape(16, BF16, head_dim=320), 640),
        (PLAIN8, xsplit.SparseShape(16, "plain", kv_dtype=E4M3FN), 512),
        (V41, xsplit.SparseShape(16, "v41"), 528),
    ],
)
def test_a_stored_plan_runs(call, shape, key_bytes):
    made = xsplit.plan(shape, max_rows=2, device=CPU, policy="pin")
    opened = xsplit.Plan.from_json(made.to_json(), exact=True)
    assert opened == made == pickle.loads(pickle.dumps(made)) and shape.key_bytes == key_bytes
    operator = getattr(xsplit, call.operator)
    got, want = operator(**call.arguments, plan=opened), operator(**call.arguments, policy="pin")
    assert torch.equal(got, want)


def test_a_plan_for_a_wide_cache_refuses_a_narrow_one_and_is_stored_as_ever():
    made = xsplit.plan(xsplit.MlaShape(16, BF16, BF16), max_rows=2, device=CPU)
    assert json.loads(made.to_json())["shape"] == {"heads": 16, "dtype": "bfloat16"}
    with pytest.raises(xsplit.ArgumentError, match="plan is for"):
        xsplit.mla_decode(**MLA8.arguments, plan=made)


@pytest.mark.parametrize("plane", ["k", "v", "k_block_scales", "v_block_scales"])
@pytest.mark.parametrize(("stride", "slow"), [(2**32 - 16, False), (2**32, True)])
def test_an_nvfp4_stride_past_32_bits_takes_the_general_copies(plane, stride, slow):
    problem, given = NVFP4.checked()
    near = getattr(given, plane)
    strides = (stride, *near.stride()[1:])
    far = torch.empty_strided(near.shape, strides, dtype=near.dtype, device="meta")
    flags = fixed_fields(problem, given._replace(**{plane: far}))["flags"]
    assert flags >> abi.FLAGS.index("unaligned") & 1 == slow
