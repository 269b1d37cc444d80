"""Measure what the suite does not show: split sweeps, wide tables, host time and cliffs."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import xsplit
from xsplit._runtime.timing import call_microseconds

from . import gpu, reports, rivals, runner, scaling
from .case import Case, tree_case
from .isolation import Attempt, Record
from .scaling import Study
from .suite import LLAMA8, QWEN3, select
from .workload import ENGINE_TABLE_KEYS, Contender, Workload

TUNED = "tuned"
COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
STEP_TABLES = tuple(xsplit.StepTable({512: 32, 6144: middle}, 256) for middle in (64, 128))
FITTED, PRODUCTION = "fitted", "128K"
_TABLE_KEYS = {FITTED: 0, PRODUCTION: ENGINE_TABLE_KEYS}
_HOST_BURSTS, _HOST_CALLS = 10, 200
_SHARING_REQUESTS, _SHARING_KEYS = 64, 4096
_SHARED_KEYS = (0, 256, 1024, 2048, 3072, 3584, 3968)
_CLIFF_BASE = Case("base", LLAMA8, (8192,) * 16)


def _time(w: Workload, **options: Any) -> float:
    return round(call_microseconds(w.xsplit(**options), w.layers), 2)


def _each(steps: dict[str, Callable[[], float]], attempt: Attempt) -> Record:
    return {name: us for name, step in steps.items() if (us := attempt(name, step)) is not None}


def _sweep(case: Case, rules: tuple[int | xsplit.StepTable, ...], attempt: Attempt) -> Record:
    w = Workload(case)
    named = {TUNED: None} | {getattr(rule, "label", str(rule)): rule for rule in rules}
    return _each({name: partial(_time, w, num_splits=named[name]) for name in named}, attempt)


def split_counts() -> Study:
    for case in select("qwen3|inkling"):
        yield case.name, partial(_sweep, case, COUNTS + STEP_TABLES)


def short_sparse() -> Study:
    for case in select(r"80\+32$"):
        yield case.name, partial(_sweep, case, (1, 2, 4))


def _table_widths(case: Case, attempt: Attempt) -> Record:
    steps = {name: partial(_time, Workload(case, keys)) for name, keys in _TABLE_KEYS.items()}
    return _each(dict(steps), attempt)


def table_width() -> Study:
    for length in (512, 4096, 100000):
        yield str(length), partial(_table_widths, Case("", QWEN3, (length,)))


def _sharing(case: Case, attempt: Attempt) -> Record:
    w = Workload(case)
    found = w.find_prefixes()
    steps: dict[str, Callable[[], float]] = {
        "xsplit": partial(_time, w, prefixes=found),
        "without prefixes": partial(_time, w, prefixes=None),
        "finding": lambda: round(call_microseconds(lambda _: w.find_prefixes(found), 1), 2),
    }
    if find_spec("flashinfer") and (cascade := rivals.flashinfer_cascade(w)):
        steps["FlashInfer's cascade"] = lambda: round(call_microseconds(cascade, w.layers), 2)
    return _each(steps, attempt)


def shared_fraction() -> Study:
    for keys in _SHARED_KEYS:
        levels = [(1, keys)] * bool(keys) + [(_SHARING_REQUESTS, _SHARING_KEYS - keys)]
        yield f"{keys / _SHARING_KEYS:.0%}", partial(_sharing, tree_case("", LLAMA8, *levels))


def _host_microseconds(make: Callable[[], Contender]) -> float:
    """The best of several bursts, each too short to fill the launch queue."""
    call, bursts = make(), []
    for _ in range(_HOST_BURSTS):
        gpu.wait()
        began = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call(0)
        bursts.append(1e6 * (time.perf_counter() - began) / _HOST_CALLS)
    return round(min(bursts), 1)


def _host_times(case: Case, attempt: Attempt) -> Record:
    w = Workload(case)
    plan = xsplit.plan(case.shape, max_rows=len(case.lens), device=w.device)
    makers = {"xsplit": partial(w.xsplit), "xsplit, planned": partial(w.xsplit, plan=plan)}
    if find_spec("flashinfer"):
        makers["FlashInfer"] = partial(rivals.flashinfer, w)
    return _each({name: partial(_host_microseconds, makers[name]) for name in makers}, attempt)


def host_time() -> Study:
    for case in select("qwen3-b1-4k"):
        yield case.name, partial(_host_times, case)


def _head_major(w: Workload) -> dict[str, Any]:
    for call in w.calls:
        for name in ("k_cache", "v_cache"):
            call.arguments[name] = call[name].transpose(1, 2).contiguous().transpose(1, 2)
    return {}


def _pages_in_order(w: Workload) -> dict[str, Any]:
    table = w.calls[0]["block_table"]
    # Entries past a request's end are never read, so they may hold anything.
    table.copy_(w.page_indptr[:-1, None] + torch.arange(table.size(1), device=w.device))
    return {}


# Each gives the options of the call, and may rearrange the workload.
_CHANGES: dict[str, Callable[[Workload], dict[str, Any]]] = {
    "plain": lambda w: {},
    "softcap": lambda w: {"softcap": 30.0},
    "sinks": lambda w: {"sinks": w.q.new_zeros(w.q.size(2))},
    "ALiBi": lambda w: {"alibi_slopes": torch.full([w.q.size(2)], 1e-3, device=w.device)},
    "relative bias": lambda w: {"rel_bias": w.q.new_zeros(*w.q.shape[:-1], 1024)},
    "tree mask": lambda w: {"draft_mask": w.q.new_ones(len(w.q), 1, 1, dtype=torch.bool)},
    "left padding": lambda w: {"seq_starts": w.indices([1] * len(w.q))},
    "per_token": lambda w: {"policy": "per_token"},
    "window of 1/8": lambda w: {"window": w.case.lens[0] // 8},
    "head-major": _head_major,
    "pages in order": _pages_in_order,
}


def _cliff(case: Case, _: Attempt, change: str = "plain", page: int | None = None) -> Record:
    w = Workload(case, page=page)
    options = _CHANGES[change](w)
    size = case.cache_bytes * options.get("window", case.lens[0]) / case.lens[0]
    us = _time(w, **options)
    return {"MB": round(size / 1e6), "us": us, "TB/s": round(size / us / 1e6, 2)}


def cliffs() -> Study:
    """One change at a time to one batch."""
    base, total = _CLIFF_BASE, sum(_CLIFF_BASE.lens)
    for change in _CHANGES:
        yield change, partial(_cliff, base, change=change)
    for page in (1, 544):
        yield f"page {page}", partial(_cliff, base, page=page)
    for batch in (1, 3, 7, 33, 100, 300):
        yield f"batch {batch}", partial(_cliff, replace(base, lens=(total // batch | 1,) * batch))
    yield "ten times the context", partial(_cliff, replace(base, lens=(10 * base.lens[0],) * 4))
    for group in (1, 5, 7, 16):
        shape = replace(LLAMA8, q_heads=LLAMA8.kv_heads * group)
        yield f"group {group}", partial(_cliff, replace(base, shape=shape))
    for q_len in (2, 3, 8):
        yield f"{q_len} queries", partial(_cliff, replace(base, q_len=q_len))


STUDIES: dict[str, Callable[[], Study]] = {
    study.__name__: study
    for study in (
        split_counts,
        short_sparse,
        table_width,
        shared_fraction,
        host_time,
        cliffs,
        *scaling.STUDIES,
    )
}


def cases_of(report: Record, study: str) -> dict[str, Record]:
    named = ((name.partition(": "), results) for name, results in report["cases"].items())
    return {case: results for (own, _, case), results in named if own == study}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))


def run(args: argparse.Namespace) -> int:
    path = args.output / reports.file_name("studies", gpu.name())
    jobs = {f"{study}: {name}": job for study in args.only for name, job in STUDIES[study]()}
    report = runner.measure_all("studies", jobs, path, args)
    for case, results in report["cases"].items():
        print(f"{case}: " + ", ".join(f"{key} {value}" for key, value in results.items()))
    failures = runner.own_failures(report, rivals.NAMES)
    print(*failures, sep="\n")
    return int(bool(failures))
