"""What a call writes is apart from all else, and a finished call holds no buffer."""

import gc
import weakref

import pytest
import torch

import xsplit
from xsplit._gate import Dense, assert_close

CPU = torch.device("cpu")
CALL = Dense((400, 70), sinks=True).build(CPU)
PLAN = xsplit.plan(CALL.checked()[0].shape, max_rows=2, device=CPU, num_splits=2)


def buffer(extra=0):
    return torch.zeros(PLAN.scratch_bytes + extra, dtype=torch.uint8)


def placed(tensor, arena, offset):
    return (
        arena[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    )


@pytest.mark.parametrize("name", ["out", "q", "seq_lens", "sinks"])
def test_nothing_may_overlap_the_scratch(name):
    tensor, size = CALL["q" if name == "out" else name].contiguous(), PLAN.scratch_bytes
    arena = buffer(tensor.nbytes)
    plan = PLAN.with_scratch(arena[:size])
    beside = CALL.arguments | {name: placed(tensor, arena, size)}
    assert_close(xsplit.decode(**beside, plan=plan, return_lse=True), CALL.reference())
    for offset in (0, size - 16):
        inside = CALL.arguments | {name: placed(tensor, arena, offset)}
        before = arena.clone()
        with pytest.raises(xsplit.ArgumentError, match=f"scratch overlaps (the input )?{name}"):
            xsplit.decode(**inside, plan=plan)
        assert torch.equal(arena, before)


def test_a_strided_out_is_refused_exactly_where_it_touches():
    heads = CALL["q"].size(-2)
    fused = torch.cat([CALL["q"]] * 2, -2)
    arguments = CALL.arguments | {"q": fused[..., :heads, :]}
    got = xsplit.decode(**arguments, out=fused[..., heads:, :], return_lse=True)
    assert_close(got, CALL.reference())
    with pytest.raises(xsplit.ArgumentError, match="out overlaps the input q"):
        xsplit.decode(**arguments, out=fused[..., heads - 1 : -1, :], return_lse=True)
    scratch = buffer(fused.nbytes)
    out = placed(fused, scratch, 0)[..., heads:, :]
    with pytest.raises(xsplit.ArgumentError, match="scratch overlaps out"):
        xsplit.decode(**arguments, out=out, plan=PLAN.with_scratch(scratch))


def test_a_scratch_that_shrinks_after_a_call_is_refused():
    plan = PLAN.with_scratch(buffer())
    xsplit.decode(**CALL.arguments, plan=plan)
    plan.scratch.resize_(16)
    with pytest.raises(xsplit.CapacityError, match="scratch has 16 bytes"):
        xsplit.decode(**CALL.arguments, plan=plan)


def test_each_plan_uses_its_own_buffer_and_lets_go_of_it():
    held = []
    for _ in range(20):
        scratch = buffer()
        xsplit.decode(**CALL.arguments, plan=PLAN.with_scratch(scratch))
        assert scratch.any()
        held.append(weakref.ref(scratch))
    del scratch
    gc.collect()
    assert not any(ref() is not None for ref in held)
