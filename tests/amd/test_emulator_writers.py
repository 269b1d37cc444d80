"""The cache writers and `merge_states`, as each AMD wheel has them, in the emulator."""

import pytest
import torch
from emulator.cases import CPU, every_target, gate_cases
from emulator.machine import Region

from xsplit._gate import Subject
from xsplit._problem.checks.tensors import span_bytes
from xsplit._runtime import small, states, writes

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]


def watch(driver, monkeypatch):
    """A launch may touch only its call's tensors, and the results that are then made for it."""
    new_empty = torch.Tensor.new_empty

    def allow(tensor):
        driver._regions.append(Region(tensor.data_ptr(), span_bytes(tensor), True))
        return tensor

    def prepare(make, call, backend):
        driver._regions = []
        for tensor in filter(torch.is_tensor, call):
            allow(tensor)
        return small.prepare(make, call, backend)

    for module in (states, writes):
        monkeypatch.setattr(module, "prepare", prepare)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: allow(new_empty(*a, **k)))


@every_target
@pytest.mark.parametrize("case", gate_cases("hip", "^(write_|merge_states)", 0))
def test_gate_case(emulate, monkeypatch, target, case):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the backend then refuses to compile
    driver = emulate(target)
    watch(driver, monkeypatch)
    case.run(Subject("hip", CPU))
    assert driver.launched
