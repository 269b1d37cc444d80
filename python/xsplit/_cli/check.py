"""Run the gate on this machine's device."""

import argparse
import json
import multiprocessing
import os
import re
import time
from collections import defaultdict
from collections.abc import Generator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from .._errors import ArgumentError
from .._gate import Case, Subject, all_cases
from .._gate.subject import EVERY_POLICY, EVERY_SETTING
from .._planning.choices import BACKENDS
from .._problem.checks.tensors import indexed_device
from .._problem.shapes import GqaShape
from .._runtime import drivers, plans, wheels
from .._spec.version import VERSION
from .text import table

_REPORT = {"format": "xsplit.check", "version": 1}
_STATES = ("passed", "failed", "skipped")
_PINS = ("XSPLIT_POLICY", "XSPLIT_NUM_SPLITS", "XSPLIT_SPLIT_CHUNK", "XSPLIT_CHECK")


class Verdict(NamedTuple):
    case: str
    state: str
    error: float | None = None
    note: str = ""


def add_gate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=BACKENDS, help="default: the best on the device")
    parser.add_argument("--device", help="like cuda:1 or cpu; default: the current GPU")
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases whose name matches")
    parser.add_argument("--quick", action="store_true", help="leave out the forced split counts")
    parser.add_argument(
        "--jobs", type=int, default=1, metavar="N", help="run the cases in N processes"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_gate_arguments(parser)
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write the results as JSON"
    )


def _judge(case: Case, subject: Subject) -> Verdict:
    if reason := case.skip_reason(subject):
        return Verdict(case.name, "skipped", note=reason)
    try:
        return Verdict(case.name, "passed", case.run(subject))
    except Exception as error:  # a crash fails its case, and the others still run
        return Verdict(case.name, "failed", note=f"{type(error).__name__}: {error}")


@cache
def _cases_by_name() -> dict[str, Case]:
    return {case.name: case for case in all_cases()}


def _timed(subject: Subject, name: str) -> tuple[Verdict, float]:
    """By name, since a case cannot be sent to another process."""
    began = time.monotonic()
    return _judge(_cases_by_name()[name], subject), time.monotonic() - began


def _start_worker(device: torch.device, kernels: Path | None) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if kernels:
        wheels.stand_in(kernels)


def _results(
    names: list[str], subject: Subject, args: argparse.Namespace
) -> Generator[tuple[Verdict, float], None, None]:
    if args.jobs == 1:
        yield from map(partial(_timed, subject), names)
        return
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    start = (subject.device, args.kernels)
    with ProcessPoolExecutor(args.jobs, spawn, _start_worker, start) as pool:
        yield from pool.map(partial(_timed, subject), names)


def require_writable(name: str, report: Path) -> None:
    """By trying it, and without changing a report that is there."""
    try:
        is_new = not os.path.lexists(report)
        report.open("a").close()
        if is_new:
            report.unlink()
    except OSError as error:
        raise ArgumentError(
            f"{name} needs a file that can be written; {report}: {error.strerror}"
        ) from error


def _summary(verdicts: list[Verdict]) -> str:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.case.rpartition("/")[0]].append(verdict)
    rows: list[list[object]] = [["cases", *_STATES, "worst relative L2"]]
    for name, own in sorted(groups.items()):
        errors = [verdict.error for verdict in own if verdict.error is not None]
        counts = [sum(verdict.state == state for verdict in own) for state in _STATES]
        rows.append([name, *counts, f"{max(errors):.1e}" if errors else "-"])
    return table(rows)


def _selected(pattern: str) -> list[Case]:
    try:
        cases = [case for case in all_cases() if re.search(pattern, case.name)]
    except re.error as error:
        raise ArgumentError(f"--only {pattern!r} is not a regular expression: {error}") from error
    if not cases:
        raise ArgumentError(f"--only {pattern!r} matches no case; try 'decode/exact'")
    return cases


def run_gate(args: argparse.Namespace) -> tuple[Subject, list[Verdict]]:
    """It prints each case as it ends, and then a summary."""
    cases, device = _selected(args.only), indexed_device(args.device)
    if args.jobs < 1:
        raise ArgumentError(f"--jobs must be at least 1, got {args.jobs}")
    if pinned := [name for name in _PINS if os.environ.get(name)]:
        raise ArgumentError(f"the gate sets its own options; unset {' and '.join(pinned)}")
    common = GqaShape(8, 2, 128, torch.bfloat16)
    backend = plans.plan(common, max_rows=1, device=device, backend=args.backend).backend
    if device.type == "cuda":
        torch.cuda.set_device(device)
    subject = Subject(backend, device, EVERY_POLICY if args.quick else EVERY_SETTING)
    facts = drivers.facts_for(device)
    print(f"Checking the {backend} backend on {facts.name} ({facts.arch})")

    verdicts, results = [], _results([case.name for case in cases], subject, args)
    for number, case in enumerate(cases, 1):
        print(f"[{number:3}/{len(cases)}] {case.name}", end=" ", flush=True)
        verdict, seconds = next(results)
        verdicts.append(verdict)
        state = verdict.state.upper() if verdict.state == "failed" else verdict.state
        print(f"{state} ({seconds:.1f} s) {verdict.note}".rstrip(), flush=True)

    results.close()

    counts = {state: sum(verdict.state == state for verdict in verdicts) for state in _STATES}
    print(f"\n{_summary(verdicts)}\n")
    print(f"{backend}: " + ", ".join(f"{count} {state}" for state, count in counts.items()))
    return subject, verdicts


def passed(verdicts: list[Verdict]) -> bool:
    states = {verdict.state for verdict in verdicts}
    return "passed" in states and "failed" not in states


def run(args: argparse.Namespace) -> int:
    if args.report:
        require_writable("--report", args.report)
    subject, verdicts = run_gate(args)
    if args.report:
        facts = drivers.facts_for(subject.device)
        setup = {"xsplit": VERSION, "torch": torch.__version__, "device": asdict(facts)}
        found = {
            "backend": subject.backend,
            "quick": args.quick,
            "cases": [v._asdict() for v in verdicts],
        }
        args.report.write_text(json.dumps(_REPORT | setup | found, indent=1))
    return int(not passed(verdicts))
