"""The stored form of a plan."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch

from .._errors import ArgumentError, ArgumentTypeError
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, choice, integer, number
from .._problem.shapes import GqaShape, MlaShape, Shape, SparseShape
from .._spec.formats import dtype_name
from .._spec.targets import DeviceFacts
from .choices import BACKENDS
from .kernels import Kernel
from .policies import POLICIES
from .rules import Balanced, Positional, SplitConfig, parse_schedule

if TYPE_CHECKING:
    from .plan import Plan

_FORMAT = "xsplit.plan"
_VERSION = 2
_READABLE = (1, _VERSION)  # the kernels of version 1 have no spread fields, and do not fold
_DERIVED = ("kernel", "grid", "scratch_bytes")  # by launch rules, which a release may change
_SHAPES = {kind.operator: kind for kind in (GqaShape, MlaShape, SparseShape)}


def _record(plan: "Plan") -> dict[str, Any]:
    shape = {
        name: dtype_name(value) if isinstance(value, torch.dtype) else value
        for name, value in vars(plan.shape).items()
    }
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "operator": plan.shape.operator,
        "shape": shape,
        "device": asdict(plan.device),
        "backend": plan.backend,
        "policy": plan.policy,
        "schedule": plan.schedule.label,
        "kernel": plan.kernel,
        "kernels": [asdict(kernel) for kernel in plan.kernels],
        "grid": list(plan.grid),
        "max_rows": plan.max_rows,
        "max_seq_len": plan.max_seq_len,
        "scratch_bytes": plan.scratch_bytes,
    }


def dump(plan: "Plan") -> str:
    return json.dumps(_record(plan), indent=2)


def difference(plan: "Plan") -> str | None:
    """Where a plan's record and today's launch rules disagree."""
    record, implied = json.loads(plan.to_json()), _record(plan)
    differing = [name for name in _DERIVED if record[name] != implied[name]]
    found = (f"{name}={record[name]}, where this xsplit has {implied[name]}" for name in differing)
    return "; ".join(found) or None


def _shape(record: dict[str, Any]) -> Shape:
    fields = {
        name: getattr(torch, value) if name.endswith("dtype") else value
        for name, value in record["shape"].items()
    }
    return _SHAPES[record["operator"]](**fields)


def _build(kind: type["Plan"], record: dict[str, Any]) -> "Plan":
    if record["format"] != _FORMAT or record["version"] not in _READABLE:
        raise ValueError(
            f"it is {record['format']!r} version {record['version']!r}, "
            f"and this xsplit reads {_FORMAT!r} up to version {_VERSION}"
        )
    longest = record["max_seq_len"]
    plan = kind(
        _shape(record),
        DeviceFacts(**record["device"]),
        choice("backend", record["backend"], BACKENDS),
        choice("policy", record["policy"], POLICIES),
        parse_schedule(record["schedule"]),
        tuple(Kernel(**kernel) for kernel in record["kernels"]),
        integer("max_rows", record["max_rows"], 1, MAX_ROWS),
        None if longest is None else integer("max_seq_len", longest, 1, MAX_KEYS),
    )
    schedule = plan.schedule
    if isinstance(schedule, Balanced):
        keeps_promise = plan.policy == "tuned"
    else:
        fixed = isinstance(schedule, Positional) or schedule.max_chunks == 1
        keeps_promise = fixed or plan.policy != "per_token"
    if not keeps_promise:
        raise ValueError(f"schedule {schedule.label} breaks the promise of {plan.policy!r}")
    for kernel in plan.kernels:
        number("spread_cost", kernel.spread_cost)
    if any(k.folds for k in plan.kernels) and not isinstance(schedule, SplitConfig | Positional):
        raise ValueError(f"its folding kernels cannot follow schedule {schedule.label}")
    object.__setattr__(plan, "_json", json.dumps(record, indent=2))
    difference(plan)  # raises if the derived fields are missing, or cannot be derived
    return plan


def load(kind: type["Plan"], text: str) -> "Plan":
    if not isinstance(text, str | bytes):
        raise ArgumentTypeError(f"a plan's JSON must be text, got {type(text).__name__}")
    try:
        # Editors on Windows prepend a byte order mark, which json only accepts in bytes.
        return _build(kind, json.loads(text.encode() if isinstance(text, str) else text))
    except KeyError as error:
        raise ArgumentError(f"this is not a whole plan: {error} is missing or unknown") from error
    except (ValueError, TypeError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise ArgumentError(f"this is not a usable plan: {error}") from error
