"""Shared prefixes on each AMD wheel, in the emulator."""

import pytest
from emulator.cases import CPU, every_target, gate_cases
from emulator.driver import watch_small_kernels

from xsplit._gate import Subject

pytestmark = pytest.mark.slow
pytest_plugins = ["emulator.fixtures"]

IN_THE_WHEEL = "^decode/prefixes/(ragged|tree-[02]|stale|same-page.*|bfloat16-d128)$"


@every_target
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, *case.values, id=f"{backend}-{case.id}")
        for backend, pattern in (("hip", "/prefixes/"), ("triton", IN_THE_WHEEL))
        for case in gate_cases(backend, pattern, 50000, needs_gpu=True)
    ],
)
def test_gate_case(emulate, monkeypatch, unchecked, target, backend, case):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # the backend then refuses to compile
    driver = emulate(target)
    watch_small_kernels(driver, monkeypatch)
    case.run(Subject(backend, CPU))
    assert driver.launched
