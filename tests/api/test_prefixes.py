"""`find_prefixes`, and what `decode` and `mla_decode` make of its result."""

import pytest
import torch

import xsplit
from xsplit._cli import main
from xsplit._gate import Dense, Mla, assert_close
from xsplit._gate.forests import Forest
from xsplit._spec.targets import TARGETS
from xsplit._spec.variants import variants

CPU = torch.device("cpu")


def batch(kind=Dense, **fields):
    return Forest.nested(kind((), q_heads=4, **fields), (1, 256), (4, 20)).build(CPU)


def find(call, **changes):
    problem, given = call.checked()
    tables = {n: call[n] for n in ("page_indptr", "cu_seqlens_q") if n in call.arguments}
    arguments = {
        "shape": problem.shape, "seq_lens": given.seq_lens, "block_table": given.block_table,
        "page_size": given.k.size(1), "max_q_len": problem.max_q_len, **tables,
    }  # fmt: skip
    return xsplit.find_prefixes(**arguments | changes)


def attend(call, prefixes, **options):
    operator = getattr(xsplit, call.operator)
    with xsplit.trace() as records:
        result = operator(**call.arguments, prefixes=prefixes, return_lse=True, **options)
    assert_close(result, call.reference())
    return records[0].shared_keys()


@pytest.mark.parametrize("kind", [Dense, Mla])
def test_trace_tells_how_many_keys_were_read_once(kind):
    call = batch(kind)
    assert (attend(call, find(call)), attend(call, None)) == (256, 0)
    operator = getattr(xsplit.reference, call.operator)
    assert torch.equal(operator(**call.arguments, prefixes=find(call)), call.reference()[0])


@pytest.mark.parametrize("options", [{"window": 50}, {"alibi_slopes": torch.ones(4)}])
def test_where_position_matters_a_call_reads_as_without(options):
    call = batch().changed(**options)
    assert attend(call, find(call)) == 0


def test_a_forced_split_count_is_kept():
    call = batch()
    with xsplit.trace() as records:
        assert attend(call, find(call), num_splits=2) == 0
    assert records[0].splits() == [2] * 4


def test_out_is_refilled_in_place():
    call = batch()
    found = find(call, seq_lens=call["seq_lens"] * 0)
    assert find(call, out=found) is found
    assert attend(call, found) == 256


def test_a_plans_own_scratch_need_not_grow():
    call = batch()
    plan = xsplit.plan(call.checked()[0].shape, max_rows=4, device="cpu")
    plan = plan.with_scratch(torch.empty(plan.scratch_bytes, dtype=torch.uint8))
    assert attend(call, find(call), plan=plan) == 256


@pytest.mark.parametrize("policy", ["pin", "per_token"])
def test_invariant_policies_refuse_it_by_name(policy, monkeypatch):
    call = batch()
    plan = xsplit.plan(call.checked()[0].shape, max_rows=4, device="cpu", policy=policy)
    for options in ({"policy": policy}, {"plan": plan}):
        with pytest.raises(xsplit.ArgumentError, match=f"prefixes.*'{policy}'"):
            attend(call, find(call), **options)
    monkeypatch.setenv("XSPLIT_POLICY", policy)
    with pytest.raises(xsplit.ArgumentError, match=f"prefixes.*'{policy}'"):
        attend(call, find(call))


OTHERS = {
    "heads": lambda call: {"shape": xsplit.GqaShape(8, 2, 128, torch.bfloat16)},
    "operator": lambda call: {"shape": xsplit.MlaShape(4, torch.bfloat16)},
    "batch": lambda call: {name: call[name][:3] for name in ("seq_lens", "block_table")},
    "page": lambda call: {"page_size": 32},
    "queries": lambda call: {"max_q_len": 2},
    "ragged": lambda call: {"cu_seqlens_q": torch.arange(5)},
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_result_for_another_call_is_refused(other):
    call = batch()
    found = find(call, **OTHERS[other](call))
    with pytest.raises(xsplit.ArgumentError, match=r"prefixes was found for .* has 4 requests"):
        attend(call, found)
    with pytest.raises(xsplit.ArgumentError, match="out is for"):
        find(call, out=found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": xsplit.SparseShape(4, "v4")}, "shape must be"),
        ({"page_size": 0}, "page_size"),
        ({"max_q_len": 1.0}, "max_q_len"),
        ({"seq_lens": torch.ones(4)}, "seq_lens must have dtype"),
        ({"block_table": None}, "block_table"),
        ({"block_table": torch.zeros(3, 9, dtype=torch.int32)}, "block_table must have shape"),
        ({"page_indptr": torch.arange(5)}, "block_table must have shape"),
        ({"cu_seqlens_q": torch.arange(4)}, "cu_seqlens_q"),
        ({"out": torch.zeros(4)}, "out must come from"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(xsplit.XsplitError, match=message):
        find(batch(), **changes)


def test_only_a_result_of_the_search_is_taken():
    with pytest.raises(xsplit.ArgumentTypeError, match="prefixes must come from"):
        attend(batch(), torch.zeros(100, dtype=torch.int32))


@pytest.mark.parametrize("change", ["shared page", "private page", "length", "queries"])
def test_checks_report_a_stale_result(change):
    call = batch(q_len=(1, 2, 1, 1))
    found, table = find(call), call["block_table"]
    if change.endswith("page"):
        first = 3 if change == "shared page" else 16
        table[2, first : first + 2] = table[2, first : first + 2].flip(0)
    elif change == "length":
        call["seq_lens"][2] -= 1
    else:
        call["cu_seqlens_q"][3] += 1
    with pytest.raises(xsplit.ArgumentError, match="row 2: prefixes is stale"):
        attend(call, found)


def test_an_empty_batch():
    call = batch()
    empty = call.changed(**{name: call[name][:0] for name in ("q", "seq_lens", "block_table")})
    assert xsplit.decode(**empty.arguments, prefixes=find(empty, max_q_len=1)).shape == (0, 4, 128)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [Dense, Mla])
def test_the_search_and_the_call_compile_as_one_graph(kind, dynamic):
    call = batch(kind)
    shape, operator = call.checked()[0].shape, getattr(xsplit, call.operator)
    page_size = kind(()).page

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=dynamic)
    def step(arguments):
        tables = arguments["seq_lens"], arguments["block_table"]
        found = xsplit.find_prefixes(shape, *tables, page_size=page_size)
        return operator(**arguments, prefixes=found, return_lse=True), found

    result, found = step(call.arguments)
    assert_close(result, call.reference())
    assert attend(call, found) == 256


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_tallest_native_kernel_of_each_dense_shape_takes_groups(target):
    plain = [v for v in variants(target, target.backend) if not v.folding]
    keys = {key for v in plain for key in v.serves if key.operator != "sparse_decode"}
    tallest = (max((v for v in plain if key in v.serves), key=lambda v: v.rows) for key in keys)
    assert keys and all(variant.takes_groups for variant in tallest)


def test_explain_shows_what_is_shared(capsys):
    assert main(["explain", "--device=H200", "--lens=64x9000", "--shared=1x4096,4x4096"]) == 0
    text = capsys.readouterr().out
    assert "20480 keys, read once by 5 groups" in text
    assert "decode_wgmma_bfloat16_d128" in text
    assert main(["explain", "--device=H200", "--lens=64x9000", "--shared=1x128"]) == 0
    assert "nothing, as that would not pay" in capsys.readouterr().out
