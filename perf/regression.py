"""Compares a survey with a baseline, by each case's ratio to the floor of its own run."""

from collections.abc import Iterator
from typing import Any

from . import PerfError
from .case import DROP_IN
from .summary import FLOOR, OURS, PINNED, TRITON

# What a call ran on, by a report's version. Version 1 holds the plan's kernel for one query a
# request, which need not be the one that ran.
_TRACED = {1: ("backend", "schedule"), 2: ("backend", "kernel", "schedule")}
# Two rounds in one process understate the noise between processes, and between cards of a model.
_LEAST_NOISE = 0.05

Results = dict[str, dict[str, Any]]  # of one case, by contender


def _complaints(name: str, new: Results, old: Results, traced: tuple[str, ...]) -> Iterator[str]:
    if any(key not in run for key in (name, FLOOR) for run in (new, old)):
        yield "cannot be compared: this run or the baseline lacks it, or the floor"
        return
    now, before = (run[name]["us"] / run[FLOOR]["us"] for run in (new, old))
    noise = _LEAST_NOISE + sum(run[key]["noise"] for run in (new, old) for key in (name, FLOOR))
    if now > before * (1 + noise):
        yield f"takes {now:.2f}x the floor, up from {before:.2f}x (noise {noise:.0%})"
    ran, recorded = ([run[name].get(field) for field in traced] for run in (new, old))
    if None in recorded or ran != recorded:
        yield f"ran on {ran}; the baseline records {recorded}"


def slowdowns(report: dict[str, Any], baseline: dict[str, Any]) -> list[str]:
    """A line for each result that is slower beyond the noise, or ran on other kernels.

    Cases that the baseline lacks are passed over, unless it lacks them all.
    """
    if report["device"] != baseline["device"]:
        raise PerfError(f"the baseline is of {baseline['device']}, not {report['device']}")
    shared = [case for case in report["cases"] if case in baseline["cases"]]
    found = [] if shared else ["this run cannot be compared: the baseline has none of its cases"]
    traced = _TRACED[baseline["version"]]
    for case in shared:
        new, old = (run["cases"][case]["results"] for run in (report, baseline))
        names = [OURS] if report["cases"][case]["group"] == DROP_IN else [OURS, PINNED]
        # Either run may have been made without --triton.
        for name in names + [TRITON] * (TRITON in new and TRITON in old):
            found += [f"{case}: {name} {text}" for text in _complaints(name, new, old, traced)]
    return found
