"""Kernels get the addresses of each call's own tensors."""

import pytest
import torch
from fake_gpus import Machine

import xsplit
from xsplit._gate import Dense
from xsplit._spec import abi


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned q", "copied q"])
def test_the_struct_has_each_tensors_address(monkeypatch, tmp_path, fresh_dispatch, offset):
    machine, submitted = Machine(monkeypatch, tmp_path), []
    machine.plug("sm_90").submit = lambda launchers, pointers: submitted.append(pointers)
    machine.install("sm90")
    calls = [Dense((3000,), sinks=True).build(torch.device("cpu")) for _ in range(2)]
    plan = xsplit.plan(calls[0].checked()[0].shape, max_rows=1, device="cpu")
    for call in calls:
        q = torch.zeros(call["q"].numel() + offset, dtype=torch.bfloat16)[offset:]
        call, scratch = call.changed(q=q.view_as(call["q"])), torch.empty(plan.scratch_bytes)
        out = torch.empty(call["q"].shape, dtype=q.dtype)
        _, lse = xsplit.decode(
            **call.arguments, out=out, return_lse=True, plan=plan.with_scratch(scratch)
        )
        got_q, *rest = abi.POINTER_BLOCK.unpack(submitted.pop())
        tensors = (*call.checked()[1][1:], out, lse, scratch)
        assert rest == [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        assert got_q % 16 == 0 and (got_q == q.data_ptr()) == (offset == 0)
