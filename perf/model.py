"""Time a whole decode step of a random-weight model with Qwen3-30B-A3B's attention."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import linear, rms_norm, silu

import xsplit
from xsplit._cli.text import table
from xsplit._policies import POLICIES
from xsplit._timing import replay_microseconds

from . import reports, rivals
from .suite import QWEN3, Case
from .workload import Contender, Workload

LAYERS, HIDDEN, VOCABULARY = 48, 2048, 151936
# One dense MLP stands in for the 8 active experts of width 768: the same arithmetic, and at a
# batch of 1 the same bytes. A real batch of 32 reads more experts.
MLP_WIDTH = 8 * 768
CONTEXTS = (128, 1024, 4096, 16384, 65536)
BATCHES = (1, 32)
_Q_WIDTH, _KV_WIDTH = QWEN3.q_heads * QWEN3.head_dim, QWEN3.kv_heads * QWEN3.head_dim


@dataclass(frozen=True)
class Measured:
    us: float


@dataclass(frozen=True)
class Excluded:
    """What cannot be measured faithfully has a reason, and no latency."""

    reason: str


_NOT_MODELLED = {
    "expert routing": Excluded("one dense MLP stands in for the experts"),
    "rotary and cache append": Excluded("engines fuse them in their own kernels"),
}


class Model:
    def __init__(self) -> None:
        def weight(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs, dtype=torch.bfloat16, device="cuda") * inputs**-0.5

        shapes = (
            (_Q_WIDTH + 2 * _KV_WIDTH, HIDDEN),
            (HIDDEN, _Q_WIDTH),
            (2 * MLP_WIDTH, HIDDEN),
            (HIDDEN, MLP_WIDTH),
        )
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.head = weight(VOCABULARY, HIDDEN)

    def step(self, x: Tensor, w: Workload, attend: Contender) -> Tensor:
        """Layers rotate over the workload's caches, which are enough to keep L2 cold."""
        for number, (qkv, output, up, down) in enumerate(self.layers):
            q = linear(rms_norm(x, [HIDDEN]), qkv)[:, :_Q_WIDTH].view_as(w.q)
            torch.mul(q, 1, out=w.q)  # stands where rotary writes q
            x = x + linear(attend(number % w.layers).reshape(len(x), -1), output)
            gate, value = linear(rms_norm(x, [HIDDEN]), up).chunk(2, -1)
            x = x + linear(silu(gate) * value, down)
        return linear(rms_norm(x, [HIDDEN]), self.head).argmax(-1)

    def projections(self, x: Tensor, attended: Tensor) -> None:
        for qkv, output, _, _ in self.layers:
            linear(x, qkv), linear(attended, output)


def _timed(work: Callable[[], object]) -> float:
    work()
    return replay_microseconds(work)


def _contenders(w: Workload, plan: xsplit.Plan) -> dict[str, Contender]:
    found = {
        "xsplit": w.xsplit(plan=plan),
        "xsplit unsplit": w.xsplit(num_splits=1),
        "SDPA*": rivals.sdpa(SDPBackend.FLASH_ATTENTION, w),
        "cuDNN*": rivals.sdpa(SDPBackend.CUDNN_ATTENTION, w),
        "FlashInfer": rivals.flashinfer(w) if find_spec("flashinfer") else None,
        "XQA": rivals.xqa(w) if find_spec("flashinfer") else None,
        "FlashAttention-3*": rivals.flash_attention_3(w)
        if find_spec("fa3_fwd_interface")
        else None,
    }
    return {name: contender for name, contender in found.items() if contender}


def measure(model: Model, batch: int, context: int, record: str) -> dict[str, Any]:
    w = Workload(Case("model", QWEN3, (context,) * batch))
    x = torch.randn(batch, HIDDEN, dtype=torch.bfloat16, device=w.device)
    contenders = _contenders(w, xsplit.Plan.from_json(record))
    steps = {name: partial(model.step, x, w, attend) for name, attend in contenders.items()}
    first = {name: _timed(step) for name, step in steps.items()}
    # Again in opposite order, so that drift in clocks favours nobody and shows as noise.
    second = {name: _timed(steps[name]) for name in reversed(steps) if name != "xsplit unsplit"}
    means = {name: (us + second.get(name, us)) / 2 for name, us in first.items()}
    attention = _timed(lambda: [contenders["xsplit"](i % w.layers) for i in range(LAYERS)])
    projections = _timed(partial(model.projections, x, w.q.flatten(1)))
    parts: dict[str, Measured | Excluded] = {
        "attention": Measured(round(attention)),
        "projection GEMMs": Measured(round(projections)),
        "the rest": Measured(round(means["xsplit"] - attention - projections)),
        **_NOT_MODELLED,
    }
    return {
        "batch": batch,
        "context": context,
        "tokens_per_s": {name: round(1e6 * batch / us, 1) for name, us in means.items()},
        "noise": round(max(abs(first[name] - us) / us for name, us in second.items()), 4),
        "breakdown": {name: asdict(part) for name, part in parts.items()},
        "total": {
            "us": round(means["xsplit"]),
            "partial": any(isinstance(p, Excluded) for p in parts.values()),
        },
    }


def rows(report: dict[str, Any]) -> list[list[str]]:
    names = list(report["steps"][0]["tokens_per_s"])
    lines = [["batch", "context", *names, "noise", "attention's share"]]
    for step in report["steps"]:
        speeds = [f"{step['tokens_per_s'][name]:.1f}" for name in names]
        share = step["breakdown"]["attention"]["us"] / step["total"]["us"]
        lines.append(
            [
                str(step["batch"]),
                str(step["context"]),
                *speeds,
                f"{step['noise']:.1%}",
                f"{share:.0%}",
            ]
        )
    return lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", choices=POLICIES, default="tuned")
    parser.add_argument("--contexts", type=int, nargs="+", default=CONTEXTS)
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)


def run(args: argparse.Namespace) -> int:
    name = reports.file_name("model", reports.device_name(), args.policy)
    record = xsplit.plan(QWEN3, max_rows=max(args.batches), policy=args.policy).to_json()
    model, steps = Model(), []
    for batch in args.batches:
        for context in args.contexts:
            print(f"batch {batch}, context {context}", flush=True)
            steps.append(measure(model, batch, context, record))
            torch.cuda.empty_cache()
    report = reports.setup() | {"plan": json.loads(record), "steps": steps}
    print(
        "\nTokens a second (* read an unpaged copy of the cache)", table(rows(report)), sep="\n\n"
    )
    for part, excluded in _NOT_MODELLED.items():
        print(f"The totals are partial. Excluded: {part}; {excluded.reason}.")
    reports.write(args.output / name, "model", report)
    return 0
