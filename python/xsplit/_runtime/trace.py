"""Lets a caller see what served its calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._planning.groups import Sharing
from .._planning.launch import Launch
from .._planning.plan import Plan
from .._problem.problem import Operands, Problem
from .._spec.prefixes import PARTS


@dataclass(frozen=True)
class CallRecord:
    """One call, as it was launched."""

    operator: str
    backend: str
    kernel: str
    policy: str
    schedule: str
    grid: tuple[int, int]
    scratch_bytes: int
    _tokens: int = field(repr=False)
    _scratch: Tensor | None = field(repr=False, compare=False)
    kernels: tuple[str, ...] = ()  # every kernel that was launched, in order
    grids: tuple[tuple[int, int], ...] = ()  # of each of `kernels`
    # The words of the call's prefixes and its batch, unless it reads as it does without them.
    _prefixes: tuple[Tensor, int] | None = field(default=None, repr=False, compare=False)

    def shared_keys(self) -> int:
        """How many keys were read once for several requests. It synchronises, as `splits` does."""
        return Sharing.read(*self._prefixes).shared_keys if self._prefixes else 0

    def splits(self) -> list[int]:
        """The splits of each query token, as the kernel recorded them in scratch. Synchronises.

        After a graph replay it gives that replay's. It is undefined for a token that no request
        owns, and after another call has used the same caller's scratch.
        """
        if self._scratch is None:
            return [1] * self._tokens
        parts = PARTS if self.shared_keys() else 1
        raw = self._scratch.view(-1).view(torch.uint8)[: parts * self._tokens * 8]
        return raw.view(torch.int32).view(parts, -1, 2).diff().sum(0).flatten().tolist()


listeners: ContextVar[tuple[list[CallRecord], ...]] = ContextVar("xsplit_trace", default=())


@contextmanager
def trace() -> Iterator[list[CallRecord]]:
    """Collects a record of each call that this thread makes in the block. They hold its scratch."""
    records: list[CallRecord] = []
    token = listeners.set((*listeners.get(), records))
    try:
        yield records
    finally:
        listeners.reset(token)


def record(
    plan: Plan, problem: Problem, given: Operands, launch: Launch, scratch: Tensor | None
) -> None:
    entry = CallRecord(
        problem.shape.operator,
        plan.backend,
        launch.layout.tallest.kernel.name,
        plan.policy,
        launch.layout.tallest.schedule.label,
        launch.layout.grid(launch.layout.tallest),
        launch.scratch.size,
        problem.tokens,
        scratch,
        tuple(step.kernel for step in launch.steps),
        tuple(step.grid for step in launch.steps),
        (given.prefixes, problem.batch) if launch.layout.groups else None,
    )
    for records in listeners.get():
        records.append(entry)
