"""Checks on what the host can see of a tensor."""

from collections.abc import Sequence
from math import gcd
from operator import mul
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


def _has_a_form(shape: Sequence[int], forms: Sequence[Axes]) -> bool:
    for axes in forms:
        if len(axes) == len(shape):
            for place, wanted in enumerate(axes):
                if not isinstance(wanted, str) and wanted != shape[place]:
                    break
            else:
                return True
    return False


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
    shape = value.shape
    if not _has_a_form(shape, forms):
        wanted = " or ".join(dict.fromkeys(map(_spell, forms)))
        raise ArgumentError(f"{name} must have shape {wanted}, got {_spell(shape)}")
    if shape and value.stride()[-1] != 1 and shape[-1] > 1 and value.numel():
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


def check_table(table: Any, indptr: Any, batch: int, device: torch.device) -> int:
    """Gives the entries of a row, or of all where the table is flat."""
    if indptr is not None:
        tensor("page_indptr", indptr, INDEX_DTYPES, device, [batch + 1], [batch])
    form: Axes = [batch, "max_pages"] if indptr is None else ["pages of all requests"]
    width = tensor("block_table", table, INDEX_DTYPES, device, form).shape[-1]
    if width >= 2**31:
        raise ArgumentError(f"block_table must have under 2**31 entries, got {width}")
    return width


def row_strides(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Of all axes but the last. An axis of one element gets 0, since its stride is arbitrary."""
    return [strides[axis] if shape[axis] > 1 else 0 for axis in range(len(shape) - 1)]


def is_aligned(value: Tensor) -> bool:
    """Whether every row of the last axis starts on a 16-byte border."""
    step = gcd(*row_strides(value.shape, value.stride())) * value.itemsize
    return gcd(step, value.data_ptr()) % ALIGNMENT == 0


def has_aligned_rows(value: Tensor) -> bool:
    """Whether it would still be aligned with more rows on its first axis."""
    return is_aligned(value) and value.stride(0) * value.itemsize % ALIGNMENT == 0


def span_bytes(value: Tensor) -> int:
    """From the first byte of `value` to the end of its last element."""
    if value.is_contiguous():  # as every empty tensor is
        return value.nbytes
    strides = value.stride()
    last: int = sum(map(mul, value.shape, strides)) - sum(strides)
    return (last + 1) * value.itemsize


def check_writable(name: str, value: Tensor) -> None:
    if value.is_contiguous():
        return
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
