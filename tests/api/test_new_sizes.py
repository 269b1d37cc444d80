"""What calls of other sizes left behind changes neither a call's launch nor its errors."""

from dataclasses import replace

import pytest
import torch
from fake_gpus import Machine
from hypothesis import given
from hypothesis import strategies as st

import xsplit
from xsplit._gate import Dense, Mla, Sparse
from xsplit._planning import scalars
from xsplit._problem.arguments import MLA, OPERATORS, SPARSE
from xsplit._problem.call_checks import dense, sparse
from xsplit._runtime import call as runtime
from xsplit._runtime import plans, prepared
from xsplit._runtime.backends import base

CPU = torch.device("cpu")
LENS = (700, 40, 300)
DENSE = Dense(LENS)
# The calls of a row share a plan.
FAMILIES = {
    "decode": [
        DENSE,
        Dense(LENS[:1]),
        Dense(LENS * 3),
        replace(DENSE, table_keys=4096),
        replace(DENSE, table="flat"),
        replace(DENSE, q_len=4),
        replace(DENSE, q_len=(1, 2, 1)),
        replace(DENSE, q_len=(1, 30, 7)),
        replace(DENSE, q_len=3, tree=True),
        replace(DENSE, layout="head-major", index_dtype=torch.int64),
        replace(DENSE, layout="unaligned"),
        replace(DENSE, page=48, window=100, sinks=True),
    ],
    "mla": [Mla(LENS), Mla(LENS[:1]), Mla(LENS, table="flat"), Mla(LENS, q_len=(1, 5, 2))],
    "sparse": [Sparse((90, 3)), Sparse((9, 300, 70)), Sparse((90, 3), (20, 2))],
}


@pytest.fixture
def launched(monkeypatch, tmp_path, fresh_dispatch):
    """The code object, grid and scalars of each kernel that a fake H100 is given."""
    machine = Machine(monkeypatch, tmp_path)
    gpu = machine.plug("sm_90", 132)
    machine.install("sm90")
    gpu.submit = lambda launchers, _: gpu.launched.extend((f.handle, *own) for f, *own in launchers)
    return gpu.launched


def forget_everything():
    runtime.forget_signatures()
    for module in (runtime, prepared, base, scalars, dense, sparse):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def plan_for(call, **options):
    return xsplit.plan(call.checked()[0].shape, device=CPU, **{"max_rows": 64} | options)


def on_scratch(plan):
    return plan.with_scratch(torch.empty(plan.scratch_bytes, dtype=torch.uint8))


@pytest.mark.parametrize("policy", ["tuned", "pin", "per_token"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_launch_is_that_of_a_first_call(family, policy, launched):
    calls = [spec.build(CPU) for spec in FAMILIES[family]]
    plan = plan_for(calls[0], policy=policy)

    def launch(call, **options):
        launched.clear()
        getattr(xsplit, call.operator)(**call.arguments, **options)
        assert launched
        return [*launched]

    for options in ({"plan": plan}, {"plan": on_scratch(plan)}, {"policy": policy}):
        cold = []
        for call in calls:
            forget_everything()
            cold.append(launch(call, **options))
        for order in (1, -1):
            forget_everything()
            assert [launch(call, **options) for call in calls[::order]] == cold[::order]


def test_a_refusal_is_that_of_a_first_call(launched):
    small, call = Dense(LENS[:2]).build(CPU), DENSE.build(CPU)
    q, table = call["q"], call["block_table"]
    plan = on_scratch(plan_for(small, max_rows=3, max_seq_len=1024))
    shrunk = on_scratch(plan)
    shrunk.scratch.resize_(16)
    mistakes = [
        (Dense(LENS * 2).build(CPU).arguments, "max_rows=3"),
        ({"block_table": table.repeat(1, 2)}, "max_seq_len=1024"),
        ({"block_table": small["block_table"]}, "block_table must have shape"),
        ({"seq_lens": small["seq_lens"]}, "seq_lens must have shape"),
        ({"q": q[:, :4]}, "plan is for"),
        ({"q": q[:, :7]}, "multiple of kv_heads"),
        ({"q": q.half()}, "k_cache must have dtype"),
        ({"q": torch._neg_view(q)}, "negated view"),
        ({"out": torch.empty_like(small["q"])}, "out must have shape"),
        ({"out": q}, "out overlaps the input q"),
        ({"out": plan.scratch[: q.nbytes].view(q.dtype).view(q.shape)}, "scratch overlaps out"),
        ({"plan": shrunk}, "scratch has 16 bytes"),
        ({"plan": replace(plan, device=replace(plan.device, sm_count=66))}, "the tensors are on"),
        ({"policy": "pin"}, "contradicts the plan"),
    ]

    def refusal(changes, message):
        launched.clear()
        with pytest.raises(xsplit.XsplitError, match=message) as caught:
            xsplit.decode(**call.arguments | {"plan": plan} | changes)
        assert not launched
        return repr(caught.value)

    for mistake in mistakes:
        forget_everything()
        cold = refusal(*mistake)
        xsplit.decode(**small.arguments, plan=plan)
        assert refusal(*mistake) == refusal(*mistake) == cold


def test_a_changed_environment_is_read_anew(monkeypatch):
    xsplit.decode(**Dense((9,)).build(CPU).arguments)
    monkeypatch.setenv("XSPLIT_CHECK", "maybe")
    with pytest.raises(xsplit.ArgumentError, match="XSPLIT_CHECK"):
        xsplit.decode(**Dense((9, 9)).build(CPU).arguments)


def test_a_plan_is_narrowed_once_for_all_sizes_and_not_kept_for_ever(launched, monkeypatch):
    calls = [Dense((9,) * batch).build(CPU) for batch in (1, 2, 3)]
    plan = plan_for(calls[0])
    for call in calls:
        xsplit.decode(**call.arguments, plan=plan)
    assert len(plans._narrowings) == 1
    monkeypatch.setattr(plans, "_MOST_REMEMBERED", 2)
    for rows in range(1, 6):
        xsplit.decode(**calls[0].arguments, plan=plan_for(calls[0], max_rows=rows))
        assert len(plans._narrowings) <= 2


@pytest.mark.parametrize("spec", [DENSE, Mla(LENS, q_len=(1, 1, 1)), Sparse((9, 300, 70))])
def test_a_new_batch_size_has_only_its_sizes_checked(spec, launched, monkeypatch):
    call = spec.build(CPU)
    operator = OPERATORS[call.operator]
    run = getattr(xsplit, call.operator)
    run(**call.arguments)
    launched.clear()
    if operator is SPARSE:
        main = call["main"]
        fewer = {"main": replace(main, indices=main.indices[:2], lengths=main.lengths[:2])}
    else:
        fewer = {name: call[name][:2] for name in ("seq_lens", "block_table")}
        if operator is MLA:
            fewer["cu_seqlens_q"] = call["cu_seqlens_q"][:3]
    fewer["q"] = call["q"][:2]
    for name in fewer.keys() - {"q"}:
        with pytest.raises(xsplit.ArgumentError, match="must have shape"):
            run(**call.arguments | fewer | {name: call[name]})
    assert not launched
    monkeypatch.setattr(operator, "check", None)
    assert len(run(**call.arguments | fewer)) == 2 and launched


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("seq_lens", lambda t: t.float(), "seq_lens must have dtype"),
        ("seq_lens", torch._neg_view, "negated view"),
        ("seq_lens", lambda t: t.repeat(2)[::2], "must be contiguous"),
        ("block_table", lambda t: t[:, 0].contiguous(), "block_table must have shape"),
        ("seq_starts", lambda t: t.repeat(2), "seq_starts must have shape"),
        ("sinks", lambda t: t[:2], "sinks must have shape"),
        ("v_cache", lambda t: t[1:], "v_cache must have shape"),
        ("q", lambda t: t[..., :32], "k_cache must have shape"),
    ],
)
def test_a_new_batch_size_hides_no_other_mistake(name, change, message, launched):
    call = replace(DENSE, sinks=True).build(CPU)
    arguments = call.arguments | {"seq_starts": torch.zeros(len(LENS), dtype=torch.int32)}
    xsplit.decode(**arguments)
    fewer = arguments | {
        n: arguments[n][:2] for n in ("q", "seq_lens", "block_table", "seq_starts")
    }
    with pytest.raises(xsplit.XsplitError, match=message):
        xsplit.decode(**fewer | {name: change(fewer[name])})


RESIZED = [
    spec.build(CPU)
    for spec in (
        DENSE,
        replace(DENSE, table="flat"),
        replace(DENSE, q_len=2),
        replace(DENSE, q_len=(1, 3, 1)),
        Mla(LENS, table="flat", q_len=(1, 1, 1)),
        Sparse((90, 3, 5), (20, 2, 1)),
    )
]


@given(st.sampled_from(RESIZED), st.integers(0, 3), st.data())
def test_the_short_cut_accepts_only_what_the_checks_do(call, fewer, data):
    operator, (problem, operands) = OPERATORS[call.operator], call.checked()
    cut = {}
    for row in operator.operands:
        if row.has_batch_sizes and (tensor := getattr(operands, row.name)) is not None:
            rows = len(tensor) - fewer + data.draw(st.sampled_from([0, 0, 0, 0, -1, 1]))
            cut[row.name] = tensor[: max(0, rows)]
    operands = operands._replace(**cut)
    settings = {row.name: call.arguments.get(row.name, row.default) for row in operator.settings}
    if operator is SPARSE:
        settings |= dict.fromkeys(("main_format", "extra_format"), call["main"].format)
        settings |= dict.fromkeys(("main_fp8", "extra_fp8"), call["main"].fp8)
    if resized := operator.resize(problem, operands, (*settings.values(),)):
        assert resized == operator.check(operands, (*settings.values(),))


@pytest.mark.parametrize("policy", ["tuned", "pin"])
@pytest.mark.parametrize("spec", [Dense((900,) * 40), Mla((900,) * 40, q_len=(1,) * 40)])
def test_a_resized_launch_is_that_of_a_first_call(spec, policy, launched):
    whole = spec.build(CPU)
    plan = on_scratch(plan_for(whole, policy=policy))

    def launch(batch):
        own = {name: whole[name][:batch] for name in ("q", "seq_lens")}
        own["block_table"] = whole["block_table"][:batch].repeat(1, batch % 3 + 1)
        if "cu_seqlens_q" in whole.arguments:
            own["cu_seqlens_q"] = whole["cu_seqlens_q"][: batch + 1]
        out = own["q"].new_empty(*own["q"].shape[:-1], plan.shape.value_dim)
        launched.clear()
        getattr(xsplit, whole.operator)(**whole.arguments | own, out=out, plan=plan)
        return [*launched]

    batches = (1, 40, 2, 17, 1, 40)
    cold = [forget_everything() or launch(batch) for batch in batches]
    forget_everything()
    assert [launch(batch) for batch in batches] == cold
    assert len(runtime._signatures._entries) == 1
