"""Time each twin beside sm90's kernels, on Hopper. It takes them from build/TARGET/kernels."""

import argparse
from functools import partial
from statistics import geometric_mean

from xsplit._cli.text import table
from xsplit._gate import assert_close
from xsplit._runtime import call, dispatch, wheels
from xsplit._runtime.timing import Timer, rotation
from xsplit._spec.targets import HOPPER, TWINS, Target
from xsplit_build.wheels import kernel_folder

from . import PerfError, gpu, reports
from .case import Case
from .suite import select
from .workload import Workload

_MOST_SLOWDOWN = 1.2  # of the geometric mean; beyond it, a configuration is not a tuned one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "cases whose name or group matches (default: the group gqa)"
    parser.add_argument("--only", default="^gqa$", metavar="REGEX", help=text)


def _captured(target: Target, w: Workload) -> Timer:
    """Once it is within the gate's bounds. The graph keeps its kernels after the next swap."""
    wheels.stand_in(kernel_folder(target))
    dispatch.backend_on.cache_clear()
    dispatch.choose.cache_clear()
    call.forget_signatures()
    got = w.xsplit(backend="cuda", return_lse=True)(0)
    assert_close(got, w.expected, w.calls[0].tolerance)
    return rotation(w.xsplit(backend="cuda"), w.layers)


def _measure(case: Case) -> dict[str, float]:
    captured = partial(_captured, w=Workload(case))
    timers = {target.name: captured(target) for target in (HOPPER, *TWINS)}
    # There and back, so that drift in clocks favours none.
    first = {name: timer.microseconds() for name, timer in timers.items()}
    second = {name: timers[name].microseconds() for name in reversed(timers)}
    return {name: round((first[name] + second[name]) / 2, 2) for name in timers}


def slowdowns(cases: dict[str, dict[str, float]]) -> dict[str, float]:
    """Of the twins that `cases` have, since a stored report may lack a newer one."""
    timed = [name for name in next(iter(cases.values())) if name != HOPPER.name]
    return {
        name: geometric_mean(us[name] / us[HOPPER.name] for us in cases.values()) for name in timed
    }


def run(args: argparse.Namespace) -> int:
    if args.kernels:
        raise PerfError("--kernels does not apply: each target's are in build/TARGET/kernels")
    if not (selected := select(args.only)):
        raise PerfError(f"--only {args.only!r} matches no case")
    path = args.output / reports.file_name("twins", gpu.name())
    cases = {case.name: _measure(case) for case in selected}
    reports.write(path, "twins", reports.setup(args.command) | {"cases": cases})
    means = slowdowns(cases)
    rows = [["case", f"{HOPPER.name}, us", *means]]
    for name, us in cases.items():
        own = us[HOPPER.name]
        rows.append([name, f"{own:.1f}", *(f"{us[twin] / own:.2f}x" for twin in means)])
    rows.append(["geometric mean", "", *(f"{mean:.3f}x" for mean in means.values())])
    print(table(rows), f"Wrote {path}", sep="\n")
    if slow := [name for name, mean in means.items() if mean > _MOST_SLOWDOWN]:
        print(f"Over {_MOST_SLOWDOWN} times {HOPPER.name}'s time: {', '.join(slow)}")
    return int(bool(slow))
