"""The cache writers and `merge_states`, as each AMD wheel has them, in the emulator."""

import pytest
from emulator.cases import CPU, every_target, gate_cases
from emulator.driver import watch_small_kernels

from xsplit._gate import Subject

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]


@every_target
@pytest.mark.parametrize("case", gate_cases("hip", "^(write_|merge_states)", 0))
def test_gate_case(emulate, monkeypatch, target, case):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the backend then refuses to compile
    driver = emulate(target)
    watch_small_kernels(driver, monkeypatch)
    case.run(Subject("hip", CPU))
    assert driver.launched
