"""Remembers a value for each signature: a call's plain values, and its tensors' layouts."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from math import gcd
from operator import attrgetter
from typing import Any, Generic, TypeVar

from torch import Tensor

from .._internals import Free, layout_guard
from .._problem.checks.tensors import ALIGNMENT, why_not_plain

T = TypeVar("T")
_Entry = tuple[Callable[..., bool], T]  # the value, behind a guard for the tensors that it suits

_MOST_ENTRIES, _MOST_RESIZED = 4096, 1024
_shape = attrgetter("shape")


class _Model(Generic[T]):
    """A value, and those of the tensors that differ from its own only where they are free to."""

    def __init__(self, tensors: Sequence[Tensor], free: Sequence[Free], value: T) -> None:
        self.guard, self.value = layout_guard(tensors, free), value
        self.sized = [own is not Free.NONE for own in free]
        self.strided = [
            own is Free.ALL and t.dim() > 1 for t, own in zip(tensors, free, strict=True)
        ]
        self.resized: dict[Hashable, T] = {}  # by those sizes and strides


class SignatureCache(Generic[T]):
    def __init__(self, free: Callable[[T], Sequence[Free] | None] = lambda _: None) -> None:
        """`free` says of a value how each tensor may differ in size, if any may.

        `make` then also gets the value of earlier tensors that differed only so, if it has one.
        """
        self._free = free
        self._models: dict[Hashable, _Model[T]] = {}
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
        try:
            # A nested tensor would abort the process inside a guard, so it passes as null.
            addresses = [0 if t.is_nested else t.data_ptr() for t in tensors]
            usual = all(addresses) and gcd(ALIGNMENT, *addresses) == ALIGNMENT
            remainders = () if usual else [a % ALIGNMENT if a else None for a in addresses]
            outline = (plain, len(tensors), *remainders)
            latest = self._latest.get(outline)
        except (AttributeError, TypeError, RuntimeError):
            return make(*inputs), addresses
        if not (usual or all(addresses)) and any(t.is_nested for t in tensors):
            return make(*inputs), addresses
        if latest and latest[0](*tensors):
            return latest[1], addresses
        model = self._models.get(outline)
        if model and model.guard(*tensors):
            sizes = (
                *map(_shape, compress(tensors, model.sized)),
                *map(Tensor.stride, compress(tensors, model.strided)),
            )
            if (value := model.resized.get(sizes)) is None:
                if len(model.resized) >= _MOST_RESIZED:
                    model.resized.clear()
                value = model.resized[sizes] = make(*inputs, model.value)
            else:
                # Only now, since making a guard takes a tenth of a new size's time.
                self._latest[outline] = layout_guard(tensors), value
            return value, addresses
        return self._by_layouts(outline, tensors, make, inputs), addresses

    def _by_layouts(
        self,
        outline: Hashable,
        tensors: Sequence[Any],
        make: Callable[..., T],
        inputs: Sequence[Any],
    ) -> T:
        try:
            layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors]
            entry = self._entries.get(signature := (outline, *layouts))
        except (AttributeError, TypeError, RuntimeError):
            return make(*inputs)
        if entry is None or not entry[0](*tensors):
            # Wrappers can equal plain tensors in type and layout, which only a guard sees through.
            if entry and any(map(why_not_plain, tensors)):
                return make(*inputs)
            value = make(*inputs) if entry is None else entry[1]
            if len(self._entries) >= _MOST_ENTRIES:
                self.clear()
            if entry is None and (free := self._free(value)):
                self._models[outline] = _Model(tensors, free, value)
            entry = self._entries[signature] = layout_guard(tensors), value
        self._latest[outline] = entry
        return entry[1]
