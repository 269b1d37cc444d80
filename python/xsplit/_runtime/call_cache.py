"""Remembers a value for each signature: a call's plain values, and its tensors' layouts."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any, Generic, TypeVar

from .._internals import layout_guard
from .._problem.checks.tensors import ALIGNMENT, why_not_plain

T = TypeVar("T")
_Entry = tuple[Callable[..., bool], T]  # the value, behind a guard for the tensors that it suits

_MOST_ENTRIES = 4096


class SignatureCache(Generic[T]):
    def __init__(self, free_axes: Callable[[T], Sequence[int]] | None = None) -> None:
        """`free_axes` says of a value, for each tensor, how many first axes may differ in size.

        With it, `make` also gets the value of earlier tensors that differed only so, if it has one.
        """
        self._free_axes = free_axes
        self._models: dict[Hashable, _Entry[T]] = {}  # behind guards that leave those axes free
        self._entries: dict[Hashable, _Entry[T]] = {}
        # For each set of plain values, the entry of the layouts that it last came with.
        self._latest: dict[Hashable, _Entry[T]] = {}

    def clear(self) -> None:
        self._entries.clear()
        self._latest.clear()
        self._models.clear()

    def get(
        self, plain: Hashable, tensors: Sequence[Any], make: Callable[..., T], *inputs: Any
    ) -> tuple[T, list[int]]:
        """What `make(*inputs)` gave for this signature, and the tensors' addresses.

        If one of `tensors` is no plain tensor, nothing is remembered, and `make` must refuse it.
        """
        addresses: list[int] = []
        signature: Hashable
        try:
            # A nested tensor would abort the process inside a guard, so it passes as null.
            addresses = [0 if t.is_nested else t.data_ptr() for t in tensors]
            usual = all(addresses) and gcd(ALIGNMENT, *addresses) == ALIGNMENT
            remainders = () if usual else [a % ALIGNMENT if a else None for a in addresses]
            outline = (plain, len(tensors), *remainders)
            if usual or all(addresses) or not any(t.is_nested for t in tensors):
                latest = self._latest.get(outline)
                if latest and latest[0](*tensors):
                    return latest[1], addresses
            layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
            signature = outline, *layouts
            entry = self._entries.get(signature)
        except (AttributeError, TypeError, RuntimeError):
            signature = entry = None
        if entry is None or not entry[0](*tensors):
            # Wrappers can equal plain tensors in type and layout, which only a guard sees through.
            if signature is None or (entry and any(map(why_not_plain, tensors))):
                return make(*inputs), addresses
            value = self._make(outline, tensors, make, inputs) if entry is None else entry[1]
            if len(self._entries) >= _MOST_ENTRIES:
                self.clear()
            entry = self._entries[signature] = layout_guard(tensors), value
        self._latest[outline] = entry
        return entry[1], addresses

    def _make(
        self,
        outline: Hashable,
        tensors: Sequence[Any],
        make: Callable[..., T],
        inputs: Sequence[Any],
    ) -> T:
        model = self._models.get(outline)
        if model and model[0](*tensors):
            return make(*inputs, model[1])
        value = make(*inputs)
        if self._free_axes:
            self._models[outline] = layout_guard(tensors, self._free_axes(value)), value
        return value
