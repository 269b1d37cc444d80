import json
import re

import pytest

from xsplit._cli import main
from xsplit._runtime.backends import torch_split
from xsplit._spec.targets import NAMED_DEVICES

CHECK = ["check", "--device", "cpu", "--only", "^decode/exact/page"]


def test_check_reports_and_passes(capsys, tmp_path):
    assert main([*CHECK, "--report", str(tmp_path / "report.json")]) == 0
    assert "torch: 5 passed, 0 failed, 0 skipped" in capsys.readouterr().out
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["version"] == 1 and [case["state"] for case in report["cases"]] == ["passed"] * 5


def test_check_fails_on_a_wrong_backend(capsys, monkeypatch):
    monkeypatch.setattr(torch_split, "merge_states", lambda outs, lses: (outs[0], lses[0]))
    assert main(CHECK) == 1
    assert re.search(r"page-size-3 FAILED .* not 499\.5", capsys.readouterr().out)


def test_info_says_what_serves(capsys):
    assert main(["info"]) == 0
    assert re.search(r"sparse_decode, v4 +torch", capsys.readouterr().out)


@pytest.mark.slow
def test_demo(capsys):
    assert main(["demo", "--device", "cpu"]) == 0
    assert re.search(
        r"backend +torch.*splits +\[[2-9].*error +\d.*unsplit", capsys.readouterr().out, re.S
    )


def test_explain_says_when_tiles_are_spread(capsys):
    pinned = ["explain", "--operator", "mla", "--device", "H100", "--policy", "pin"]
    for lens, said in (("8192", "128 over the teams"), ("64x8192", "none")):
        assert main([*pinned, "--lens", lens]) == 0
        assert re.search(f"spread tiles +{said}", capsys.readouterr().out)


@pytest.mark.parametrize("device", [*NAMED_DEVICES, "h200", "rtx-5090"])
@pytest.mark.parametrize("operator", ["decode", "mla", "sparse"])
def test_explain_needs_no_gpu(device, operator, capsys):
    flags = ["--operator", operator, "--lens", "8k, 3x700", "--num-splits", "4"]
    assert main(["explain", "--device", device, *flags]) == 0
    text = capsys.readouterr().out
    assert re.search(r"\n8192 +1 +4\n700 +3 +4\n", text)
    assert re.search(r"kernel +(cuda|hip)/", text)
    assert all(label in text for label in ("kernel", "blocks per SM", "load balance", "scratch"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain --device V100 --lens 5", "one of H100"),
        ("explain --device H100 --lens 100,000", "'000'"),
        ("explain --device H100 --lens 5 --heads 7", "multiple of kv_heads"),
        ("explain --device H100 --lens 5 --operator mla --window 4", "--window does not apply"),
        ("explain --device H100 --lens 50 --max-seq-len 9", "--max-seq-len"),
        ("check --device cpu --only no-such-case", "matches no case"),
        ("check --device cpu --backend hip", "AMD GPU"),
        ("check --device tpu", "device must be"),
        ("info --kernels nowhere", "nowhere"),
    ],
)
def test_mistakes_get_a_message(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err
