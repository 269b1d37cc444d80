"""Remembers a value for each signature: a call's plain values, and its tensors' layouts."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._problem.checks.tensors import ALIGNMENT

T = TypeVar("T")

_MOST_ENTRIES = 4096
_ABSENT = ALIGNMENT  # no address leaves this remainder


def _layout_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """torch.compile's own test for equal dtypes, devices, shapes, strides and requires_grad."""
    try:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):  # it is private, and only saves time
        return lambda *_: False


class SignatureCache(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}
        # The last layouts seen with each set of plain values.
        self._latest: dict[Hashable, tuple[Callable[..., bool], T]] = {}

    def clear(self) -> None:
        self._entries.clear()
        self._latest.clear()

    def get(self, plain: Hashable, slots: tuple[Any, ...], make: Callable[[], T]) -> T:
        """`slots` hold tensors or None. If they hold anything else, nothing is remembered."""
        try:
            tensors = [t for t in slots if t is not None]
            outline = (
                plain,
                bytes([_ABSENT if t is None else t.data_ptr() % ALIGNMENT for t in slots]),
            )
            latest = self._latest.get(outline)
            if latest and latest[0](*tensors):
                return latest[1]
            layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
            signature = outline, *layouts
        except (AttributeError, TypeError, RuntimeError):
            signature = None
        if signature is None:
            return make()
        value = self._entries.get(signature)
        if value is None:
            value = make()
            if len(self._entries) >= _MOST_ENTRIES:
                self.clear()
            self._entries[signature] = value
        self._latest[outline] = _layout_guard(tensors), value
        return value
