"""Compares a survey with a baseline, by each case's ratio to the floor of its own run."""

from typing import Any

from .reports import PerfError
from .summary import FLOOR, OURS, PINNED, TRITON

# Two rounds understate the noise: cards of one model, and allocations, differ by about this much.
_LEAST_NOISE = 0.05


def slowdowns(report: dict[str, Any], baseline: dict[str, Any]) -> list[str]:
    """A line for each result that is slower beyond the noise, or ran on another plan."""
    if report["device"] != baseline["device"]:
        raise PerfError(f"the baseline is of {baseline['device']}, not {report['device']}")
    found = []
    for name, case in report["cases"].items():
        if name not in baseline["cases"]:
            found.append(f"{name} is not in the baseline; see --update-baseline")
            continue
        runs = case["results"], baseline["cases"][name]["results"]
        for contender in (key for key in (OURS, PINNED, TRITON) if all(key in run for run in runs)):
            now, before = (run[contender]["us"] / run[FLOOR]["us"] for run in runs)
            noise = _LEAST_NOISE + sum(
                run[key]["noise"] for run in runs for key in (contender, FLOOR)
            )
            if now > before * (1 + noise):
                found.append(
                    f"{name}: {contender} takes {now:.2f}x the floor, up from {before:.2f}x "
                    f"(noise {noise:.0%})"
                )
            plans = [
                [run[contender].get(k) for k in ("backend", "kernel", "schedule")] for run in runs
            ]
            if None in plans[1] or plans[0] != plans[1]:
                found.append(
                    f"{name}: {contender} ran on {plans[0]}; the baseline records {plans[1]}"
                )
    return found
