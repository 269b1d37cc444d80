"""Runs each engine's in-process tests, apart, since the engines patch what they import."""

import sys

import pytest
import runs


@pytest.mark.parametrize(
    ("engine", "tests"), [("vllm", "vllm_layers"), ("sglang", "sglang_layers.py")]
)
def test_the_engines_own_classes(engine, tests, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", runs.HERE / tests]
    # With no device visible, vLLM trusts Triton to be there.
    interpreted = {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_COMPILE_DISABLE": "0",
    }
    variables = runs.environment(engine, "cpu") | interpreted
    with runs.started([*command, f"--basetemp={tmp_path}/tests"], tmp_path, variables) as process:
        status = process.wait()
    print((tmp_path / "log").read_text())
    assert status == 0
