"""`python -m perf twins`, with a driver that launches nothing and a scripted clock."""

from types import SimpleNamespace

import pytest
import torch
from fake_gpus import Machine

from perf import gpu, reports, suite, twins
from perf.__main__ import main
from perf.case import Case
from xsplit._runtime import timing
from xsplit._spec.targets import HOPPER, TWINS


@pytest.mark.parametrize(("sm80_us", "status"), [(11.9, 0), (12.1, 1)])
def test_each_twin_is_timed_on_its_own_kernels(
    sm80_us, status, monkeypatch, tmp_path, fresh_dispatch, capsys
):
    us = {"sm90": 10, "sm80twin": sm80_us, "sm100twin": 9, "sm120twin": 11}
    machine = Machine(monkeypatch, tmp_path)
    hopper = machine.plug("sm_90", 132)
    folders = {target: machine.install(target.name) for target in (HOPPER, *TWINS)}

    def replay(work, calls):
        hopper.launched.clear()
        work()
        (builder,) = {function.handle.decode().split()[0] for function in hopper.launched}
        return SimpleNamespace(microseconds=lambda: us[builder])

    cases = tuple(Case(f"b{batch}", suite.INKLING, (300,) * batch) for batch in (1, 2))
    changes = {
        gpu: {"current": lambda: torch.device("cpu"), "name": lambda: "Card"},
        timing: {"Replay": replay, "_MOST_LAYERS": 2, "_FEWEST_CALLS": 2},
        suite: {"SUITE": cases},
        twins: {"kernel_folder": folders.get, "assert_close": lambda *_: None},
    }
    for module, values in changes.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    assert main(["twins", "--output", str(tmp_path)]) == status
    assert reports.read(tmp_path / "twins-card.json", "twins")["cases"] == {"b1": us, "b2": us}
    assert f"{sm80_us / 10:.3f}x" in capsys.readouterr().out
