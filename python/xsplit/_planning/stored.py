"""The stored form of a plan: what its user chose, and how the release that wrote it tuned that.

Only the choices are read back. The tuning is compared with this release's, so kernels, schedules
and scratch sizes may change, and kernels may gain fields, with no new version of the format.
"""

import json
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import torch

from .._errors import ArgumentError, ArgumentTypeError
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, boolean, choice, integer, number
from .._problem.shapes import GqaShape, MlaShape, Shape, SparseShape, group_size
from .._spec.formats import dtype_name
from .._spec.targets import DeviceFacts
from .choices import BACKENDS
from .policies import POLICIES
from .rules import (
    Balanced,
    ChunkRule,
    Positional,
    Schedule,
    SplitConfig,
    ceil_div,
    parse_schedule,
)

_FORMAT = "xsplit.plan"
_VERSION = 3
_MAX_LENGTH = 64 << 10  # of the text; a plan takes about 2 KiB
_MAX_DEPTH = 8  # of nested lists and objects; a plan has 3
_MAX_SMS = 2**16
_SHAPES = {kind.operator: kind for kind in (GqaShape, MlaShape, SparseShape)}
_KERNEL_COUNTS = ("rows", "tile", "blocks", "gap", "blocks_per_sm", "spread_bytes")


class Choices(NamedTuple):
    """What a plan keeps from release to release."""

    shape: Shape
    device: DeviceFacts
    backend: str
    policy: str
    rule: ChunkRule | None  # the user's own
    max_rows: int
    max_seq_len: int | None


class Tuning(NamedTuple):
    """What follows from the choices, as JSON holds it."""

    schedule: str
    kernel: str
    kernels: list[dict[str, Any]]
    grid: list[int]
    scratch_bytes: int


def dump(choices: Choices, tuning: Tuning) -> str:
    # A field at its default is left out, so that releases which lack it still open the plan.
    shape = {
        field.name: dtype_name(value) if isinstance(value, torch.dtype) else value
        for field in fields(choices.shape)
        if (value := getattr(choices.shape, field.name)) != field.default
    }
    record = {
        "format": _FORMAT,
        "version": _VERSION,
        "operator": choices.shape.operator,
        "shape": shape,
        "device": asdict(choices.device),
        "backend": choices.backend,
        "policy": choices.policy,
        "own_rule": choices.rule is not None,
        "max_rows": choices.max_rows,
        "max_seq_len": choices.max_seq_len,
        **tuning._asdict(),
    }
    return json.dumps(record, indent=2)


def as_version_2(text: str) -> str:
    """For a record whose `own_rule` is not known, so that reading infers it."""
    return json.dumps(json.loads(text) | {"version": 2})


def differences(stored: Tuning, current: Tuning) -> list[str]:
    """A phrase for each thing that this release tunes otherwise."""
    current = Tuning(*json.loads(json.dumps(current)))
    pairs = {name: (old, getattr(current, name)) for name, old in stored._asdict().items()}
    old_names, new_names = ([k["name"] for k in kernels] for kernels in pairs["kernels"])
    pairs["kernels"] = old_names, new_names
    if old_names == new_names:
        for old, new in zip(stored.kernels, current.kernels, strict=True):
            # A field that only one release has tells nothing, and a cost changes no result.
            for name in (name for name in old if name in new and name != "spread_cost"):
                pairs[f"the {name} of {old['name']}"] = old[name], new[name]
    return [f"{name} was {old} and is {new}" for name, (old, new) in pairs.items() if old != new]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, got {value!r}")
    return value


def _check_depth(record: Any) -> None:
    level = [record]
    for _ in range(_MAX_DEPTH + 1):
        nests = [v.values() if isinstance(v, dict) else v for v in level if type(v) in (dict, list)]
        level = [value for nest in nests for value in nest]
    if nests:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")


def _shape(record: dict[str, Any]) -> Shape:
    given = {
        # Not getattr, which would import any of torch's lazy modules that the text names.
        name: vars(torch)[value] if name.endswith("dtype") else value
        for name, value in record["shape"].items()
    }
    return _SHAPES[record["operator"]](**given)


def _device(facts: dict[str, Any]) -> DeviceFacts:
    sm_count = integer("sm_count", facts["sm_count"], 1, _MAX_SMS)
    return DeviceFacts(_text("name", facts["name"]), _text("arch", facts["arch"]), sm_count)


def _tuning(record: dict[str, Any]) -> Tuning:
    if not isinstance(record["kernels"], list) or not record["kernels"]:
        raise ValueError("kernels must be a list of one or more")
    for kernel in record["kernels"]:
        _text("a kernel's name", kernel["name"])
        number("spread_cost", kernel.get("spread_cost", 0))
        for name in _KERNEL_COUNTS:
            integer(name, kernel.get(name, 0), 0, 2**31)
    blocks, teams = (integer("grid", count, 1, 2**31) for count in record["grid"])
    return Tuning(
        _text("schedule", record["schedule"]),
        _text("kernel", record["kernel"]),
        record["kernels"],
        [blocks, teams],
        integer("scratch_bytes", record["scratch_bytes"], 0, 2**63),
    )


def _was_own_rule(record: dict[str, Any], shape: Shape, schedule: Schedule) -> bool:
    """Versions 1 and 2 do not say. The defaults here are their writers', and must never change."""
    if record["policy"] != "pin" or isinstance(shape, SparseShape):
        return isinstance(schedule, ChunkRule)
    is_mla = isinstance(shape, MlaShape)
    if is_mla and record["backend"] == "cuda" and record["version"] == 2:
        # There the policy's rule always took the folding kernels, and the user's never did.
        return not any(kernel.get("spread_bytes") for kernel in record["kernels"])
    keys = 4 * ceil_div(group_size(shape) * shape.value_dim * 4, shape.key_bytes)
    chunk = 1 << (max(512 if is_mla else 128, keys) - 1).bit_length()
    affordable = max(8, min(256, (2 << 20) // (shape.q_heads * shape.value_dim * 4)))
    default = SplitConfig(chunk, min(max(2, record["grid"][1]), affordable))
    return isinstance(schedule, ChunkRule) and schedule != default


def _rule(record: dict[str, Any], shape: Shape, policy: str) -> ChunkRule | None:
    schedule = parse_schedule(record["schedule"])
    if isinstance(schedule, Balanced):
        keeps_promise = policy == "tuned"
    else:
        fixed = isinstance(schedule, Positional) or schedule.max_chunks == 1
        keeps_promise = fixed or policy != "per_token"
    if not keeps_promise:
        raise ValueError(f"schedule {schedule.label} breaks the promise of {policy!r}")
    if record["version"] < 3:
        is_own = _was_own_rule(record, shape, schedule)
    else:
        is_own = boolean("own_rule", record["own_rule"])
    if not is_own:
        return None
    if not isinstance(schedule, ChunkRule):
        raise ValueError(f"schedule {schedule.label} cannot be a user's own rule")
    return schedule


def _read(record: dict[str, Any]) -> tuple[Choices, Tuning]:
    _check_depth(record)
    if record["format"] != _FORMAT or integer("version", record["version"]) > _VERSION:
        raise ValueError(
            f"it is {record['format']!r} version {record['version']!r}, "
            f"and this xsplit reads {_FORMAT!r} up to version {_VERSION}"
        )
    shape, tuning, longest = _shape(record), _tuning(record), record["max_seq_len"]
    policy = choice("policy", record["policy"], POLICIES)
    choices = Choices(
        shape,
        _device(record["device"]),
        choice("backend", record["backend"], BACKENDS),
        policy,
        _rule(record, shape, policy),
        integer("max_rows", record["max_rows"], 1, MAX_ROWS),
        None if longest is None else integer("max_seq_len", longest, 1, MAX_KEYS),
    )
    return choices, tuning


def load(text: str) -> tuple[Choices, Tuning]:
    if not isinstance(text, str | bytes):
        raise ArgumentTypeError(f"a plan's JSON must be text, got {type(text).__name__}")
    if len(text) > _MAX_LENGTH:
        raise ArgumentError(f"a plan's JSON has at most {_MAX_LENGTH} characters, got {len(text)}")
    try:
        # Editors on Windows prepend a byte order mark, which json only accepts in bytes.
        return _read(json.loads(text.encode() if isinstance(text, str) else text))
    except KeyError as error:
        raise ArgumentError(f"this is not a whole plan: {error} is missing or unknown") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ArgumentError(f"this is not a usable plan: {error}") from error
