"""Time the suite beside the read floor and the installed rivals, and compare with the baseline."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import xsplit
from xsplit._cli.text import table
from xsplit._gate import GateFailure, assert_close
from xsplit._timing import call_microseconds

from . import regression, reports, rivals, summary
from .reports import PerfError
from .suite import Case, select
from .summary import FLOOR, OURS, PINNED, TRITON
from .workload import Contender, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="cases whose name or group matches")
    add("--no-rivals", action="store_true")
    add("--triton", action="store_true", help="also time the Triton backend")
    add("--num-splits", type=int, help="force a split count on xsplit")
    add("--baseline", type=Path, help="default: this GPU model's, in perf/results")
    add("--update-baseline", action="store_true", help="store this run as the baseline")


def _planned(w: Workload, **options: Any) -> tuple[Contender, dict[str, Any]]:
    """xsplit, gated, on a plan that has been through its stored form; and that form."""
    rows = len(w.case.lens) * w.case.q_len
    record = xsplit.plan(w.case.shape, max_rows=rows, **options).to_json()
    plan = xsplit.Plan.from_json(record)
    try:
        assert_close(w.xsplit(plan=plan, return_lse=True)(0), w.expected, w.calls[0].tolerance)
    except GateFailure as failure:
        raise PerfError(f"xsplit is wrong on {w.case.name} with {options}: {failure}") from failure
    stored = json.loads(record)
    return w.xsplit(plan=plan), {name: stored[name] for name in ("backend", "kernel", "schedule")}


def _relative_error(w: Workload, contender: Contender) -> float:
    want = w.expected[0].flatten()
    return float((contender(0).flatten() - want).norm() / want.norm())


def measure(case: Case, args: argparse.Namespace) -> dict[str, Any]:
    from .floor import floor_microseconds

    w = Workload(case)
    settings = {OURS: {"policy": "tuned"}, PINNED: {"policy": "pin"}}
    if args.triton:
        settings[TRITON] = {"policy": "tuned", "backend": "triton"}
    contenders, results = {}, {FLOOR: dict[str, Any]()}
    for name, options in settings.items():
        contenders[name], results[name] = _planned(w, num_splits=args.num_splits, **options)
    for rival in [] if args.no_rivals else rivals.installed(case.shape.operator):
        try:
            if contender := rival.prepare(w):
                contender(0)
                contenders[rival.name], results[rival.name] = contender, {}
        except Exception as error:  # a rival's refusal is reported, and the others still run
            print(f"{case.name}: {rival.name} is left out: {str(error)[:200]}")

    timers: dict[str, Callable[[], float]] = {FLOOR: partial(floor_microseconds, case.cache_bytes)}
    for name, contender in contenders.items():
        results[name]["error"] = float(f"{_relative_error(w, contender):.2g}")
        timers[name] = partial(call_microseconds, contender, w.layers)
    # Two rounds in opposite order, so that drift in clocks favours nobody and shows as noise.
    first = {name: timer() for name, timer in timers.items()}
    for name, timer in reversed(timers.items()):
        second = timer()
        results[name]["us"] = round((first[name] + second) / 2, 2)
        results[name]["noise"] = round(abs(first[name] - second) / min(first[name], second), 4)
    return {"group": case.group, "bytes": case.cache_bytes, "results": results}


def run(args: argparse.Namespace) -> int:
    device = reports.device_name()
    if not (cases := select(args.only)):
        raise PerfError(f"--only {args.only!r} matches no case")
    if args.update_baseline and (args.only or args.num_splits):
        raise PerfError("a baseline must be a whole run with no forced split count")
    name = reports.file_name("survey", device)
    path = args.baseline or reports.RESULTS / name
    compares = not args.update_baseline and (args.baseline or path.exists())
    baseline = reports.read(path, "survey") if compares else None

    measured = {}
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", flush=True)
        measured[case.name] = measure(case, args)
        torch.cuda.empty_cache()
    report = reports.setup() | {"cases": measured}
    print(f"\n{device}, microseconds a call (* read an unpaged copy of the cache)\n")
    print(
        table(summary.case_rows(report)), table(summary.group_rows(report)), sep="\n\n", end="\n\n"
    )
    reports.write(path if args.update_baseline else args.output / name, "survey", report)
    if baseline is None:
        if not args.update_baseline:
            print(f"{device} has no baseline, so nothing was compared; see --update-baseline.")
        return 0
    slower = regression.slowdowns(report, baseline)
    print("\n".join(slower) or "No case is slower than the baseline.")
    return int(bool(slower))
