"""Time the suite beside the read floor and the installed rivals, and compare with the baseline."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import Any

import xsplit
from xsplit._cli.text import table
from xsplit._runtime.timing import Replay, rotation

from . import PerfError, gpu, regression, reports, rivals, runner, summary
from .isolation import Attempt, Job, Record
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


def _floor(w: Workload) -> Replay:
    from .floor import read_floor  # only this needs Triton

    return read_floor(w.case.cache_bytes, w.device)


def measure(
    case: Case, settings: dict[str, dict[str, Any]], with_rivals: bool, attempt: Attempt
) -> Record:
    w = Workload(case)
    notes: dict[str, Record] = {FLOOR: {}}

    def captured(name: str, contender: Contender, **plan: str) -> Replay:
        notes[name] = {"error": float(f"{w.error(contender):.2g}"), **plan}
        return rotation(contender, w.layers)

    def ours(name: str) -> Replay:
        rows = len(case.lens) * case.q_len
        record = xsplit.plan(case.shape, max_rows=rows, device=w.device, **settings[name]).to_json()
        plan = {field: json.loads(record)[field] for field in regression.PLAN_FIELDS}
        return captured(name, w.gated(record), **plan)

    def theirs(rival: rivals.Rival) -> Replay | None:
        contender = rival.checked(w)
        return captured(rival.name, contender) if contender else None

    replays = {FLOOR: attempt(FLOOR, partial(_floor, w))}
    replays |= {name: attempt(name, partial(ours, name)) for name in settings}
    for rival in rivals.installed(case.shape.operator) if with_rivals else ():
        replays[rival.name] = attempt(rival.name, partial(theirs, rival))
    timed = runner.two_rounds(replays, attempt)
    results = {name: timing | notes[name] for name, timing in timed.items()}
    return {"group": case.group, "bytes": case.cache_bytes, "results": results}


def _jobs(args: argparse.Namespace) -> dict[str, Job]:
    if not (cases := select(args.only)):
        raise PerfError(f"--only {args.only!r} matches no case")
    tuned = {"policy": "tuned", "num_splits": args.num_splits}
    settings = {OURS: tuned, PINNED: tuned | {"policy": "pin"}}
    if args.triton:
        settings[TRITON] = tuned | {"backend": "triton"}
    return {case.name: partial(measure, case, settings, not args.no_rivals) for case in cases}


def run(args: argparse.Namespace) -> int:
    if args.update_baseline and (args.only or args.num_splits):
        raise PerfError("a baseline must be a whole run with no forced split count")
    jobs, device = _jobs(args), gpu.name()
    name = reports.file_name("survey", device)
    stored = args.baseline or reports.RESULTS / name
    compares = not args.update_baseline and (args.baseline or stored.exists())
    baseline = reports.read(stored, "survey") if compares else None

    report = runner.measure_all("survey", jobs, args.output / name, args)
    print(f"\n{device}, microseconds a call (* read an unpaged copy of the cache)")
    for rows in (summary.case_rows(report), summary.group_rows(report)):
        print(f"\n{table(rows)}")
    problems = runner.own_failures(report, rivals.NAMES)
    if baseline:
        slower = regression.slowdowns(report, baseline)
        problems += slower
        print(f"\nCompared with {stored}: {len(slower)} regressions.")
    elif not args.update_baseline:
        print(f"\n{device} has no baseline, so nothing was compared; see --update-baseline.")
    elif problems:
        print("\nThe baseline was not updated, because of these failures:")
    else:
        reports.write(stored, "survey", report)
        print(f"\nUpdated {stored}")
    print(*problems, sep="\n")
    return int(bool(problems))
