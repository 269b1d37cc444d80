"""Tables from a survey report."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Any

FLOOR, OURS, PINNED, TRITON = "floor", "xsplit", "xsplit, pin", "xsplit, Triton"
OWN = (FLOOR, OURS, PINNED, TRITON)
Rows = list[list[str]]


def times(case: dict[str, Any]) -> dict[str, float]:
    return {name: result["us"] for name, result in case["results"].items()}


def best_rival(case: dict[str, Any], paged_only: bool = False) -> tuple[float, str] | None:
    rivals = [
        (us, name)
        for name, us in times(case).items()
        if name not in OWN and not (paged_only and name.endswith("*"))
    ]
    return min(rivals, default=None)


def gain(case: dict[str, Any], contender: str = OURS, paged_only: bool = False) -> float | None:
    best, own = best_rival(case, paged_only), times(case).get(contender)
    return best[0] / own if best and own else None


def _ratio(case: dict[str, Any], above: str, below: str) -> float | None:
    us = times(case)
    return us[above] / us[below] if above in us and below in us else None


def factor(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _mean(factors: list[float | None]) -> str:
    """No mean is given over only some of a group's cases."""
    return factor(None if None in factors else geometric_mean(filter(None, factors)))


def case_rows(report: dict[str, Any]) -> Rows:
    rows = [["case", "MB", FLOOR, OURS, "pin", "Triton", "best rival", "speed-up"]]
    for name, case in report["cases"].items():
        us, best = times(case), best_rival(case)
        own = [f"{us[key]:.1f}" if key in us else "-" for key in OWN]
        rival = f"{best[0]:.1f} {best[1]}" if best else "-"
        rows.append([name, f"{case['bytes'] / 1e6:.1f}", *own, rival, factor(gain(case))])
    return rows


def group_rows(report: dict[str, Any]) -> Rows:
    """Geometric means."""
    groups = defaultdict(list)
    for case in report["cases"].values():
        groups[case["group"]].append(case)
    heads = ["speed-up", "worst case", "over paged rivals", "time over floor", "pin costs"]
    rows = [["group", "cases", *heads, "Triton's speed-up"]]
    for name, cases in groups.items():
        gains = [gain(case) for case in cases]
        rows.append(
            [
                name,
                str(len(cases)),
                _mean(gains),
                factor(min(filter(None, gains), default=None)),
                _mean([gain(case, paged_only=True) for case in cases]),
                _mean([_ratio(case, OURS, FLOOR) for case in cases]),
                _mean([_ratio(case, PINNED, OURS) for case in cases]),
                _mean([gain(case, TRITON) for case in cases]),
            ]
        )
    return rows
