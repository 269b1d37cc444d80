"""Keeps what an attention call writes apart from its other tensors."""

from collections.abc import Sequence

from torch import Tensor

from .._errors import ArgumentError
from .._problem.checks.overlap import Footprint, overlap
from .._problem.checks.tensors import span_bytes
from .._problem.problem import Operands
from .._spec.operators import OPERANDS, argument_name

_MOST_REMEMBERED = 256


class Overlaps:
    """For the calls of one signature."""

    def __init__(
        self, operator: str, given: Operands, out: Tensor | None, scratch: Tensor | None
    ) -> None:
        names = [
            *(f"the input {argument_name(operator, row.name)}" for row in OPERANDS),
            "out",
            "the plan's scratch",
        ]
        follows_batch = [*(row.has_batch_sizes for row in OPERANDS), True, False]
        own = zip(names, follows_batch, (*given, out, scratch), strict=True)
        present = [(name, follows, t) for name, follows, t in own if t is not None]
        self._names = [name for name, _, _ in present]
        self._fixed_spans = [0 if follows else span_bytes(t) for _, follows, t in present]
        self._written = range(
            len(present) - (out is not None) - (scratch is not None), len(present)
        )
        self.passed: set[tuple[int, ...]] = set()  # an engine has a set of addresses for each layer

    def resized(self) -> "Overlaps":
        """For a signature that differs only in the sizes of its batch."""
        made = object.__new__(Overlaps)
        made.__dict__ = self.__dict__ | {"passed": set()}
        return made

    def refuse(self, tensors: Sequence[Tensor], addresses: Sequence[int]) -> None:
        """Both are those of the tensors that are present."""
        spans = [span or span_bytes(t) for span, t in zip(self._fixed_spans, tensors, strict=True)]
        for written in self._written:
            begin, end = addresses[written], addresses[written] + spans[written]
            for other in range(written):
                if begin - spans[other] < addresses[other] < end and overlap(
                    Footprint.of(tensors[written]),
                    Footprint.of(tensors[other]),
                    addresses[other] - begin,
                ):
                    names = self._names[written], self._names[other]
                    raise ArgumentError(f"{names[0]} overlaps {names[1]}; pass separate memory")
        if len(self.passed) >= _MOST_REMEMBERED:
            self.passed.clear()
        self.passed.add(tuple(addresses))
