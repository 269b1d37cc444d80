"""A cross-section of the gate, with the kernels' own source running in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xsplit
from xsplit._gate import states, writes

# Triton decides at import whether to interpret, so each section gets a process of its own.
# It also patches its language anew at every call of a device function. Once a launch is enough.
PRELUDE = """
import runpy
import triton.language as tl
from triton.runtime import interpreter

def patch_once(fn, patch=interpreter._patch_lang):
    patch(tl.standard.sum.fn)
    return patch(fn)

interpreter._patch_lang = patch_once
interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
"""
SECTIONS = {
    "masks": [
        *("decode/exact/padded-rows", "decode/exact/draft-row-misses-a-split"),
        *("decode/exact/page-size-3", "decode/exact/far-page", "decode/exact/window-100"),
        *("decode/exact/left-padding", "decode/exact/tree-mask", "decode/exact/sink-once"),
    ],
    "options": [
        *("decode/random/all-at-once", "decode/random/ragged-tree", "decode/random/ragged-unsplit"),
        *("decode/random/flat-table-page-1", "decode/random/own-rules"),
    ],
    "formats": [
        *(f"decode/exact/every-float8_{fp8}-byte" for fp8 in ("e4m3fn", "e4m3fnuz", "e5m2")),
        *("decode/random/unaligned-fp8", "decode/random/width-72-264"),
    ],
    "narrow": [
        *("decode/narrow/nvfp4-width-80-48", "mla_decode/narrow/every-float8_e4m3fnuz-byte"),
        *("sparse_decode/narrow/v41_fp4-every-value", "sparse_decode/narrow/v41-every-e4m3fn-byte"),
        *(f"write_kv/narrow/nvfp4-{name}" for name in ("rotary", "interleaved")),
        *(f"write_latents/narrow/{name}" for name in ("v41", "v41_fp4")),
    ],
    "latent": [
        *("mla_decode/random/float16-h3", "mla_decode/exact/page-tail"),
        *(f"sparse_decode/exact/skipped-indices-{name}-h8" for name in ("v4", "v32", "plain")),
        *("sparse_decode/exact/two-caches-v4-h8", "sparse_decode/exact/two-caches-v32-h8"),
        *("sparse_decode/random/v32-d576-h5", "sparse_decode/random/v4-d512-h5"),
    ],
    "writers": [
        case.name
        for case in (*writes.cases(), *states.cases())
        if not case.needs_gpu and "every-value" not in case.name
    ],
}


def interpret(statement, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + statement, *arguments],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_passes_routes_rounds_and_striding_follow_the_schedule():
    script = str(Path(__file__).with_name("interpreted_layouts.py"))
    assert "passed" in interpret(f"runpy.run_path({script!r}, run_name='__main__')")


@pytest.mark.slow
@pytest.mark.parametrize("section", SECTIONS)
def test_the_gate_passes_in_the_interpreter(section, tmp_path):
    report, names = tmp_path / "report.json", SECTIONS[section]
    options = ["--backend=triton", "--device=cpu", f"--only=^({'|'.join(names)})$", "--quick"]
    interpret(
        "runpy.run_module('xsplit', run_name='__main__')", "check", *options, "--report", report
    )
    results = json.loads(report.read_text())
    assert results["backend"] == "triton"
    states = {verdict["case"]: verdict["state"] for verdict in results["cases"]}
    assert states == dict.fromkeys(names, "passed")


def test_cpu_tensors_are_refused_without_the_interpreter(monkeypatch, fresh_dispatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shape = xsplit.GqaShape(8, 2, 128, torch.bfloat16)
    with pytest.raises(xsplit.BackendError, match=r"needs tensors on a GPU.*TRITON_INTERPRET=1"):
        xsplit.plan(shape, max_rows=1, device="cpu", backend="triton")
