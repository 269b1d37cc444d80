"""Measure what the suite does not show: split sweeps, wide tables, host time and cliffs."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

import xsplit
from xsplit._timing import call_microseconds

from . import reports, rivals
from .suite import LLAMA8, QWEN3, Case, select
from .workload import Contender, Workload

# By case, then by setting: microseconds.
Study = dict[str, dict[str, float]]

COUNTS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
STEP_TABLES = tuple(xsplit.StepTable({512: 32, 6144: middle}, 256) for middle in (64, 128))
_PRODUCTION_TABLE = 2**17
_HOST_CALLS = 200


def _time(w: Workload, **options: Any) -> float:
    return round(call_microseconds(w.xsplit(**options), w.layers), 2)


def split_counts() -> Study:
    rules = {"tuned": None, **{str(n): n for n in COUNTS}, **{t.label: t for t in STEP_TABLES}}
    return {
        w.case.name: {label: _time(w, num_splits=rule) for label, rule in rules.items()}
        for w in map(Workload, select("qwen3|inkling"))
    }


def table_width() -> Study:
    cases = [Case(str(n), QWEN3, (n,)) for n in (512, 4096, 100000)]
    widths = {"fitted": 0, "128K": _PRODUCTION_TABLE}
    return {c.name: {k: _time(Workload(c, keys)) for k, keys in widths.items()} for c in cases}


def short_sparse() -> Study:
    rules = {"tuned": None, "unsplit": 1, "2 splits": 2, "4 splits": 4}
    return {
        w.case.name: {label: _time(w, num_splits=rule) for label, rule in rules.items()}
        for w in map(Workload, select(r"80\+32"))
    }


def _host_microseconds(call: Contender) -> float:
    """The best of several bursts, each too short to fill the launch queue."""
    bursts = []
    for _ in range(10):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call(0)
        bursts.append(1e6 * (time.perf_counter() - began) / _HOST_CALLS)
    return round(min(bursts), 1)


def host_time() -> Study:
    w = Workload(select("qwen3-b1-4k")[0])
    contenders = {
        "xsplit": w.xsplit(),
        "xsplit, planned": w.xsplit(plan=xsplit.plan(QWEN3, max_rows=1)),
    }
    if find_spec("flashinfer"):
        contenders["FlashInfer"] = rivals.flashinfer(w)
    return {w.case.name: {name: _host_microseconds(call) for name, call in contenders.items()}}


def _changed_calls(base: Case) -> Iterator[tuple[str, Workload, dict[str, Any]]]:
    def with_heads(q_heads: int) -> Case:
        return replace(base, shape=replace(LLAMA8, q_heads=q_heads))

    total, heads = sum(base.lens), LLAMA8.q_heads
    for batch in (1, 3, 7, 33, 100, 300):
        yield f"batch {batch}", Workload(replace(base, lens=(total // batch | 1,) * batch)), {}
    yield "ten times the context", Workload(replace(base, lens=(10 * 2**15,))), {}
    for group in (1, 5, 7, 16):
        yield f"group {group}", Workload(with_heads(8 * group)), {}
    for q_len in (2, 3, 8):
        yield f"{q_len} queries", Workload(replace(base, q_len=q_len)), {}
    for page in (1, 544):
        yield f"page {page}", Workload(base, page=page), {}
    w = Workload(base)
    options: dict[str, dict[str, Any]] = {
        "plain": {},
        "softcap": {"softcap": 30.0},
        "sinks": {"sinks": torch.zeros(heads, device=w.device)},
        "ALiBi": {"alibi_slopes": torch.full([heads], 1e-3, device=w.device)},
        "relative bias": {"rel_bias": w.q.new_zeros(*w.q.shape[:-1], 1024)},
        "tree mask": {
            "draft_mask": torch.ones(len(base.lens), 1, 1, dtype=torch.bool, device=w.device)
        },
        "left padding": {"seq_starts": w.indices([1] * len(base.lens))},
        "per_token": {"policy": "per_token"},
        "window of 1/8": {"window": base.lens[0] // 8},
    }
    for name, given in options.items():
        yield name, w, given
    names = ("k_cache", "v_cache")
    w.calls = [
        call.changed(**{n: call[n].transpose(1, 2).contiguous().transpose(1, 2) for n in names})
        for call in w.calls
    ]
    yield "head-major", w, {}


def cliffs() -> Study:
    """One change at a time to a batch that reads 537 MB."""
    found = {}
    for name, w, options in _changed_calls(Case("base", LLAMA8, (8192,) * 16)):
        size = w.case.cache_bytes * options.get("window", w.case.lens[0]) / w.case.lens[0]
        us = _time(w, **options)
        found[name] = {"MB": round(size / 1e6), "us": us, "TB/s": round(size / us / 1e6, 2)}
    return found


STUDIES: dict[str, Callable[[], Study]] = {
    study.__name__: study for study in (split_counts, table_width, short_sparse, host_time, cliffs)
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))


def run(args: argparse.Namespace) -> int:
    name, found = reports.file_name("studies", reports.device_name()), {}
    for study in args.only:
        found[study] = STUDIES[study]()
        print(study)
        for case, results in found[study].items():
            print(f"  {case}: " + ", ".join(f"{key} {value}" for key, value in results.items()))
    reports.write(args.output / name, "studies", reports.setup() | {"studies": found})
    return 0
