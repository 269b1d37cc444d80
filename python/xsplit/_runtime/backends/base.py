"""What the runtime asks of a backend."""

from __future__ import annotations  # or each new runner would evaluate its own

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from struct import Struct

from torch import Tensor

from ..._planning.kernels import Kernel
from ..._planning.launch import Launch, Step
from ..._problem.problem import Operands, Problem
from ..._problem.shapes import Shape
from ..._spec import abi
from ..._spec.operators import OPERANDS
from ..._spec.targets import Target

assert tuple(field.name for field in abi.POINTERS) == (*Operands._fields, "out", "lse", "scratch")

# Both may be called from several threads at once. A runner takes the operands, a list that begins
# with the addresses of those that are present, out, lse and scratch.
Runner = Callable[[Operands, list[int], Tensor, Tensor | None, Tensor | None], None]
Submit = Callable[[bytes], None]  # takes the packed pointers of a call


class Backend(ABC):
    """Serves one device. Its constructor raises BackendError, with the remedy, where it cannot."""

    name: str
    target: Target  # whose variants it runs

    @abstractmethod
    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        """The split kernels for `shape`, fewest rows first. Raises BackendError if none."""

    @abstractmethod
    def describe(self, shape: Shape) -> str:
        """Where the kernels for `shape` come from, for `xsplit info`."""

    @abstractmethod
    def prepare(self, problem: Problem, launch: Launch) -> Runner:
        """A runner for the attention calls that `launch` serves. It keeps none of the tensors.

        Whether lse is wanted may differ between its calls.
        """


@lru_cache(maxsize=256)
def _pointer_struct(operator: str, features: frozenset[str]) -> tuple[Struct, int]:
    """With the count of the operands that are present. An absent one is zeros."""
    present = [
        row.name in features or (row.required and operator in row.operators) for row in OPERANDS
    ]
    return Struct(f"<{''.join('Q' if own else '8x' for own in present)}3Q"), sum(present)


class KernelBackend(Backend):
    """A backend that loads kernels and submits them."""

    @abstractmethod
    def bind(self, steps: Sequence[Step]) -> Submit:
        """Loads the kernels of `steps`, which may be of any kind."""

    def prepare(self, problem: Problem, launch: Launch) -> Runner:
        submit = self.bind(launch.steps)
        pointers, present = _pointer_struct(problem.shape.operator, problem.features)
        pack, address = pointers.pack, Tensor.data_ptr

        def run(
            inputs: Operands,
            addresses: list[int],
            out: Tensor,
            lse: Tensor | None,
            scratch: Tensor | None,
        ) -> None:
            submit(
                pack(
                    *addresses[:present],
                    address(out),
                    0 if lse is None else address(lse),
                    0 if scratch is None else address(scratch),
                )
            )

        return run
