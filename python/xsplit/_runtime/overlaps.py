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
    """For the calls that differ only in the sizes of their batch."""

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

    def refuse(
        self, tensors: Sequence[Tensor], addresses: Sequence[int], passed: set[tuple[int, ...]]
    ) -> None:
        """Takes the tensors that are present, and adds their `addresses` to those that `passed`.

        An engine has a set of addresses for each layer.
        """
        spans = self._fixed_spans
        for written in self._written:
            begin = addresses[written]
            end = begin + (spans[written] or span_bytes(tensors[written]))
            for other, start in enumerate(addresses[:written]):
                if start >= end or start + (spans[other] or span_bytes(tensors[other])) <= begin:
                    continue
                own, others = Footprint.of(tensors[written]), Footprint.of(tensors[other])
                if overlap(own, others, start - begin):
                    names = self._names[written], self._names[other]
                    raise ArgumentError(f"{names[0]} overlaps {names[1]}; pass separate memory")
        if len(passed) >= _MOST_REMEMBERED:
            passed.clear()
        passed.add(tuple(addresses))
