"""Time a whole decode step of a random-weight model with Qwen3-30B-A3B's attention."""

import argparse
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import xsplit
from xsplit._cli.text import table
from xsplit._planning.policies import POLICIES
from xsplit._runtime.timing import Replay

from . import gpu, reports, rivals, runner
from .case import Case
from .isolation import Attempt, Job, Record
from .suite import QWEN3
from .summary import OURS, Rows, factor
from .workload import Contender, Workload

LAYERS, HIDDEN, VOCABULARY = 48, 2048, 151936
# One dense MLP stands in for the 8 active experts of width 768: the same arithmetic, and at a
# batch of 1 the same bytes. A real batch of 32 reads more experts.
MLP_WIDTH = 8 * 768
CONTEXTS = (128, 1024, 4096, 16384, 65536)
BATCHES = (1, 32)
UNSPLIT = "xsplit, unsplit"
_NO_ATTENTION, _NO_PROJECTIONS = "without attention", "without attention and projections"
_Q_WIDTH, _KV_WIDTH = QWEN3.q_heads * QWEN3.head_dim, QWEN3.kv_heads * QWEN3.head_dim


@dataclass(frozen=True)
class Measured:
    us: float


@dataclass(frozen=True)
class Excluded:
    """What cannot be measured faithfully has a reason, and no latency."""

    reason: str


NOT_MODELLED = {
    "expert routing": Excluded("one dense MLP stands in for the experts"),
    "rotary and cache append": Excluded("engines fuse them in their own kernels"),
}


class Model:
    def __init__(self, device: torch.device) -> None:
        def weight(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device) * inputs**-0.5

        shapes = (
            (_Q_WIDTH + 2 * _KV_WIDTH, HIDDEN),
            (HIDDEN, _Q_WIDTH),
            (2 * MLP_WIDTH, HIDDEN),
            (HIDDEN, MLP_WIDTH),
        )
        self.layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.head = weight(VOCABULARY, HIDDEN)

    def step(self, x: Tensor, w: Workload, attend: Contender, projects: bool) -> Tensor:
        """Layers rotate over the workload's caches, which are enough to keep L2 cold."""
        for number, (qkv, output, up, down) in enumerate(self.layers):
            normed = rms_norm(x, [HIDDEN])
            q = linear(normed, qkv)[:, :_Q_WIDTH].view_as(w.q) if projects else w.q
            torch.mul(q, 1, out=w.q)  # stands where rotary writes q
            attended = attend(number % w.layers).reshape(len(x), -1)
            x = x + (linear(attended, output) if projects else normed)
            gate, value = linear(rms_norm(x, [HIDDEN]), up).chunk(2, -1)
            x = x + linear(silu(gate) * value, down)
        return linear(rms_norm(x, [HIDDEN]), self.head).argmax(-1)


_model_on = cache(Model)


def _breakdown(us: dict[str, float]) -> dict[str, Measured | Excluded]:
    """A part costs what the step saves without it. Timed alone, it would find L2 warm."""
    steps = {
        "attention": (OURS, _NO_ATTENTION),
        "projection GEMMs": (_NO_ATTENTION, _NO_PROJECTIONS),
        "the rest": (_NO_PROJECTIONS, ""),
    }
    us = us | {"": 0.0}
    return {
        part: Measured(round(us[a] - us[b])) if a in us and b in us else Excluded("a step failed")
        for part, (a, b) in steps.items()
    } | NOT_MODELLED


def measure(batch: int, context: int, record: str, attempt: Attempt) -> Record:
    w = Workload(Case("model", QWEN3, (context,) * batch))
    model = _model_on(w.device)
    x = torch.randn(batch, HIDDEN, dtype=torch.bfloat16, device=w.device)
    makers: dict[str, Callable[[], Contender | None]] = {
        OURS: partial(w.gated, record),
        UNSPLIT: partial(w.xsplit, num_splits=1),
        **{rival.name: partial(rival.checked, w) for rival in rivals.installed(QWEN3.operator)},
    }
    # All are checked before the first step overwrites q.
    contenders = {name: attempt(name, make) for name, make in makers.items()}
    contenders |= dict.fromkeys((_NO_ATTENTION, _NO_PROJECTIONS), lambda _: w.q)

    def captured(attend: Contender, projects: bool) -> Replay:
        step = partial(model.step, x, w, attend, projects)
        step()
        return Replay(step)

    replays = {
        name: attempt(name, partial(captured, attend, name != _NO_PROJECTIONS))
        for name, attend in contenders.items()
        if attend
    }
    timed = runner.two_rounds(replays, attempt)
    us = {name: timing["us"] for name, timing in timed.items()}
    parts = _breakdown(us)
    is_partial = any(isinstance(part, Excluded) for part in parts.values())
    return {
        "batch": batch,
        "context": context,
        "results": {
            name: {"tokens_per_s": round(1e6 * batch / us[name], 1), **timed[name]}
            for name in makers
            if name in timed
        },
        "breakdown": {name: asdict(part) for name, part in parts.items()},
        "total": {"us": us.get(OURS), "partial": is_partial},
    }


def speeds(step: Record) -> dict[str, float]:
    return {name: result["tokens_per_s"] for name, result in step["results"].items()}


def gain(step: Record) -> float | None:
    """Over the best rival."""
    own = speeds(step)
    best = max((own[name] for name in own if name in rivals.NAMES), default=None)
    return own[OURS] / best if best and OURS in own else None


def speed_rows(report: Record) -> Rows:
    steps = report["cases"].values()
    names = list(dict.fromkeys(name for step in steps for name in step["results"]))
    rows = [["batch", "context", *names, "speed-up", "noise"]]
    for step in steps:
        own = speeds(step)
        cells = [f"{own[name]:.1f}" if name in own else "-" for name in names]
        noise = max((result["noise"] for result in step["results"].values()), default=0)
        sizes = [str(step["batch"]), str(step["context"])]
        rows.append([*sizes, *cells, factor(gain(step)), f"{noise:.1%}"])
    return rows


def breakdown_rows(report: Record) -> Rows:
    rows: Rows = []
    for step in report["cases"].values():
        parts = {name: p for name, p in step["breakdown"].items() if name not in NOT_MODELLED}
        cells = [str(part.get("us", "-")) for part in parts.values()]
        rows = rows or [["batch", "context", *parts]]
        rows.append([str(step["batch"]), str(step["context"]), *cells])
    return rows


def exclusions() -> str:
    listed = " and ".join(f"{part} ({why.reason})" for part, why in NOT_MODELLED.items())
    return f"The totals are partial. They exclude {listed}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", choices=POLICIES, default="tuned")
    parser.add_argument("--contexts", type=int, nargs="+", default=CONTEXTS)
    parser.add_argument("--batches", type=int, nargs="+", default=BATCHES)


def run(args: argparse.Namespace) -> int:
    path = args.output / reports.file_name("model", gpu.name(), args.policy)
    rows, device = max(args.batches), gpu.current()
    record = xsplit.plan(QWEN3, max_rows=rows, device=device, policy=args.policy).to_json()
    jobs: dict[str, Job] = {
        f"batch {batch}, context {context}": partial(measure, batch, context, record)
        for batch in args.batches
        for context in args.contexts
    }
    report = runner.measure_all("model", jobs, path, args, plan=json.loads(record))
    failures = runner.own_failures(report, rivals.NAMES)
    print(f"\nTokens a second (* read an unpaged copy of the cache)\n\n{table(speed_rows(report))}")
    print(f"\nMicroseconds a step, with xsplit\n\n{table(breakdown_rows(report))}\n")
    print(exclusions(), *failures, sep="\n")
    return int(bool(failures))
