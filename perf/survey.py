"""Time the suite beside the read floor and the installed rivals, and compare with the baseline."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import xsplit
from xsplit._cli.text import table
from xsplit._gate import assert_close
from xsplit._runtime.timing import Capture, Timer, rotation

from . import PerfError, gpu, regression, reports, rivals, runner, summary
from .case import DROP_IN, STEP, Case
from .isolation import Attempt, Job, Record
from .projection import after_projections
from .step import Step
from .suite import DEFAULT_SEED, select
from .summary import FLOOR, OURS, PINNED, TRITON
from .workload import Contender, Workload


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="cases whose name or group matches")
    add("--seed", type=int, default=DEFAULT_SEED, help="of the random shapes")
    add("--no-rivals", action="store_true")
    add("--triton", action="store_true", help="also time the Triton backend")
    add("--num-splits", type=int, help="force a split count on xsplit")
    add("--baseline", type=Path, help="default: this GPU model's, in perf/results")
    add("--update-baseline", action="store_true", help="store this run as the baseline")


def _floor(w: Workload, capture: Capture) -> Timer:
    from xsplit._runtime.floor import read_floor  # only this needs Triton

    return read_floor(w.case.cache_bytes, w.device, capture)


def _what_ran(contender: Contender) -> dict[str, str]:
    with xsplit.trace() as records:
        contender(0)
    (seen,) = records
    return {"backend": seen.backend, "kernel": " + ".join(seen.kernels), "schedule": seen.schedule}


def measure(
    case: Case, settings: dict[str, dict[str, Any]], with_rivals: bool, attempt: Attempt
) -> Record:
    w = Step(case) if case.group in (STEP, DROP_IN) else Workload(case)
    notes: dict[str, Record] = {FLOOR: {}}
    capture: Capture = after_projections(w.device) if case.from_engine else rotation
    if isinstance(w, Step) and case.group == STEP:
        capture = w.capture

    def captured(name: str, contender: Contender, **ran: str) -> Timer:
        notes[name] = {"error": float(f"{w.error(contender):.2g}"), **ran}
        return capture(contender, w.layers)

    def ours(name: str) -> Timer:
        plan = xsplit.plan(case.shape, max_rows=sum(case.q_lens), device=w.device, **settings[name])
        contender = w.gated(plan.to_json())
        return captured(name, contender, **_what_ran(contender))

    def drop_in(step: Step) -> Timer:
        want, contender = step.expected, step.drop_in(settings[OURS]["num_splits"])
        assert_close((contender(0), want[1].float()), want, step.calls[0].tolerance)
        return captured(OURS, contender, **_what_ran(contender))

    def theirs(rival: rivals.Rival) -> Timer | None:
        contender = rival.checked(w)
        return captured(rival.name, contender) if contender else None

    replays = {FLOOR: attempt(FLOOR, partial(_floor, w, capture))}
    others = rivals.installed(case.shape.operator) if with_rivals else []
    if isinstance(w, Step) and case.group == DROP_IN:
        replays[OURS] = attempt(OURS, partial(drop_in, w))
        others = [
            rival._replace(prepare=lambda _: w.flash_attention_3())
            for rival in others
            if rival.name == rivals.FLASH_ATTENTION_3
        ]
    else:
        replays |= {name: attempt(name, partial(ours, name)) for name in settings}
    for rival in others:
        replays[rival.name] = attempt(rival.name, partial(theirs, rival))
    timed = runner.two_rounds(replays, attempt)
    results = {name: timing | notes[name] for name, timing in timed.items()}
    return {"group": case.group, "bytes": case.cache_bytes, "results": results}


def _jobs(args: argparse.Namespace) -> dict[str, Job]:
    if not (cases := select(args.only, args.seed)):
        raise PerfError(f"--only {args.only!r} matches no case")
    tuned = {"policy": "tuned", "num_splits": args.num_splits}
    settings = {OURS: tuned, PINNED: tuned | {"policy": "pin"}}
    if args.triton:
        settings[TRITON] = tuned | {"backend": "triton"}
    return {case.name: partial(measure, case, settings, not args.no_rivals) for case in cases}


def run(args: argparse.Namespace) -> int:
    if args.update_baseline and (args.only or args.num_splits or args.seed != DEFAULT_SEED):
        raise PerfError("a baseline must be a whole run, with no forced split count or seed")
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
        if new := [case for case in report["cases"] if case not in baseline["cases"]]:
            print(f"The baseline lacks these cases, which were not compared: {', '.join(new)}.")
    elif not args.update_baseline:
        print(f"\n{device} has no baseline, so nothing was compared; see --update-baseline.")
    elif problems:
        print("\nThe baseline was not updated, because of these failures:")
    else:
        reports.write(stored, "survey", report)
        print(f"\nUpdated {stored}")
    print(*problems, sep="\n")
    return int(bool(problems))
