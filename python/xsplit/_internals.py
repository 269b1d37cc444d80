"""Every private function of torch and `os` that xsplit uses, each with a public fallback.

They only save host time, and any release may remove them.
"""

import os
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor


def _public_stream(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


def stream_reader(device_index: int) -> Callable[[], int]:
    """Gives the handle of the device's current stream."""
    return partial(getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream), device_index)


def _makes_wrappers() -> bool:
    return type(torch.empty(0)) is not Tensor


def dispatch_mode_reader() -> Callable[[], object]:
    """Gives a true value inside a TorchDispatchMode. The fallback sees those that fake tensors."""
    return getattr(torch._C, "_len_torch_dispatch_stack", _makes_wrappers)


class Free(Enum):
    """What a guard leaves open of a tensor."""

    NONE = auto()
    ROWS = auto()  # the size of its first axis
    ALL = auto()  # its sizes and strides, but its last axis must be dense


def layout_guard(tensors: Sequence[Tensor], free: Sequence[Free] = ()) -> Callable[..., bool]:
    """torch.compile's test that its arguments are like `tensors` in everything but their data.

    It compares types and dispatch keys too. The fallback is never sure, so the caller must look.
    """
    sizes: list[list[int | None]] | None = None
    strides = sizes
    if free:
        sizes, strides = [], []
        for tensor, own in zip(tensors, free, strict=True):
            axes = tensor.dim() if own is Free.ALL else int(own is Free.ROWS)
            sizes.append([*[None] * axes, *tensor.shape[axes:]])
            strides.append([*[None] * (axes - 1), 1] if own is Free.ALL else [*tensor.stride()])
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return lambda *_: False


def environment_reader(names: Sequence[str]) -> Callable[[], tuple[Any, ...]]:
    """Gives a value that changes when one of the variables does.

    `os.environ.get` raises and catches an exception for each variable that is not set.
    """
    encode: Any = getattr(os.environ, "encodekey", None)
    keys = tuple(map(encode, names)) if encode else None

    def read() -> tuple[Any, ...]:
        stored = getattr(os.environ, "_data", None)
        if stored is None or keys is None:
            return tuple(map(os.environ.get, names))
        return () if stored.keys().isdisjoint(keys) else tuple(map(stored.get, keys))

    return read
