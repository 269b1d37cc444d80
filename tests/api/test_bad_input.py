"""Bad input raises by name before anything is written, or spoils only its own row."""

import dataclasses
import math

import pytest
import torch

import xsplit
from xsplit._gate import Dense, Mla, Sparse, assert_close

CPU = torch.device("cpu")
CALLS = {
    "decode": Dense((40, 7), q_len=2).build(CPU),
    "mla_decode": Mla((40, 7)).build(CPU),
    "sparse_decode": Sparse((9, 3), (2, 2)).build(CPU),
}
DENSE, MAIN = CALLS["decode"], CALLS["sparse_decode"]["main"]
Q, K, TABLE = DENSE["q"], DENSE["k_cache"], DENSE["block_table"]
RAGGED = {"q": Q.flatten(0, 1), "max_q_len": 2, "out": None}
TREE = torch.ones(2, 2, 2, dtype=torch.bool)


def ints(*values):
    return torch.tensor(values)


def main(**changes):
    return {"main": dataclasses.replace(MAIN, **changes)}


DECODE = [
    ({"q": Q.tolist()}, TypeError, "q must be a dense tensor"),
    ({"q": Q.double()}, TypeError, "q must have dtype"),
    ({"q": Q[0, 0]}, ValueError, r"q must have shape \[B, Hq, D\]"),
    ({"q": Q[:, :, :7]}, ValueError, "multiple of kv_heads"),
    ({"q": Q.repeat(1, 1, 1, 2)[..., ::2]}, ValueError, "last axis of q"),
    ({"q": Q[..., :20], "k_cache": K[..., :20]}, ValueError, "head_dim"),
    ({"k_cache": K.half()}, TypeError, "k_cache must have dtype"),
    ({"k_cache": K.view(torch.uint8)}, TypeError, "float8_e4m3fn"),
    ({"k_cache": K.to("meta")}, ValueError, "k_cache is on meta"),
    ({"v_cache": K[1:]}, ValueError, "v_cache must have shape"),
    ({"v_cache": None}, TypeError, "v_cache"),
    ({"seq_lens": [40, 7]}, TypeError, "seq_lens"),
    ({"seq_lens": ints(40, 7).float()}, TypeError, "seq_lens"),
    ({"seq_lens": ints(40)}, ValueError, r"seq_lens must have shape \[2\]"),
    ({"block_table": None}, ValueError, "without a block_table"),
    ({"block_table": TABLE.flatten()}, ValueError, "block_table must have shape"),
    ({"page_indptr": ints(0, 3, 4)}, ValueError, "block_table must have shape"),
    ({"cu_seqlens_q": ints(0, 2, 4)}, ValueError, r"\[T, Hq, D\]"),
    ({**RAGGED, "cu_seqlens_q": ints(0, 2, 4), "max_q_len": None}, ValueError, "needs max_q_len"),
    ({"max_q_len": 3}, ValueError, "max_q_len is 3"),
    ({"scale": math.nan}, ValueError, "scale"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale"),
    ({"causal": 1}, TypeError, "causal"),
    ({"window": 0}, ValueError, "window"),
    ({"window": (4, 0)}, TypeError, "window"),
    ({"softcap": 0.0}, ValueError, "softcap"),
    ({"sinks": torch.zeros(2)}, ValueError, "sinks"),
    ({"rel_bias": torch.zeros(2, 8, 4)}, ValueError, "rel_bias"),
    ({"k_scale": torch.ones(8)}, ValueError, "k_scale"),
    ({"v_scale": "1"}, TypeError, "v_scale"),
    ({"draft_mask": TREE.int()}, TypeError, "draft_mask"),
    ({"draft_mask": TREE, "window": 4}, ValueError, "draft_mask cannot be combined with window"),
    ({"draft_mask": TREE, "alibi_slopes": torch.ones(8)}, ValueError, "alibi_slopes"),
    ({"out": Q.float()}, TypeError, "out"),
    ({"out": Q[0].clone()}, ValueError, "out must have shape"),
    ({"out": Q[:1].clone().expand_as(Q)}, ValueError, "share memory"),
    ({"out": Q}, ValueError, "out overlaps the input q"),
    ({"return_lse": "yes"}, TypeError, "return_lse"),
    ({"policy": "fast"}, ValueError, "policy must be one of"),
    *(({"num_splits": n}, ValueError, "num_splits") for n in (0, 257)),
    *(({"num_splits": n}, TypeError, "num_splits") for n in (True, 2.0, [2])),
    ({"backend": "cuda"}, RuntimeError, "NVIDIA GPU"),
    ({"plan": "tuned"}, TypeError, "plan"),
    ({"seq_lens": ints(40, 49)}, ValueError, "row 1: seq_lens is 49"),
    ({"seq_lens": ints(-1, 7)}, ValueError, "row 0: seq_lens is -1"),
    ({"block_table": TABLE + ints([0], [99])}, ValueError, "row 1: block_table names page"),
    ({"block_table": TABLE[0], "page_indptr": ints(0, 2, 3)}, ValueError, "row 0: .*needs 3 pages"),
    ({**RAGGED, "cu_seqlens_q": ints(0, 1, 4)}, ValueError, "row 1: .*cu_seqlens_q is 3"),
]
MLA = [
    ({"q": torch.zeros(2, 16, 512).bfloat16()}, ValueError, "576"),
    ({"q": torch.zeros(2, 129, 576).bfloat16()}, ValueError, "heads"),
    ({"kv_cache": CALLS["mla_decode"]["kv_cache"][:, :, None]}, ValueError, r"\[pages, P, 576\]"),
]
SPARSE = [
    ({"q": torch.zeros(2, 16, 512).half()}, TypeError, "bfloat16"),
    ({"q": torch.zeros(2, 16, 576).bfloat16()}, ValueError, "'v4' needs a head_dim"),
    ({"main": MAIN.cache}, TypeError, "main must be an xsplit.SparseKV"),
    (main(cache=MAIN.cache[..., :576]), ValueError, r"\[pages, P, 584\]"),
    (main(cache=MAIN.cache[:, ::2]), ValueError, "pages of main.cache.*contiguous"),
    (main(cache=MAIN.cache.view(torch.int8)), TypeError, "uint8"),
    (main(format="v32"), ValueError, "extra must have main's format"),
    (main(indices=MAIN.indices[:1]), ValueError, "main.indices"),
    (main(indptr=ints(0, 1, 2)), ValueError, "not both"),
    (main(lengths=ints(9, 10)), ValueError, "row 1: main.lengths is 10"),
    (main(indices=ints(1, 2), lengths=None, indptr=ints(0, 2, 1)), ValueError, "row 1"),
]
MISTAKES = dict(zip(CALLS, (DECODE, MLA, SPARSE), strict=True))


@pytest.mark.parametrize(
    ("operator", "changes", "error", "message"),
    [(op, *row) for op, rows in MISTAKES.items() for row in rows],
)
def test_refused_before_anything_is_written(operator, changes, error, message):
    call, function = CALLS[operator], getattr(xsplit, operator)
    out = function(**call.arguments, out=torch.empty_like(function(**call.arguments))).fill_(1)
    with xsplit.trace() as records, pytest.raises(error, match=message) as caught:
        function(**{**call.arguments, "out": out, **changes})
    assert isinstance(caught.value, xsplit.XsplitError)
    assert not records and (out == 1).all()


@pytest.mark.parametrize(
    ("operator", "other"),
    [("decode", Dense((9,), q_len=2)), ("mla_decode", Mla((9,))), ("sparse_decode", Sparse((9,)))],
)
def test_refused_alike_after_a_call_of_another_size(operator, other, fresh_dispatch):
    function, good = getattr(xsplit, operator), other.build(CPU).arguments
    for changes, error, message in MISTAKES[operator]:
        fresh_dispatch()
        refusals = set()
        for _ in range(2):
            with pytest.raises(error, match=message) as caught:
                function(**CALLS[operator].arguments | changes)
            refusals.add(repr(caught.value))
            function(**good)
        assert len(refusals) == 1


def test_empty_batches_and_queries():
    none = {name: DENSE[name][:0] for name in ("q", "seq_lens", "block_table")}
    for changes in (none, {"q": Q[:, :0]}):
        out, lse = xsplit.decode(**DENSE.arguments | changes, return_lse=True)
        assert out.shape == changes["q"].shape and lse.shape == out.shape[:-1]


def test_an_unaligned_out_is_filled_in_place():
    out = torch.zeros(2, 2, 8, 129, dtype=Q.dtype)[..., 1:]
    assert xsplit.decode(**DENSE.arguments, out=out) is out
    assert torch.equal(out, xsplit.decode(**DENSE.arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [Dense, Mla])
@pytest.mark.parametrize("table", ["rows", "flat"])
def test_bad_device_values_spoil_only_their_own_row(kind, table, monkeypatch):
    call = kind((900, 300, 500, 40), table=table).build(torch.device("cuda", 0))
    function, want = getattr(xsplit, call.operator), call.reference()
    call["seq_lens"][3] = 2**30
    entries = call["block_table"]
    first = entries[1] if table == "rows" else entries[int(call["page_indptr"][1]) :]
    first[0], first[1] = 2**31 - 1, -5
    with xsplit.trace() as records:
        got = function(**call.arguments, return_lse=True)
    assert records[0].backend != "torch"
    assert_close([t[::2] for t in got], [t[::2] for t in want])
    monkeypatch.setenv("XSPLIT_CHECK", "1")
    with pytest.raises(ValueError, match="row 3"):
        function(**call.arguments)
