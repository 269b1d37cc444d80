"""Checks on what the host can see of a tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._errors import ArgumentError, ArgumentTypeError

ALIGNMENT = 16
INDEX_DTYPES = (torch.int32, torch.int64)
# A size, or the name of an axis that may have any.
Axes = Sequence[int | str]


def _spell(axes: Axes) -> str:
    return f"[{', '.join(map(str, axes))}]"


def why_not_plain(value: Tensor) -> str | None:
    """Kernels read a tensor's memory, which is not where a wrapper has its values."""
    if value.is_nested:
        return "a nested tensor"
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(value).__name__}; pass the tensor that it wraps"
    if value.is_neg():
        return "a negated view; pass its resolve_neg()"
    try:
        if value.untyped_storage().data_ptr() or not value.numel() or value.is_meta:
            return None
    except RuntimeError:
        return "one without memory of its own, as torch.func's transforms make"
    return "one whose storage was freed"


def check_plain(name: str, value: Tensor) -> None:
    # torch.compile traces with stand-ins, and its operators check the real tensors.
    if not is_compiling() and (found := why_not_plain(value)):
        raise ArgumentTypeError(f"{name} must be a plain tensor, got {found}")


def tensor(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device | None, *forms: Axes
) -> Tensor:
    """`value`, if it has one of `dtypes` and `forms` and a dense last axis, on `device`."""
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise ArgumentTypeError(f"{name} must be a dense tensor, got {type(value).__name__}")
    check_plain(name, value)
    if value.dtype not in dtypes:
        wanted = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise ArgumentTypeError(f"{name} must have dtype {wanted}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ArgumentError(f"{name} is on {value.device}; it must be on {device} like the rest")
    if value.device.type not in ("cpu", "cuda"):
        raise ArgumentError(f"{name} is on {value.device}; it must be on a CPU or a CUDA/ROCm GPU")
    if not any(
        len(axes) == value.dim()
        and all(isinstance(a, str) or a == n for a, n in zip(axes, value.shape, strict=True))
        for axes in forms
    ):
        wanted = " or ".join(dict.fromkeys(map(_spell, forms)))
        raise ArgumentError(f"{name} must have shape {wanted}, got {_spell(value.shape)}")
    if value.dim() and value.numel() and value.size(-1) > 1 and value.stride(-1) != 1:
        raise ArgumentError(
            f"the last axis of {name} must be contiguous, got stride {value.stride(-1)}; "
            f"pass {name}.contiguous()"
        )
    return value


def optional(
    name: str, value: Any, dtypes: Sequence[torch.dtype], device: torch.device, *forms: Axes
) -> None:
    if value is not None:
        tensor(name, value, dtypes, device, *forms)


def is_aligned(value: Tensor) -> bool:
    """Whether every row of the last axis starts on a 16-byte border."""
    axes = zip(value.shape[:-1], value.stride()[:-1], strict=True)
    steps = [stride * value.itemsize for size, stride in axes if size > 1]
    return all(offset % ALIGNMENT == 0 for offset in (value.data_ptr(), *steps))


def span_bytes(value: Tensor) -> int:
    """From the first byte of `value` to the end of its last element."""
    if not value.numel():
        return 0
    last = sum(
        (size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True)
    )
    return (last + 1) * value.itemsize


def check_writable(name: str, value: Tensor) -> None:
    covered = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < covered and value.numel():
            raise ArgumentError(
                f"elements of {name} share memory (strides {value.stride()}); "
                "pass a tensor in which each has its own"
            )
        covered += (size - 1) * stride


def indexed_device(device: Any) -> torch.device:
    """`device` as a tensor would report it. None is the current GPU, or else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device must be like 'cpu' or 'cuda:0', got {device!r}") from error
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda" or (found.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f"device must be 'cpu' or one of the {torch.cuda.device_count()} GPUs that torch "
            f"sees, got {device!r}"
        )
    return found if found.index is not None else torch.device("cuda", torch.cuda.current_device())
