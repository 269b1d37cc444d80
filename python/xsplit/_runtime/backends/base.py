"""What planning asks of a backend."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from ..._planning.grid import Kernel, Launch
from ..._problem.problem import Operands, Problem
from ..._problem.shapes import Shape

# Called with the operands, out, lse and scratch. It may be called from several threads at once.
Runner = Callable[[Operands, Tensor, Tensor | None, Tensor | None], None]


class Backend(Protocol):
    """Serves one device. Its constructor raises BackendError, with the remedy, where it cannot."""

    name: str

    def kernels(self, shape: Shape) -> tuple[Kernel, ...]:
        """The split kernels for `shape`, fewest rows first. Raises BackendError if none."""
        ...

    def describe(self, shape: Shape) -> str:
        """Where the kernels for `shape` come from, for `xsplit info`."""
        ...

    def prepare(self, problem: Problem, launch: Launch, operands: Operands, out: Tensor) -> Runner:
        """A runner for all calls whose tensors have these shapes, strides, dtypes and alignment.

        It keeps none of the tensors. Whether lse is wanted may differ between its calls.
        """
        ...
