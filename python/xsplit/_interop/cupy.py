"""Calls on CuPy arrays. They are viewed as tensors and back, on CuPy's current stream."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError
from .._problem.sparse_kv import SparseKV
from .._problem.writes import Rotary

# torch and CuPy agree on these, whatever their releases make of bfloat16 and float8.
_CARRIERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_DEFAULT_STREAMS = (0, 1)  # the null stream, and CUDA's other name for it


def is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return False
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def _as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, SparseKV | Rotary):
        parts = {part: _as_tensor(f"{name}.{part}", held) for part, held in vars(value).items()}
        return replace(value, **parts)
    if isinstance(value, tuple | list):
        return [_as_tensor(name, part) for part in value]
    if not is_array(value):
        return value
    dtype = getattr(torch, value.dtype.name, None)
    if not isinstance(dtype, torch.dtype) or value.itemsize not in _CARRIERS:
        raise ArgumentTypeError(f"{name} has dtype {value.dtype}, which xsplit cannot read")
    if any(stride < 0 or stride % value.itemsize for stride in value.strides):
        raise ArgumentError(
            f"the strides of {name} must be whole elements and not negative, got {value.strides} "
            f"bytes; pass cupy.ascontiguousarray({name})"
        )
    return torch.from_dlpack(value.view(_CARRIERS[value.itemsize])).view(dtype)


def _as_array(result: Tensor, first: Any) -> Any:
    """A contiguous result. It has the dtype of the `first` argument, or one that NumPy names."""
    cupy = sys.modules["cupy"]
    name = str(result.dtype).removeprefix("torch.")
    dtype = first.dtype if first.dtype.name == name else name
    memory = cupy.cuda.UnownedMemory(result.data_ptr(), result.nbytes, result, first.device.id)
    return cupy.ndarray(tuple(result.shape), dtype, cupy.cuda.MemoryPointer(memory, 0))


def _on_current_stream(device: int) -> Any:
    pointer = sys.modules["cupy"].cuda.get_current_stream().ptr
    # ExternalStream would take a null pointer as a request for a new stream.
    if pointer in _DEFAULT_STREAMS:
        return torch.cuda.stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(torch.cuda.ExternalStream(pointer, device))


def call(function: Callable[..., Any], first: Any, arguments: dict[str, Any]) -> Any:
    """`function(**arguments)`, of which the CuPy array `first` picks the device."""
    with first.device, _on_current_stream(first.device.id), torch.no_grad():
        result = function(**{name: _as_tensor(name, value) for name, value in arguments.items()})
        if not isinstance(result, Tensor | tuple):
            return result
        out, *rest = result if isinstance(result, tuple) else (result,)
        given = arguments.get("out")
        out = _as_array(out.contiguous(), first) if given is None else given
        return (out, *(_as_array(lse.contiguous(), first) for lse in rest)) if rest else out
