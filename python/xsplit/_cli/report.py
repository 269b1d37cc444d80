"""Run the gate and a short timing, and write one file to attach to an issue. It sends nothing."""

import argparse
import json
import os
import platform
from collections.abc import Callable
from dataclasses import asdict, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _api
from .._eager.latents import SparseKV
from .._errors import ArgumentError
from .._gate import Call, Dense, Mla, Sparse, Subject
from .._runtime import dispatch, drivers, timing
from .._runtime.trace import trace
from .._spec.version import VERSION
from . import check
from .text import table

Record = dict[str, Any]
_REPORT = {"format": "xsplit.report", "version": 1}
# From a call that is all latency to ones that are all bandwidth. Each fits a card of 8 GB.
_TIMED: dict[str, Dense | Sparse] = {
    "decode, 1 x 2k keys": Dense((2048,), 32, 8),
    "decode, 1 x 32k keys": Dense((32768,), 32, 8),
    "decode, 16 x 4k keys": Dense((4096,) * 16, 32, 8),
    "decode, 16 x 4k keys, 8 queries": Dense((4096,) * 16, 32, 8, q_len=8),
    "decode, 16 x 4k keys, fp8": Dense((4096,) * 16, 32, 8, kv_dtype=torch.float8_e4m3fn),
    "mla_decode, 16 x 4k keys, 16 heads": Mla((4096,) * 16, 16),
    "mla_decode, 16 x 4k keys, 128 heads": Mla((4096,) * 16, 128),
    "sparse_decode, 64 x 640 keys, v4": Sparse((640,) * 64),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the JSON to write; a new file")
    check.add_gate_arguments(parser)


def _with_own_cache(call: Call) -> Call:
    def copied(cache: Tensor) -> Tensor:
        # clone() would drop the padding that keeps pages aligned.
        like = {"dtype": cache.dtype, "device": cache.device}
        return torch.empty_strided(cache.shape, cache.stride(), **like).copy_(cache)  # type: ignore[arg-type]

    if isinstance(main := call.arguments.get("main"), SparseKV):
        return call.changed(main=replace(main, cache=copied(main.cache)))
    return call.changed(**{n: copied(call[n]) for n in call.arguments if n.endswith("_cache")})


def _time_call(spec: Dense | Sparse, subject: Subject) -> Record:
    call = spec.build(subject.device)
    shape = call.checked()[0].shape
    size = spec.size * shape.key_bytes
    layers = [_with_own_cache(call) for _ in range(timing.cold_layers(size))]
    operator = partial(getattr(_api, call.operator), backend=subject.backend)
    with trace() as records:
        operator(**call.arguments)
    us = timing.call_microseconds(lambda layer: operator(**layers[layer].arguments), len(layers))
    origin = dispatch.backend_on(records[0].backend, subject.device).describe(shape)
    return {"bytes": size, "kernels": records[0].kernels, "origin": origin, "us": round(us, 2)}


def _time_floor(size: int, device: torch.device) -> Record:
    from .._runtime.floor import read_floor  # only this needs Triton

    return {"floor_us": round(read_floor(size, device, timing.rotation).microseconds(), 2)}


def _attempt(measure: Callable[[], Record]) -> Record:
    try:
        return measure()
    except Exception as error:  # on a new card, a failure is what the report is for
        return {"note": f"{type(error).__name__}: {error}"}


def _timings(subject: Subject) -> dict[str, Record]:
    if subject.backend == "torch":
        print("\nNothing is timed, since the torch backend has no kernels.")
        return {}
    found: dict[str, Record] = {}
    rows = [["timed", "us", "read floor", "over floor", ""]]
    for name, spec in _TIMED.items():
        own = found[name] = _attempt(partial(_time_call, spec, subject))
        if "us" in own:
            own |= _attempt(partial(_time_floor, own["bytes"], subject.device))
        ratio = f"{own['us'] / own['floor_us']:.2f}x" if "floor_us" in own else "-"
        rows.append(
            [name, own.get("us", "-"), own.get("floor_us", "-"), ratio, own.get("note", "")]
        )
    print(f"\n{table(rows)}")
    return found


def run(args: argparse.Namespace) -> int:
    if os.path.lexists(args.file):
        raise ArgumentError(f"{args.file} exists; name a new file for the report")
    check.require_writable("the report", args.file)
    subject, verdicts = check.run_gate(args)
    versions = {
        "xsplit": VERSION,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "runtime": torch.version.hip or torch.version.cuda,
    }
    report: Record = _REPORT | {
        "date": date.today().isoformat(),
        "versions": versions,
        "device": asdict(drivers.facts_for(subject.device)),
        "backend": subject.backend,
        "gate": {"only": args.only, "quick": args.quick, "cases": [v._asdict() for v in verdicts]},
        "timings": {},
    }
    # Once before the timing too, since a kernel that hangs there must not cost the gate's results.
    args.file.write_text(json.dumps(report, indent=1))
    report["timings"] = timings = _timings(subject)
    args.file.write_text(json.dumps(report, indent=1))
    print(f"\nWrote {args.file}. Nothing was sent: read it, and attach it to an issue.")
    return int(not check.passed(verdicts) or any("us" not in own for own in timings.values()))
