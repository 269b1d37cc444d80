"""The parts that `merge_states` takes, and their checks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError

Parts = Tensor | Sequence[Tensor]  # stacked on the first axis, or each by itself


def flattened(outs: Any, lses: Any) -> tuple[Any, ...]:
    """Whether the parts are stacked, then the tensors of `outs`, then as many of `lses`."""
    if isinstance(outs, Tensor) and isinstance(lses, Tensor):
        return True, outs, lses
    if not isinstance(outs, tuple | list) or not isinstance(lses, tuple | list):
        raise ArgumentTypeError(
            "outs and lses must be two tensors, or two lists or tuples of tensors; "
            f"got {type(outs).__name__} and {type(lses).__name__}"
        )
    if not len(outs) or len(outs) != len(lses):
        raise ArgumentError(
            f"outs and lses must have the same count of parts, from 1 up; got {len(outs)} and "
            f"{len(lses)}"
        )
    return False, *outs, *lses


def halves(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    return tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]


def _layout(value: Tensor) -> str:
    return f"{value.dtype} {list(value.shape)} on {value.device}"


def check_states(stacked: bool, *tensors: Any) -> None:
    outs, lses = halves(tensors)
    for name, parts in (("outs", outs), ("lses", lses)):
        first = parts[0]
        for part in parts:
            if not isinstance(part, Tensor) or not part.is_floating_point():
                found = part.dtype if isinstance(part, Tensor) else type(part).__name__
                raise ArgumentTypeError(f"{name} must be a floating-point tensor, got {found}")
            if (part.dtype, part.shape, part.device) != (first.dtype, first.shape, first.device):
                raise ArgumentError(
                    f"the parts of {name} must be alike, got {_layout(first)} and {_layout(part)}"
                )
    out, lse = outs[0], lses[0]
    if out.dim() < 1 + stacked or lse.shape != out.shape[:-1]:
        parts_axis = "N, " if stacked else ""
        raise ArgumentError(
            f"outs must be [{parts_axis}..., D] and lses [{parts_axis}...], "
            f"got {list(out.shape)} and {list(lse.shape)}"
        )
    if out.device != lse.device:
        raise ArgumentError(f"lses is on {lse.device}; it must be on {out.device} like outs")
