import math
import random
from itertools import accumulate, product

import pytest
import torch
from real_gpu import NATIVE
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import xsplit
from xsplit._gate import assert_close
from xsplit._gate.compare import TOLERANCES, Tolerance
from xsplit.compat import flash_attn_3_with_kvcache, flash_attn_with_kvcache, get_scheduler_metadata

LENGTHS, CAPACITY, HEADS, KV_HEADS, DIM, PAGE = (300, 17, 129), 320, 8, 2, 64, 16
FP8 = torch.float8_e4m3fn


def make(
    device="cpu", q_len=1, new=0, rotary=0, table=None, scales=None, dtype=torch.bfloat16, **given
):
    """FlashAttention's arguments. A tuple for `q_len` or `new` is a ragged batch."""
    dice, batch = torch.Generator().manual_seed(0), len(LENGTHS)

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, generator=dice).to(device, dtype)

    def integers(values):
        return torch.as_tensor(values).to(device, torch.int32)

    def tokens(counts, heads, bounds):
        if isinstance(counts, int):
            return normal(batch, counts, heads, DIM)
        call[bounds] = integers([0, *accumulate(counts)])
        return normal(sum(counts), heads, DIM)

    call = {"cache_seqlens": integers(LENGTHS)}
    call["q"] = tokens(q_len, HEADS, "cu_seqlens_q")
    if isinstance(q_len, tuple):
        call["max_seqlen_q"] = max(q_len)
    if new:
        call["k"], call["v"] = (tokens(new, KV_HEADS, "cu_seqlens_k_new") for _ in "kv")
    rows = (batch, CAPACITY)
    if table == "cache_batch_idx":
        rows, call[table] = (5, CAPACITY), integers([4, 0, 2])
    elif table == "both":
        rows, call["cache_batch_idx"] = (5 * CAPACITY // PAGE, PAGE), integers([4, 0, 2])
        call["page_table"] = integers(torch.randperm(rows[0], generator=dice).view(5, -1))
    elif table:
        rows = (batch * CAPACITY // PAGE, PAGE)
        call[table] = integers(torch.randperm(rows[0], generator=dice).view(batch, -1))
    call["k_cache"], call["v_cache"] = (normal(*rows, KV_HEADS, DIM) for _ in "kv")
    if rotary:
        angles = 3 * normal(CAPACITY, rotary // 2, dtype=torch.float32)
        call["rotary_cos"], call["rotary_sin"] = angles.cos().to(dtype), angles.sin().to(dtype)
    for name, shape in (scales or {}).items():
        values = 0.5 + torch.rand(shape, generator=dice).to(device)
        call[name] = values / 16 if name == "alibi_slopes" else values.expand(batch, KV_HEADS)
    return call | {name: integers(v) if isinstance(v, list) else v for name, v in given.items()}


def cloned(call):
    return call | {name: call[name].clone() for name in ("k_cache", "v_cache")}


def same_caches(a, b):
    return all(torch.equal(a[name].float(), b[name].float()) for name in ("k_cache", "v_cache"))


def rotated(call, values, positions):
    if "rotary_cos" not in call:
        return values
    turns = torch.complex(call["rotary_cos"].double(), call["rotary_sin"].double())[positions, None]
    dims = torch.arange(2 * turns.size(-1))
    real, imaginary = dims.view(-1, 2).T if call.get("rotary_interleaved", True) else dims.chunk(2)
    result = values.double()
    turned = torch.complex(result[..., real], result[..., imaginary]) * turns
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.float().to(values.dtype)


def by_the_book(call):
    """FlashAttention's documented meaning, a request at a time, in float64. It appends too."""

    def own(name, bounds, b):
        return call[name][slice(*call[bounds][b : b + 2])] if bounds in call else call[name][b]

    def place(b, at):
        row = call.get("cache_batch_idx", range(len(LENGTHS)))[b]
        if (table := call.get("block_table", call.get("page_table"))) is not None:
            return table[row, at // PAGE], at % PAGE
        return row, at

    def by_head(name, b):
        values = call[name][b].double() if name in call else torch.ones(KV_HEADS)
        return values.repeat_interleave(HEADS // KV_HEADS)[:, None, None]

    outs, lses = [], []
    left, right = map(int, call.get("window_size", (-1, -1)))
    chunk = call.get("attention_chunk", 0)
    right = 0 if call.get("causal") else right
    lengths = call["cache_seqlens"]
    lengths = (
        [CAPACITY if lengths is None else lengths] * 3 if not torch.is_tensor(lengths) else lengths
    )
    for b, length in enumerate(map(int, lengths)):
        q = own("q", "cu_seqlens_q", b)
        if "k" in call:
            k, v = (own(name, "cu_seqlens_k_new", b) for name in "kv")
            start = call["rotary_seqlens"][b] if "rotary_seqlens" in call else length
            local = chunk > 0 or (left, right) != (-1, -1)
            q = rotated(call, q, start + torch.arange(len(q)) * local)
            where = place(b, length + torch.arange(len(k)))
            call["k_cache"][where] = rotated(call, k, start + torch.arange(len(k)))
            call["v_cache"][where], length = v, length + len(k)
        pad = int(call.get("cache_leftpad", [0] * 3)[b])
        at = torch.arange(pad, length)
        keys, values = (
            call[name].double()[place(b, at)].repeat_interleave(HEADS // KV_HEADS, 1)
            for name in ("k_cache", "v_cache")
        )
        scores = torch.einsum("qhd,nhd->hqn", q.double(), keys) * call.get(
            "softmax_scale", DIM**-0.5
        )
        scores = scores * by_head("q_descale", b) * by_head("k_descale", b)
        if cap := call.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        behind = torch.arange(length - len(q), length)[:, None] - at
        if "alibi_slopes" in call:
            scores -= call["alibi_slopes"].expand(3, -1)[b, :, None, None] * behind.abs()
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        if chunk:
            hidden |= (at + behind - pad) // chunk != (at - pad) // chunk
        scores = scores.masked_fill(hidden, -math.inf)
        weights = scores.softmax(-1).nan_to_num(0) * by_head("v_descale", b)
        outs.append(torch.einsum("hqn,nhd->qhd", weights, values))
        lses.append(scores.logsumexp(-1).nan_to_num(neginf=math.inf))
    if "cu_seqlens_q" in call:
        return torch.cat(outs), torch.cat(lses, 1)
    return torch.stack(outs), torch.stack(lses)


# The published forward-only build of FlashAttention-3 has no paging, windows or float16.
IN_VERSION_3 = {
    "plain": {},
    "whole cache": {"cache_seqlens": None},
    "one length": {"cache_seqlens": 100, "softmax_scale": 0.1, "num_splits": 2},
    "causal": {"q_len": 4, "causal": True},
    "softcap": {"q_len": 2, "softcap": 2.0},
    "left padding": {"cache_leftpad": [70, 0, 128]},
    "chosen rows": {"table": "cache_batch_idx", "new": 1},
    "ragged": {"q_len": (3, 1, 2), "causal": True},
    "rotary": {"q_len": 3, "new": 3, "rotary": 64, "causal": True},
    "rotary by halves": {"q_len": 2, "new": 2, "rotary": 32, "rotary_interleaved": False},
}
CASES = IN_VERSION_3 | {
    "empty rows": {"q_len": 3, "causal": True, "cache_seqlens": [0, 2, 9]},
    "paged append": {"table": "block_table", "q_len": 2, "new": 17, "dtype": torch.float16},
    "window": {"table": "page_table", "q_len": 3, "new": 3, "rotary": 16, "window_size": (20, 0)},
    "window to the end": {"q_len": 3, "window_size": (0, 2)},
    "rotary elsewhere": {"new": 1, "rotary": 32, "rotary_seqlens": [5, 0, 319]},
    "ragged append": {"q_len": (2, 0, 3), "new": (2, 0, 3), "rotary": 32, "causal": True},
    "alibi": {"q_len": 2, "scales": {"alibi_slopes": (HEADS,)}},
    "alibi by request": {"q_len": 2, "new": 2, "scales": {"alibi_slopes": (3, HEADS)}},
    "expanded scales": {"scales": {"k_descale": (), "v_descale": (KV_HEADS,)}},
    "right side": {"q_len": 6, "window_size": (-1, 2), "cache_seqlens": [300, 2, 0]},
    "right side, alibi": {"q_len": 7, "window_size": (9, 3), "scales": {"alibi_slopes": (HEADS,)}},
    "right side, causal": {"q_len": 6, "window_size": (9, 2), "causal": True},
    "window as a tensor": {"q_len": 4, "window_size": torch.tensor([30, 1])},
    "window of tensors": {"q_len": 4, "window_size": tuple(torch.tensor([30, 0]))},
    "chunk": {"attention_chunk": 64, "new": 1, "cache_seqlens": [300, 63, 128]},
    "chunk border": {"q_len": 4, "attention_chunk": 64, "causal": True, "table": "page_table"},
    "chunks, padded": {"q_len": 9, "attention_chunk": 4, "cache_leftpad": [70, 13, 128]},
    "chunk past all keys": {"q_len": 2, "attention_chunk": 2**40},
    "rows of a table": {"table": "both", "q_len": 2, "new": 2},
    "rotary_seqlens alone": {"new": 1, "rotary_seqlens": [5, 0, 9999]},
    "rotary_seqlens, no append": {"rotary_seqlens": [5, 0, 9999]},
    "hints": {"pack_gqa": False, "sm_margin": 8, "fa_version": 3},
    "fp8, scales by request": {
        "dtype": FP8,
        "q_len": (1, 0, 2),
        "table": "page_table",
        "scales": {f"{name}_descale": (3, KV_HEADS) for name in "qkv"},
    },
}


def check(case, device, backend, launches):
    call, model = make(device, **case), make(**case)
    with xsplit.trace() as calls:
        out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    want_out, want_lse = by_the_book(model)
    assert [entry.backend for entry in calls] == [backend] * launches
    assert lse.is_contiguous()
    assert_close((out.cpu(), lse.mT.cpu()), (want_out, want_lse.mT))
    assert same_caches({name: call[name].cpu() for name in ("k_cache", "v_cache")}, model)
    return call, out, lse


def check_case(name, device, backend):
    return check(CASES[name], device, backend, 3 if "by request" in name else 1)


@pytest.mark.parametrize("name", CASES)
def test_follows_flash_attention(name):
    check_case(name, "cpu", "torch")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_follows_flash_attention_on_a_gpu(name):
    check_case(name, "cuda", NATIVE)


def combinations(q_len, chunk):
    """Every mask and kind of table, each with the other options drawn at random."""
    dice = random.Random(f"{q_len} {chunk}")
    windows = [(-1, -1), (5, -1), (-1, 1), (6, 3)]
    tables = [None, "cache_batch_idx", "block_table", "both"]
    for causal, window, table in product([False, True], windows, tables):
        case = {"q_len": q_len, "attention_chunk": chunk, "causal": causal, "table": table}
        lengths = [dice.randrange(300), dice.randrange(8), 64 + dice.randrange(-4, 8)]
        case |= {"window_size": window, "cache_seqlens": lengths}
        if dice.random() < 0.5:
            case["cache_leftpad"] = [dice.randint(0, length) for length in lengths]
        if dice.random() < 0.5:
            case |= {"new": dice.choice([q_len, 2]), "rotary": dice.choice([0, 32])}
        slopes = dice.choice([None, None, (HEADS,), (3, HEADS)])
        case["scales"] = slopes and {"alibi_slopes": slopes}
        yield case | {"softcap": dice.choice([0.0, 3.0])}, 3 if slopes == (3, HEADS) else 1


@pytest.mark.parametrize("chunk", [0, 1, 3, 64])
@pytest.mark.parametrize("q_len", [1, 7, (6, 0, 3), (1, 0, 1)], ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_masks_tables_and_appending_combine(device, q_len, chunk):
    for case, launches in combinations(q_len, chunk):
        check(case, device, "torch" if device == "cpu" else "cuda", launches)


@pytest.mark.parametrize("local", [{"attention_chunk": 4}, {"window_size": (3, 1)}], ids=str)
def test_pages_that_no_query_sees_may_be_freed(local):
    call = make(q_len=3, new=3, table="page_table", **local)
    want, _ = by_the_book(cloned(call))
    call["page_table"][0, :18] = -1
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert_close((out, lse), (want, lse.double()))


@pytest.mark.parametrize("local", [{"attention_chunk": 2}, {"window_size": (3, 1)}], ids=str)
def test_queries_that_no_request_owns_give_zeros(local):
    call = make(q_len=(4, 1, 3), **local)
    want = flash_attn_with_kvcache(**call)
    call["q"] = torch.nn.functional.pad(call["q"], (0, 0, 0, 0, 1, 2), value=1)
    call["cu_seqlens_q"] += 1
    padded = torch.nn.functional.pad(want, (0, 0, 0, 0, 1, 2))
    assert torch.equal(flash_attn_with_kvcache(**call), padded)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, FP8, torch.float8_e5m2], ids=str)
def test_cosines_and_sines_of_any_float_dtype(dtype):
    case = {"q_len": 2, "new": 2, "rotary": 32, "causal": True}
    tables = {name: make(**case)[name].to(dtype) for name in ("rotary_cos", "rotary_sin")}
    check(case | tables, "cpu", "torch", 1)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2], ids=str)
def test_a_rotated_fp8_key_saturates(dtype):
    call, largest = make(new=1, rotary=64, dtype=dtype), torch.finfo(dtype).max
    call["k"].fill_(largest)
    flash_attn_with_kvcache(**call)
    assert call["k_cache"].float().abs().max() == largest


def test_takes_its_scheduler_metadata():
    call = make(q_len=2, causal=True)
    sizes = (3, 2, CAPACITY, HEADS, KV_HEADS, DIM)
    metadata = get_scheduler_metadata(*sizes, call["cache_seqlens"], torch.bfloat16, causal=True)
    engines_buffer = torch.ones(4, dtype=torch.int32)
    engines_buffer[: len(metadata)] = metadata
    want = flash_attn_with_kvcache(**call)
    for given in (metadata, engines_buffer):
        assert torch.equal(flash_attn_with_kvcache(**call, scheduler_metadata=given), want)


def test_writes_to_out():
    call = make(q_len=3, attention_chunk=2)
    out = torch.empty(3, 3, 2 * HEADS, DIM).bfloat16()[:, :, ::2]
    assert flash_attn_with_kvcache(**call, out=out) is out
    assert torch.equal(out, flash_attn_with_kvcache(**call))


@pytest.mark.gpu
@pytest.mark.parametrize("name", IN_VERSION_3)
def test_agrees_with_the_real_flash_attention_3(name):
    real = pytest.importorskip("fa3_fwd_interface")
    ours, out, lse = check_case(name, "cuda", NATIVE)
    theirs = make("cuda", **CASES[name])
    their_out, their_lse, *_ = real.flash_attn_with_kvcache(**theirs, return_softmax_lse=True)
    each_may_err = Tolerance(*(2 * bound for bound in TOLERANCES[out.dtype]))
    assert_close((out, lse.mT), (their_out.double(), their_lse.mT.double()), each_may_err)
    assert same_caches(ours, theirs)


GRAPHED = {
    "append": {"table": "block_table", "new": 1, "rotary": 32},
    "chunks": {"table": "both", "q_len": (3, 1, 2), "new": (3, 1, 2), "attention_chunk": 5},
    "right side": {"q_len": 4, "window_size": (9, 1), "scales": {"alibi_slopes": (HEADS,)}},
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", GRAPHED.values(), ids=GRAPHED)
def test_is_captured_in_a_graph(case):
    call, model = make("cuda", **case), make(**case, cache_seqlens=[3, 200, 64])
    flash_attn_with_kvcache(**cloned(call))
    graph = torch.cuda.CUDAGraph()
    with xsplit.trace() as calls, torch.cuda.graph(graph):
        out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    call["cache_seqlens"].copy_(model["cache_seqlens"])
    graph.replay()
    want_out, want_lse = by_the_book(model)
    assert [entry.backend for entry in calls] == [NATIVE]
    assert_close((out.cpu(), lse.mT.cpu()), (want_out, want_lse.mT))


@pytest.mark.gpu
def test_a_token_with_no_place_is_not_written():
    call = make("cuda", new=1, cache_seqlens=[CAPACITY, 5, -9])
    expected = cloned(call)
    expected["k_cache"][1, 5], expected["v_cache"][1, 5] = call["k"][1, 0], call["v"][1, 0]
    flash_attn_with_kvcache(**call)
    assert same_caches(call, expected)


def test_appends_to_an_fp8_cache():
    call = make(new=1, dtype=FP8)
    flash_attn_with_kvcache(**call)
    assert torch.equal(call["k_cache"].float()[range(3), LENGTHS], call["k"].float()[:, 0])


def test_takes_version_2_arguments_by_position():
    call = make(q_len=2, new=2, rotary=32)
    names = ("q", "k_cache", "v_cache", "k", "v", "rotary_cos", "rotary_sin", "cache_seqlens")
    rest = (None, None, None, 0.1, True, (9, 0), 3.0, False, None, 2, False)
    by_position = flash_attn_with_kvcache(*map(cloned(call).get, names), *rest)
    by_name = flash_attn_with_kvcache(
        **call, softmax_scale=0.1, causal=True, window_size=(9, 0), softcap=3.0,
        rotary_interleaved=False, num_splits=2, attention_chunk=0, qv=None, sm_margin=0,
    )  # fmt: skip
    assert torch.equal(by_position, by_name)


def test_takes_version_3_arguments_by_position():
    case = {
        "q_len": (4, 1, 3), "new": (2, 0, 3), "rotary": 32, "table": "both",
        "cache_seqlens": [300, 0, 129], "cache_leftpad": [3, 0, 5], "rotary_seqlens": [9, 8, 7],
        "scales": {"q_descale": (), "k_descale": (KV_HEADS,), "v_descale": (KV_HEADS,)},
        "softmax_scale": 0.1, "causal": False, "window_size": (9, 1), "attention_chunk": 12,
        "softcap": 3.0, "rotary_interleaved": False, "num_splits": 2, "sm_margin": 4,
    }  # fmt: skip
    order = """q k_cache v_cache k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx
        cache_leftpad page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q rotary_seqlens q_descale
        k_descale v_descale softmax_scale causal window_size attention_chunk softcap
        rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin"""
    out, lse = flash_attn_3_with_kvcache(*map(make(**case).get, order.split()), True)
    want_out, want_lse = by_the_book(make(**case))
    assert want_lse.isinf().any()
    assert_close((out, lse.mT), (want_out, want_lse.mT.nan_to_num(posinf=-math.inf)))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"qv": torch.zeros(1)}, "qv"),
        ({"attention_chunk": -1}, "attention_chunk"),
        ({"scheduler_metadata": torch.zeros(1)}, "scheduler_metadata"),
        ({"sm_margin": -8}, "sm_margin"),
        ({"pack_gqa": "no"}, "pack_gqa"),
        ({"sinks": torch.zeros(HEADS)}, "sinks"),
        ({"s_aux": torch.zeros(HEADS)}, "s_aux"),
        ({"window_size": (8, 1, 0)}, "window_size"),
        ({"window_size": torch.tensor([8.0, 1.0])}, "window_size"),
        ({"out": torch.zeros(3, 3, HEADS, DIM)}, "out"),
        ({"out": torch.zeros(DIM).bfloat16().expand(3, 3, HEADS, DIM)}, "out"),
        ({"num_splits": 1000}, "num_splits"),
        ({"v": None}, "v must"),
        ({"v": torch.zeros(3, 2, KV_HEADS, DIM).bfloat16()}, "v must"),
        ({"k": None, "v": None}, "rotary_cos"),
        ({"rotary_sin": None}, "rotary_sin"),
        ({"rotary_seqlens": [0, 0, CAPACITY - 1]}, "row 2.*rotary_cos"),
        ({"cache_seqlens": None}, "cache_seqlens"),
        ({"cache_seqlens": [0, CAPACITY - 2, 0]}, "row 1.*cache_seqlens"),
        ({"cache_seqlens": [0, 0, -1]}, "row 2.*cache_seqlens"),
        ({"cache_batch_idx": [0, 1, 3]}, "row 2"),
        ({"block_table": [[0], [1], [2]], "page_table": [[0], [1], [2]]}, "not both"),
        ({"cache_batch_idx": [0, 3, 2], "page_table": [[0], [1], [2]]}, "row 1.*cache_batch_idx"),
        ({"cache_batch_idx": [0, 1, -1], "page_table": [[0], [1], [2]]}, "row 2.*cache_batch_idx"),
        ({"q": torch.zeros(3, 3, 5, DIM).bfloat16()}, "heads"),
        ({"q": torch.zeros(3, 3, HEADS, DIM).half()}, "k_cache"),
        ({"k_descale": torch.ones(7)}, "k_descale"),
        ({"return_softmax_lse": "yes"}, "return_softmax_lse"),
    ],
)
def test_bad_input_is_named_and_appends_nothing(change, named):
    call = make(q_len=3, new=3, rotary=32, **change)
    before = cloned(call)
    with pytest.raises(xsplit.XsplitError, match=named):
        flash_attn_with_kvcache(**call)
    assert same_caches(call, before)


@pytest.mark.parametrize("local", [{"attention_chunk": 2}, {"window_size": (3, 1)}], ids=str)
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"cache_seqlens": [9, -1, 9]}, "row 1: seq_lens"),
        ({"cache_seqlens": [9, 9, CAPACITY + 1]}, "row 2: seq_lens"),
        ({"cu_seqlens_q": [0, 4, 3, 6]}, "row 1.*cu_seqlens_q"),
        ({"max_seqlen_q": 3}, "row 0.*cu_seqlens_q"),
    ],
)
def test_regrouped_queries_keep_their_checks(change, named, local):
    with pytest.raises(xsplit.ArgumentError, match=named):
        flash_attn_with_kvcache(**make(q_len=(4, 1, 1), **local, **change))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "wrap",
    [AsyncCollectiveTensor, lambda _: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])],
    ids=["collective", "nested"],
)
def test_a_wrapper_tensor_is_named_and_appends_nothing(wrap):
    scales = {"alibi_slopes": (3, HEADS), "q_descale": (), "k_descale": (), "v_descale": ()}
    call = make(
        q_len=(2, 1, 1), new=(2, 1, 1), rotary=32, table="both", scales=scales,
        cache_leftpad=[0, 1, 2], rotary_seqlens=[3, 4, 5], window_size=[9, 0],
        scheduler_metadata=[0], out=torch.empty(4, HEADS, DIM).bfloat16(),
    )  # fmt: skip
    flash_attn_with_kvcache(**cloned(call))
    before = cloned(call)
    for name in call.keys() - {"max_seqlen_q"}:
        with pytest.raises(xsplit.ArgumentTypeError, match=f"^{name} must be a plain tensor"):
            flash_attn_with_kvcache(**call | {name: wrap(call[name])})
    assert same_caches(call, before)


def test_an_out_within_the_cache_is_refused():
    call = make(new=1)
    before, out = cloned(call), call["v_cache"].view(-1, 1, HEADS, DIM)[5:8]
    with pytest.raises(xsplit.ArgumentError, match="out overlaps v_cache"):
        flash_attn_with_kvcache(**call, out=out)
    assert same_caches(call, before)


@pytest.mark.parametrize(("name", "value"), [("XSPLIT_BACKEND", "cuda"), ("XSPLIT_POLICY", "x")])
def test_a_bad_environment_appends_nothing(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    call = make(new=1)
    before = cloned(call)
    with pytest.raises(xsplit.XsplitError, match=value):
        flash_attn_with_kvcache(**call)
    assert same_caches(call, before)


@pytest.mark.slow
@pytest.mark.parametrize("case", GRAPHED.values(), ids=GRAPHED)
def test_compiles_whole(case):
    """One graph also shows that no value is read on the host."""
    torch.compiler.reset()
    call = make(**case)
    eager = cloned(call)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**call), flash_attn_with_kvcache(**eager))
    assert same_caches(call, eager)


def test_a_gradient_through_the_new_keys_is_refused():
    call = make(new=1)
    call["k"].requires_grad_()
    with pytest.raises(xsplit.BackendError, match="no backward"):
        flash_attn_with_kvcache(**call).sum().backward()
