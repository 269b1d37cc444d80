"""Keeps what an attention call writes apart from its other tensors."""

from collections.abc import Sequence

from torch import Tensor

from .._errors import ArgumentError
from .._problem.checks.overlap import Footprint, overlap
from .._problem.checks.tensors import span_bytes
from .._problem.problem import Operands
from .._spec.operators import argument_name

_MOST_REMEMBERED = 256


class Overlaps(set[tuple[int, ...]]):
    """The addresses that one signature has passed with: an engine has a set for each layer."""

    def refuse(
        self,
        operator: str,
        given: Operands,
        out: Tensor | None,
        scratch: Tensor | None,
        addresses: Sequence[int],
    ) -> None:
        """`addresses` are those of the tensors that are present."""
        tensors = [each for each in (*given, out, scratch) if each is not None]
        spans = [*map(span_bytes, tensors)]
        for written in range(len(spans) - (out is not None) - (scratch is not None), len(spans)):
            begin, end = addresses[written], addresses[written] + spans[written]
            for other in range(written):
                if begin - spans[other] < addresses[other] < end and overlap(
                    Footprint.of(tensors[written]),
                    Footprint.of(tensors[other]),
                    addresses[other] - begin,
                ):
                    names = _names(operator, given, out)
                    raise ArgumentError(
                        f"{names[written]} overlaps {names[other]}; pass separate memory"
                    )
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        self.add(tuple(addresses))


def _names(operator: str, given: Operands, out: Tensor | None) -> list[str]:
    present = (name for name, tensor in given._asdict().items() if tensor is not None)
    inputs = [f"the input {argument_name(operator, name)}" for name in present]
    return [*inputs, *["out"] * (out is not None), "the plan's scratch"]
