"""What the timed commands share: two rounds of timing, and a report that grows case by case."""

import argparse
from collections.abc import Collection, Mapping
from pathlib import Path

from xsplit._runtime.timing import Timer

from . import isolation, reports
from .isolation import Attempt, Job, Record


def two_rounds(replays: Mapping[str, Timer | None], attempt: Attempt) -> dict[str, Record]:
    """In opposite order, so that drift in clocks favours nobody and shows as noise."""
    ready = {name: replay for name, replay in replays.items() if replay}
    first = {name: attempt(name, ready[name].microseconds) for name in ready}
    second = {name: attempt(name, ready[name].microseconds) for name in reversed(ready)}
    return {
        name: {"us": round((a + b) / 2, 2), "noise": round(abs(a - b) / min(a, b), 4)}
        for name in ready
        if (a := first[name]) and (b := second[name])
    }


def measure_all(
    kind: str, jobs: dict[str, Job], path: Path, args: argparse.Namespace, **more: object
) -> Record:
    """The report. It is written after every case, so a run that is stopped keeps what it has."""
    report: Record = reports.setup(args.command) | more | {"cases": {}, "left_out": {}}
    found = isolation.outcomes(list(jobs.values()), args.kernels)
    for number, (name, (record, failures)) in enumerate(zip(jobs, found, strict=True), 1):
        print(f"[{number}/{len(jobs)}] {name}", flush=True)
        if record is not None:
            report["cases"][name] = record
        if failures:
            report["left_out"][name] = failures
        for step, reason in failures.items():
            print(f"  left out, {step}: {reason}", flush=True)
        reports.write(path, kind, report)
    print(f"Wrote {path}")
    return report


def own_failures(report: Record, rivals: Collection[str]) -> list[str]:
    """A line for each step that was left out and is no rival's."""
    return [
        f"{case}: {step} failed: {reason}"
        for case, failures in report["left_out"].items()
        for step, reason in failures.items()
        if step not in rivals
    ]
