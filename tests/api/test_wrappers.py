"""Kernels read memory, so a tensor whose values lie elsewhere is refused by name."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
from torch.fx.experimental.proxy_tensor import make_fx

import xsplit
from xsplit._gate import Dense, Mla, Sparse, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*(data pointer of FakeTensor|nested tensors)")
CPU = torch.device("cpu")
EVERY_BIAS = {"sinks": True, "bias_extent": 3, "alibi": True, "scales": "heads"}
SPECS = [
    Dense((40, 7), q_len=(2, 1), table="flat", kv_dtype=torch.float8_e4m3fn, **EVERY_BIAS),
    Dense((40, 7), q_len=2, tree=True),
    Mla((40, 7)),
    Sparse((9, 3), (2, 2)),
]


def freed(tensor):
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    copy.untyped_storage().resize_(0)
    return copy


WRAPPERS = {
    "collective": AsyncCollectiveTensor,
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "functional": torch._to_functional_tensor,
    "negated": torch._neg_view,
    "zero": lambda tensor: torch._efficientzerotensor(tensor.shape, dtype=tensor.dtype),
    "nested": lambda tensor: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "freed": freed,
}


class Tagged(torch.Tensor):
    """A subclass that keeps its values where a tensor does."""


def each_tensor_wrapped(arguments, wrap):
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            yield name, arguments | {name: wrap(value)}
        elif isinstance(value, xsplit.SparseKV):
            for field, fields in each_tensor_wrapped(vars(value), wrap):
                yield f"{name}.{field}", arguments | {name: replace(value, **fields)}


def assert_each_is_refused(function, arguments, wrap):
    for name, changed in each_tensor_wrapped(arguments, wrap):
        function(**arguments)  # the wrapper must not pass for the signature that this leaves
        with pytest.raises(xsplit.ArgumentTypeError, match=rf"^{name} .*must be a plain tensor"):
            function(**changed)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("spec", SPECS, ids=["biases", "tree", "mla", "sparse"])
def test_every_argument_of_every_operator(spec, wrapper):
    call = spec.build(CPU)
    function = getattr(xsplit, call.operator)
    arguments = call.arguments | {"out": function(**call.arguments)}
    assert_each_is_refused(function, arguments, WRAPPERS[wrapper])


def test_a_dtensor():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        arguments = Dense((40, 7), sinks=True).build(CPU).arguments
        for function in (xsplit.decode, xsplit.distributed.decode, xsplit.reference.decode):
            assert_each_is_refused(
                function, arguments, lambda t: DTensor.from_local(t, mesh, [Replicate()])
            )
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["collective", "functional", "negated"])
def test_scratch_and_the_writer(wrapper):
    call, wrap = Dense((400, 7)).build(CPU), WRAPPERS[wrapper]
    plan = xsplit.plan(call.checked()[0].shape, max_rows=2, device=CPU, num_splits=2)
    scratch = torch.empty(plan.scratch_bytes, dtype=torch.uint8)
    xsplit.decode(**call.arguments, plan=plan.with_scratch(scratch))
    with pytest.raises(xsplit.ArgumentTypeError, match="scratch must be a plain tensor"):
        xsplit.decode(**call.arguments, plan=plan.with_scratch(wrap(scratch)))
    written = {
        "cache": torch.zeros(1, 4, 584, dtype=torch.uint8),
        "values": torch.ones(1, 512),
        "slots": torch.tensor([1]),
        "format": "v4",
    }
    assert_each_is_refused(xsplit.write_latents, written, wrap)


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_function_transform(transform):
    call = Dense((40, 7), sinks=True).build(CPU)
    xsplit.decode(**call.arguments)
    sinks = call["sinks"][None] if transform is torch.vmap else call["sinks"]
    with pytest.raises(xsplit.ArgumentTypeError, match="sinks must be a plain tensor"):
        transform(lambda own: xsplit.decode(**call.arguments | {"sinks": own}).sum())(sinks)


@pytest.mark.parametrize(
    "wrap",
    [lambda t: torch.nn.Parameter(t, t.is_floating_point()), lambda t: t.as_subclass(Tagged)],
    ids=["parameter", "subclass"],
)
def test_harmless_subclasses_are_served(wrap):
    arguments = Dense((40, 7), sinks=True).build(CPU).arguments
    want = xsplit.decode(**arguments)
    for _, changed in each_tensor_wrapped(arguments, wrap):
        assert torch.equal(xsplit.decode(**changed), want)


def test_merging_gives_the_result_for_the_wrapped_values():
    outs, lses = torch.randn(3, 2, 8), torch.randn(3, 2)
    got = xsplit.merge_states(torch._neg_view(-outs), AsyncCollectiveTensor(lses))
    assert all(map(torch.equal, got, xsplit.merge_states(outs, lses)))


def test_a_dispatch_mode_sees_the_call():
    call = Dense((40, 7)).build(CPU)

    def attend(q):
        return xsplit.decode(**call.arguments | {"q": q}, return_lse=True)

    graph = make_fx(attend)(torch.zeros_like(call["q"]))
    assert_close(graph(call["q"]), call.reference())
    with FakeTensorMode(allow_non_fake_inputs=True), xsplit.trace() as launched:
        assert attend(call["q"])[0].shape == call["q"].shape
    assert not launched
