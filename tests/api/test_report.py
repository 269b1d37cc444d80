"""`xsplit report`. Without a GPU, a driver that launches nothing and a scripted clock stand in."""

import json
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from fake_gpus import Machine

from xsplit._cli import check, main, report
from xsplit._runtime import timing
from xsplit._runtime.backends import torch_split

FEW = ["--only", "^decode/exact/page"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.json"


@pytest.fixture
def a100(monkeypatch, tmp_path, fresh_dispatch):
    """Every case passes on it, a call takes 30 us, and the floor 20."""
    machine = Machine(monkeypatch, tmp_path)
    gpu = machine.plug("sm_80", 108)
    machine.install("sm80")
    short = {
        name: replace(spec, **{"main" if spec.operator == "sparse_decode" else "lens": (64,)})
        for name, spec in report._TIMED.items()
    }

    def clock(us):
        return SimpleNamespace(microseconds=lambda: us)

    floor = SimpleNamespace(read_floor=lambda *_: clock(20))
    monkeypatch.setitem(sys.modules, "xsplit._runtime.floor", floor)
    monkeypatch.setattr(report, "_TIMED", short)
    monkeypatch.setattr(timing, "_MOST_LAYERS", 2)
    monkeypatch.setattr(timing, "Replay", lambda work, calls: (work(), clock(30))[1])
    monkeypatch.setattr(check, "_judge", lambda case, _: check.Verdict(case.name, "passed"))
    return gpu


def run(path, *flags, device="cpu"):
    status = main(["report", str(path), "--device", device, *FEW, *flags])
    return status, json.loads(path.read_text())


def test_it_holds_the_gate_and_the_timings_and_opens_no_socket(a100, path, monkeypatch, capsys):
    sockets = []
    monkeypatch.setattr(socket, "socket", lambda *given, **_: sockets.append(given))
    status, found = run(path)
    assert status == 0 and not sockets
    assert (found["format"], found["version"], found["backend"]) == ("xsplit.report", 1, "cuda")
    assert found["device"]["arch"] == "sm_80" and len(found["gate"]["cases"]) == 5
    assert list(found["timings"]) == list(report._TIMED)
    launched = {function.handle.decode().split()[2] for function in a100.launched}
    for own in found["timings"].values():
        assert (own["us"], own["floor_us"]) == (30, 20) and set(own["kernels"]) <= launched
        assert own["origin"] == "ahead of time, from xsplit-sm80"
    assert found["timings"]["decode, 1 x 2k keys"]["bytes"] == 64 * 8 * 2 * 128 * 2
    assert capsys.readouterr().out.count("1.50x") == len(report._TIMED)


def test_without_triton_only_the_floor_is_missing(a100, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xsplit._runtime.floor", None)
    status, found = run(path)
    assert status == 0 and found["timings"]
    for own in found["timings"].values():
        assert own["us"] == 30 and "floor_us" not in own and "ModuleNotFoundError" in own["note"]


def test_a_launch_that_fails_is_reported(a100, path):
    a100.submit = lambda *_: 1 / 0
    status, found = run(path)
    assert status == 1 and len(found["gate"]["cases"]) == 5
    assert {own["note"] for own in found["timings"].values()} == {
        "ZeroDivisionError: division by zero"
    }


def test_a_failing_gate_is_reported(path, monkeypatch):
    monkeypatch.setattr(torch_split, "merge_states", lambda outs, lses: (outs[0], lses[0]))
    status, found = run(path)
    assert status == 1 and "failed" in {case["state"] for case in found["gate"]["cases"]}
    assert (found["backend"], found["timings"]) == ("torch", {})


@pytest.mark.parametrize("name", ["report.json", "missing/report.json"])
def test_a_file_that_exists_or_cannot_is_refused_before_the_gate(name, path, capsys):
    path.write_text("kept")
    assert main(["report", str(path.parent / name), "--device", "cpu", *FEW]) == 2
    out, err = capsys.readouterr()
    assert name in err and not out and path.read_text() == "kept"


def test_each_layer_has_a_cache_of_its_own_with_the_same_strides():
    call = replace(report._TIMED["sparse_decode, 64 x 640 keys, v4"], main=(70,)).build("cpu")
    own, first = report._with_own_cache(call)["main"].cache, call["main"].cache
    assert own.data_ptr() != first.data_ptr() and own.stride() == first.stride()
    assert torch.equal(own, first)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_every_case_is_timed_beside_the_floor(path):
    status, found = run(path, device="cuda")
    assert status == 0 and list(found["timings"]) == list(report._TIMED)
    assert all(own["us"] > 0.8 * own["floor_us"] > 0 for own in found["timings"].values())
