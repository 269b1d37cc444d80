"""Starts an engine in a process and a network namespace of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

from perf import loopback

HERE = Path(__file__).parent
LIMIT_S = int(os.environ.get("ENGINE_TEST_LIMIT_S", 900))
# Imported at start-up for work that the tests do not ask for.
_MISSING = {"vllm": "xgrammar,llguidance", "sglang": "xgrammar,IPython,flashinfer"}


class EngineError(Exception):
    pass


def _unused_sglang_models():
    """Importing them all would take most of SGLang's start."""
    package = find_spec("sglang")
    files = Path(package.origin).parent.glob("srt/models/*.py") if package else ()
    return ",".join({file.stem for file in files} - {"llama", "mimo_v2", "deepseek_v2"})


def environment(engine, device):
    """What lets `engine` start. ENGINE_TEST_PATH_VLLM and _SGLANG may name other releases."""
    paths = [
        HERE / "site",
        HERE.parents[1],
        os.environ.get(f"ENGINE_TEST_PATH_{engine.upper()}"),
        os.environ.get("PYTHONPATH"),
    ]
    return {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "ENGINE_TEST_DEVICE": device,
        "ENGINE_TEST_MISSING": _MISSING[engine] + ",sgl_kernel" * (device == "cpu"),
        # The engines compile small helpers of their own, which on a CPU takes minutes.
        "TORCH_COMPILE_DISABLE": str(int(device == "cpu")),
        "OMP_NUM_THREADS": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
        "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # else a failure waits a minute for one
        "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
        "SGLANG_DISABLED_MODEL_ARCHS": _unused_sglang_models(),
        "SGLANG_USE_CPU_ENGINE": str(int(device == "cpu")),
    }


@contextmanager
def started(command, folder, variables):
    """Runs `command` with its output in FOLDER/log, and ends it with all its children."""
    variables = os.environ | variables
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(
            command, env=variables, stdout=log, stderr=subprocess.STDOUT, process_group=0
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def batch(prompts, *, new_tokens=12, fault=False, logprobs=False):
    return {"prompts": prompts, "new_tokens": new_tokens, "fault": fault, "logprobs": logprobs}


def generate(engine, device, model, folder, options, rounds, variables=None):
    """Gives the engine's log, and each round's tokens, cached tokens, logprobs and xsplit calls."""
    job = {"engine": engine, "model": str(model), "options": options, "rounds": rounds}
    (folder / "job.json").write_text(json.dumps(job))
    command = loopback.command(sys.executable, HERE / "generate.py", folder)
    variables = environment(engine, device) | {
        "ENGINE_TEST_FOLDER": str(folder),
        **(variables or {}),
    }
    with started(command, folder, variables) as process, suppress(subprocess.TimeoutExpired):
        process.wait(LIMIT_S)
    log = (folder / "log").read_text(errors="replace")
    if not (folder / "results.json").exists():
        raise EngineError(log[-6000:])
    return log, [SimpleNamespace(**r) for r in json.loads((folder / "results.json").read_text())]
