"""Times vLLM's own decode graph with xsplit and with FlashAttention-3, on random weights.

Run `python -m perf.engine_step` where vLLM is installed, on a Hopper GPU with 80 GiB. The wall time
of a step varies with the host by more than the backends differ, so the graph's replay is timed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from xsplit._runtime import wheels
from xsplit.integrations._serving import SHARE_PREFIXES

from . import HERE, PerfError, loopback, reports

_VOCABULARY = 4096
_REPLAYS = 10
_REPLY = "engine_step: "
_APART = "xsplit without prefixes"


@dataclass(frozen=True)
class Model:
    rival: str
    cache_gib: int
    config: dict[str, Any]
    batches: dict[str, list[int]]
    prompt: int = 0  # tokens with which every request of a batch begins


MODELS = {
    "llama-8b": Model(
        "FLASH_ATTN",
        14,
        {
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32,
            "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
        {
            "1 x 512": [512],
            "1 x 32K": [32768],
            "32 x 3K": [3000] * 32,
            "32K + 31 x 1K": [32768] + [1024] * 31,
        },
    ),
    # DeepSeek-V2-Lite's attention, with a small dense MLP in place of its experts.
    "mla-16-heads": Model(
        "FLASH_ATTN_MLA",
        4,
        {
            "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
            "num_hidden_layers": 12, "first_k_dense_replace": 12, "hidden_size": 2048,
            "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 16,
            "q_lora_rank": None,
        },
        {"1 x 32K": [32768], "8 x 32K": [32768] * 8},
    ),
}  # fmt: skip
MODELS["llama-8b-shared"] = replace(
    MODELS["llama-8b"],
    cache_gib=4,
    # vLLM does not start unless one request of the greatest length fits in the cache.
    config=MODELS["llama-8b"].config | {"max_position_embeddings": 16384},
    batches={"64 x (8K + 256)": [8192 + 256] * 64},
    prompt=8192,
)


def skip_slow_start() -> None:
    """A helper process and a warm-up of every sampler take most of vLLM's cold start."""
    from vllm.model_executor.models import registry
    from vllm.v1.worker import gpu_worker

    registry._run_in_subprocess = lambda inspect: inspect()
    gpu_worker.warmup_kernels = lambda *args, **kwargs: None


def _start(model: Model, backend: str, folder: str) -> Any:
    from vllm import LLM

    from xsplit.integrations.vllm import backend_name

    skip_slow_start()
    shared = {"vocab_size": _VOCABULARY, "max_position_embeddings": 65536, "dtype": "bfloat16"}
    Path(folder, "config.json").write_text(json.dumps(shared | model.config))
    sizes = sorted({len(lens) for lens in model.batches.values()})
    return LLM(
        folder,
        attention_backend=backend if backend == model.rival else backend_name(),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=sizes[-1],
        max_num_batched_tokens=4096,
        gpu_memory_utilization=0.05,  # only checked to be free, since the cache's size is given
        kv_cache_memory_bytes=model.cache_gib << 30,
        kernel_config={"enable_flashinfer_autotune": False},
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        },
    )


def _generate(llm: Any, lens: list[int], new_tokens: int, shared: int = 0) -> None:
    from vllm import SamplingParams

    draw = random.Random(sum(lens))
    start, *rests = (
        draw.choices(range(_VOCABULARY), k=n) for n in (shared, *(n - shared for n in lens))
    )
    prompts = [{"prompt_token_ids": start + rest} for rest in rests]
    sampling = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
    )
    llm.generate(prompts, sampling, use_tqdm=False)


def _step_ms(llm: Any, lens: list[int], shared: int) -> float:
    replay, times = torch.cuda.CUDAGraph.replay, []

    def timed(graph: torch.cuda.CUDAGraph) -> None:
        # On unchanged inputs a replay rewrites the same slots, so it can be repeated.
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        replay(graph)
        start.record()
        for _ in range(_REPLAYS):
            replay(graph)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _REPLAYS)

    # With their prompts cached, all requests start to decode in the same step.
    _generate(llm, lens, 1, shared)
    torch.cuda.CUDAGraph.replay = timed  # type: ignore[method-assign, assignment]
    _generate(llm, lens, 6, shared)
    torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
    if not times:
        raise PerfError("vLLM replayed no graph")
    return statistics.median(times)


def _work(model: Model, backend: str) -> None:
    os.environ[SHARE_PREFIXES] = str(int(backend != _APART))
    with tempfile.TemporaryDirectory() as folder:
        llm = _start(model, backend, folder)
        _generate(llm, [5000, 50], 4)
        print(f"{_REPLY}null", flush=True)
        input()
        times = {name: _step_ms(llm, lens, model.prompt) for name, lens in model.batches.items()}
        print(_REPLY + json.dumps(times), flush=True)


def _reply(worker: subprocess.Popen[str]) -> Any:
    assert worker.stdout is not None
    log = []
    for line in worker.stdout:
        if line.startswith(_REPLY):
            return json.loads(line.removeprefix(_REPLY))
        log.append(line)
    raise PerfError("vLLM stopped:\n" + "".join(log))


def _compare(name: str, workers: dict[str, subprocess.Popen[str]]) -> dict[str, Any]:
    times = {}
    for backend, worker in workers.items():
        print(file=worker.stdin, flush=True)
        times[backend] = _reply(worker)
    (_, ours), *others = times.items()
    for batch in ours:
        print(
            f"{name}, {batch}:", ", ".join(f"{key} {ms[batch]:.3f} ms" for key, ms in times.items())
        )
    for backend, theirs in others:
        speed_up = statistics.geometric_mean(theirs[batch] / ours[batch] for batch in ours)
        print(
            f"{name}: {speed_up:.3f} times as fast as {backend} in the geometric mean", flush=True
        )
    return times


def _run(args: argparse.Namespace) -> None:
    """The engines start side by side, and are timed one at a time."""
    variables = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with ExitStack() as stack:

        def launch(name: str, backend: str) -> subprocess.Popen[str]:
            command = [sys.executable, "-m", "perf.engine_step", name, f"--worker={backend}"]
            worker = subprocess.Popen(
                loopback.command(*command, *[f"--kernels={args.kernels}"] * bool(args.kernels)),
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                text=True, env=variables,
            )  # fmt: skip
            stack.callback(worker.kill)
            return worker

        model = MODELS[args.model]
        backends = ["xsplit", model.rival, *[_APART] * bool(model.prompt)]
        workers = {backend: launch(args.model, backend) for backend in backends}
        for worker in workers.values():
            _reply(worker)
        print("The engines are ready.", flush=True)
        while args.wait_for and not args.wait_for.exists():
            time.sleep(0.1)
        times = _compare(args.model, workers)
    setup = reports.setup(f"python -m perf.engine_step {args.model}")
    path = args.output / reports.file_name("engine_step", args.model, setup["device"])
    reports.write(path, "engine_step", {"setup": setup, "step_ms": times})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.engine_step", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", choices=MODELS, default="llama-8b")
    add("--kernels", type=Path, help="a build folder, in place of the wheel")
    add("--output", type=Path, default=HERE.parent / "build" / "perf", help="the report's folder")
    add("--wait-for", type=Path, help="start the engines now, and time them once this file exists")
    add("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        if not torch.cuda.is_available():
            raise PerfError("this needs a GPU")
        if args.kernels:
            wheels.stand_in(args.kernels)
        if args.worker:
            _work(MODELS[args.model], args.worker)
        else:
            _run(args)
    except PerfError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
