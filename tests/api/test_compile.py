from dataclasses import replace

import pytest
import torch
from real_gpu import NATIVE
from torch._dynamo.testing import CompileCounterWithBackend

import xsplit
from xsplit._gate import Dense, Mla, Nvfp4, Sparse, assert_close, assert_same_bits
from xsplit._gate.inputs import latent_cache

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LENS = (300, 5, 130)
SPECS = {
    "decode": Dense(LENS, dim=64, table_keys=320),
    "mla_decode": Mla(LENS, q_len=2, table_keys=320),
    "sparse_decode": Sparse((200, 3, 70), (9, 0, 30), sinks=True),
}
EVERY_OPTION = {
    "scores": Dense(LENS, q_len=2, window=70, softcap=3.0, sinks=True, bias_extent=9, alibi=True),
    "ragged tree": Dense(LENS, q_len=(2, 0, 3), tree=True, table="flat", starts=(7, 0, 1)),
    "fp8": Dense(LENS, kv_dtype=torch.float8_e4m3fn, scales="heads", layout="packed"),
    "numbers": Dense(LENS, q_len=3, causal=False, scales="numbers", table="none", value_dim=64),
    "mla": Mla(LENS, q_len=(1, 2, 0), causal=False, table="flat"),
    "v32": Sparse((70, 3), (9, 1), format="v32", lists="flat", fp8=("e4m3fnuz", "e4m3fn")),
    "nvfp4": Nvfp4(LENS, value_dim=64, layout="packed", kv_dtype=torch.float4_e2m1fn_x2),
    "fp8 mla": Mla(LENS, dim=320, kv_dtype=torch.float8_e4m3fn, scales="tensors"),
    "v41": Sparse((70, 3), (9, 1), format="v41", extra_format="v41_fp4"),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(operator, **options):
    options = {"fullgraph": True, "backend": "aot_eager"} | options
    return torch.compile(getattr(xsplit, operator), **options)


def plan_for(call, **options):
    return xsplit.plan(call.checked()[0].shape, device=call["q"].device, **options)


def with_own_scratch(plan, device=CPU):
    return plan.with_scratch(
        torch.full((plan.scratch_bytes,), 255, dtype=torch.uint8, device=device)
    )


@pytest.mark.parametrize("operator", SPECS)
def test_one_graph_serves_every_batch(operator):
    counter = CompileCounterWithBackend("inductor")
    function = compiled(operator, dynamic=True, backend=counter)
    for batch in (11, 13):
        counts = tuple(range(70, 70 + batch))
        sizes = (
            {"main": counts, "extra": counts} if operator == "sparse_decode" else {"lens": counts}
        )
        call = replace(SPECS[operator], **sizes).build(CPU)
        with xsplit.trace() as calls:
            assert_close(function(**call.arguments, return_lse=True), call.reference())
        assert [(entry.operator, entry.backend) for entry in calls] == [(operator, "torch")]
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pair_of_queries_and_the_width_of_its_result(dynamic):
    call = EVERY_OPTION["fp8 mla"].build(CPU)
    step = torch.compile(
        lambda arguments: xsplit.mla_decode(**arguments).unflatten(-1, (4, 64)),
        fullgraph=True,
        backend="aot_eager",
        dynamic=dynamic,
    )
    got = step(call.changed(q=call["q"].split([256, 64], -1)).arguments)
    assert torch.equal(got.flatten(-2), xsplit.mla_decode(**call.arguments))


def test_an_nvfp4_write_is_seen_by_the_attention_after_it():
    def step(arguments, k):
        caches = {name: t for name, t in arguments.items() if name[:2] in ("k_", "v_")}
        xsplit.write_kv(k=k, v=-k, slots=torch.tensor([16]), **caches)
        return xsplit.decode(**arguments).unflatten(-1, (2, 64))

    function = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert (function(Nvfp4((1,)).build(CPU).arguments, torch.full((1, 2, 128), 3.0)) == -3).all()


@pytest.mark.parametrize("name", EVERY_OPTION)
def test_every_option_gives_the_eager_bits(name):
    call = EVERY_OPTION[name].build(CPU).changed(scale=0.07, return_lse=True)
    eager = getattr(xsplit, call.operator)(**call.arguments)
    assert_same_bits(compiled(call.operator, dynamic=True)(**call.arguments), eager, "compiled")


def test_launch_options_reach_the_call():
    call, function = SPECS["decode"].build(CPU), compiled("decode", dynamic=True)
    for options in (
        {"num_splits": 3, "backend": "torch"},
        {"num_splits": xsplit.SplitConfig(128, 2), "policy": "pin"},
        {"num_splits": xsplit.StepTable({64: 1, 200: 2}, 5)},
        {"policy": "per_token"},
        {"plan": plan_for(call, max_rows=3, num_splits=2)},
        {"plan": xsplit.Plan.from_json(plan_for(call, max_rows=3, policy="pin").to_json())},
    ):
        with xsplit.trace() as calls:
            assert torch.equal(*(f(**call.arguments, **options) for f in (function, xsplit.decode)))
        assert repr(calls[0]).partition("(")[2] == repr(calls[1]).partition("(")[2]
    with pytest.raises(xsplit.BackendError, match="eager call"):
        calls[0].splits()


@pytest.mark.parametrize("operator", SPECS)
def test_out_and_a_plans_scratch_are_written(operator):
    call = SPECS[operator].build(CPU)
    plan = with_own_scratch(plan_for(call, max_rows=8, num_splits=2))
    want = call.reference()
    room = torch.full((2, *want[0].shape), torch.nan, dtype=torch.bfloat16)
    function = compiled(operator, backend="inductor")
    out, lse = function(**call.arguments, out=room[1], plan=plan, return_lse=True)
    assert_close((room[1], lse), want)
    assert out.data_ptr() == room[1].data_ptr() and room[0].isnan().all()
    assert (plan.scratch != 255).any()


def test_bad_calls_raise_the_eager_errors():
    call, function = SPECS["decode"].build(CPU), compiled("decode")
    out = torch.zeros(3, 8, 64)
    for error, named, options in (
        (xsplit.CapacityError, "max_rows=3", {"plan": plan_for(call, max_rows=2)}),
        (
            xsplit.ArgumentError,
            "contradicts",
            {"plan": plan_for(call, max_rows=3), "policy": "pin"},
        ),
        (xsplit.ArgumentError, "window", {"window": 0}),
        (xsplit.ArgumentTypeError, "out must", {"out": out}),
        (xsplit.BackendError, "NVIDIA", {"backend": "cuda"}),
    ):
        with pytest.raises(error, match=named):
            function(**call.arguments, **options)
    assert not out.any()


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("operator", SPECS)
def test_opcheck(operator, into):
    """On the very arguments that a compiled call passes."""
    call, seen = SPECS[operator].build(CPU), []
    parts = (call.arguments.get(name) for name in ("k_cache", "v_cache", "kv_cache"))
    for cache in filter(torch.is_tensor, parts):
        cache.nan_to_num_(0)  # opcheck compares inputs before and after, and NaN differs
    if into:
        call = call.changed(
            out=call.reference()[0].bfloat16(), plan=with_own_scratch(plan_for(call, max_rows=8))
        )

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "xsplit":
                seen.append((target, args))
            return super().call_function(target, args, kwargs)

    compiled(operator, backend=lambda graph, _: Recorder(graph).run)(**call.arguments)
    ((target, args),) = seen
    assert set(torch.library.opcheck(target, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("format", ["v4", "v32", "plain"])
def test_writing_attending_and_merging_in_one_graph(format):
    dim = 576 if format == "v32" else 512

    def step(cache, values, slots, q):
        xsplit.write_latents(cache, values, slots, format=format)
        halves = [xsplit.SparseKV(cache, own[None], format=format) for own in slots.chunk(2)]
        outs, lses = zip(
            *[xsplit.sparse_decode(q, h, return_lse=True) for h in halves], strict=True
        )
        return xsplit.merge_states(torch.stack(outs), torch.stack(lses))

    inputs = (torch.randn(4, dim), torch.tensor([9, -1, 0, 5]), torch.randn(1, 4, dim).bfloat16())
    caches = [latent_cache(format, 4, 3, dim, CPU) for _ in range(2)]
    function = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_same_bits(function(caches[0], *inputs), step(caches[1], *inputs), "compiled")
    assert torch.equal(*(cache.view(torch.uint8) for cache in caches))


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("operator", "leaf"), [("decode", "v_cache"), ("mla_decode", "q"), ("sparse_decode", "sinks")]
)
def test_forward_works_and_backward_raises(operator, leaf, compiles, into):
    call = SPECS[operator].build(CPU)
    want = call.reference()
    given = torch.empty_like(want[0], dtype=torch.bfloat16) if into else None
    call[leaf].requires_grad_()
    function = compiled(operator) if compiles else getattr(xsplit, operator)
    out, lse = function(**call.arguments, out=given, return_lse=True)
    assert_close((out.detach(), lse.detach()), want)
    assert given is None or torch.equal(given, out)
    with pytest.raises(xsplit.BackendError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "into"), [*((operator, False) for operator in SPECS), ("decode", True)]
)
def test_reduce_overhead_replays_the_cuda_kernel(operator, into):
    gpu = torch.device("cuda", torch.cuda.current_device())
    call = SPECS[operator].build(gpu)
    options = {"return_lse": True, "num_splits": 3}
    if into:
        plan = with_own_scratch(plan_for(call, max_rows=8, num_splits=3), gpu)
        options |= {"plan": plan, "out": call.reference()[0].bfloat16()}
        torch._dynamo.mark_static_address(plan.scratch)
        torch._dynamo.mark_static_address(options["out"])
    function = compiled(operator, backend="inductor", mode="reduce-overhead")
    with xsplit.trace() as calls:
        for _ in range(5):
            call["q"].normal_()
            torch.compiler.cudagraph_mark_step_begin()
            got = [part.clone() for part in function(**call.arguments, **options)]
            assert_close(got, call.reference())
    assert {entry.backend for entry in calls} == {NATIVE}
    assert len(calls) < 5, "the later steps should be replays"
