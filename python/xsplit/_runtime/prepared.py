"""All of an attention call but its data. It holds no tensor, not even a plan's scratch."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._errors import BackendError
from .._internals import Free
from .._planning.choices import environment_fingerprint, resolve_options, wants_value_checks
from .._planning.launch import Launch, Launches
from .._planning.plan import Plan, check_capacity, check_options
from .._problem.call_checks.values import check_values
from .._problem.checks.scalars import boolean
from .._problem.checks.tensors import (
    check_plain,
    check_writable,
    has_aligned_rows,
    is_aligned,
    tensor,
)
from .._problem.problem import Operands, Problem
from .._spec.operators import OPERANDS, Holds
from . import trace
from .overlaps import Overlaps
from .plans import fall_back, replay, unbounded_plan

Result = Tensor | tuple[Tensor, Tensor]


@lru_cache(maxsize=16)
def _checks_values(device: torch.device, _fingerprint: tuple[Any, ...]) -> bool:
    """Remembered by the fingerprint of the environment, which is slow to read."""
    return wants_value_checks() or device.type == "cpu"


def _batch_axes(given: Operands, out: Tensor | None, scratch: Tensor | None) -> list[Free] | None:
    """How each tensor of a call may differ in a batch of another size. None if it may not."""
    if not all(has_aligned_rows(rows) for rows in (given.q, out) if rows is not None):
        return None
    own = [
        Free.ROWS if row.holds is Holds.QUERIES else Free.ALL if row.has_batch_sizes else Free.NONE
        for row, operand in zip(OPERANDS, given, strict=True)
        if operand is not None
    ]
    return own + [Free.ROWS] * (out is not None) + [Free.NONE] * (scratch is not None)


class Series:
    """What is the same in calls that differ only within its `batch_axes`."""

    def __init__(
        self,
        plan: Plan,
        problem: Problem,
        given: Operands,
        out: Tensor | None,
        scratch: Tensor | None,
        wants_lse: bool,
        checks_values: bool,
    ) -> None:
        self.backend, self.plan = replay(plan, problem)
        self.wants_lse, self.checks_values = wants_lse, checks_values
        self.requires_grad = any(t.requires_grad for t in given if t is not None)
        self.row_shape = (*given.q.shape[1:-1], problem.shape.value_dim)  # of out
        self.overlaps = None
        if out is not None or scratch is not None:
            self.overlaps = Overlaps(problem.shape.operator, given, out, scratch)
        # Kernels move q and out in 16-byte pieces, so odd views of them go through a copy.
        self.copies_q = not is_aligned(given.q)
        self.stages_out = out is not None and not is_aligned(out)
        self.launches, self.batch_axes = None, None
        if problem.tokens and problem.batch:
            self.batch_axes = _batch_axes(given, out, scratch)
            if self.copies_q:
                given = _with_dense_q(given)
            if out is None or self.stages_out:
                out = given.q.new_empty(len(given.q), *self.row_shape)
            self.launches = Launches(self.plan, self.backend.target, problem, given, out)


def _with_dense_q(given: Operands) -> Operands:
    return given._replace(q=given.q.clone(memory_format=torch.contiguous_format))


class Prepared:
    """The call of a series that has certain sizes."""

    def __init__(
        self, series: Series, problem: Problem, given: Operands, scratch: Tensor | None
    ) -> None:
        self.series, self.problem = series, problem
        rows = problem.tokens if problem.ragged else problem.batch
        self.out_shape = (rows,) + series.row_shape  # noqa: RUF005 (unpacking is slower)
        self.apart: set[tuple[int, ...]] = set()  # the addresses that `series.overlaps` passed
        self.launch: Launch | None = None
        if series.launches is not None:
            self.launch = launch = series.launches.launch(problem, given)
            self.runner = series.backend.prepare(problem, launch)
            self.scratch_bytes = size = launch.layout.scratch.size
            # A plan's scratch has no room set aside for prefixes, which most calls do not pass.
            self.takes_own_scratch = scratch is None or (
                launch.layout.groups is not None and scratch.nbytes < size
            )

    def resized(
        self, problem: Problem, given: Operands, out: Any, scratch: Any
    ) -> "Prepared | None":
        """For a call that differs only within `batch_axes`. None if it needs another series."""
        series = self.series
        if problem.max_q_len != self.problem.max_q_len or not problem.batch:
            return None
        if out is not None:
            if out.shape[0] != (problem.tokens if problem.ragged else problem.batch):
                return None
            check_writable("out", out)
        check_capacity(series.plan, problem)
        try:
            return Prepared(series, problem, given, scratch)
        except BackendError:
            return None  # a first call knows whether it may fall back

    def run(
        self, given: Operands, addresses: list[int], out: Tensor | None, scratch: Tensor | None
    ) -> Result:
        series, launch = self.series, self.launch
        if series.checks_values:
            check_values(self.problem, given)
        if series.copies_q:
            given = _with_dense_q(given)
            addresses[0] = given.q.data_ptr()
        q = given.q
        # Sizes go one by one, since a tuple takes torch longer to parse.
        result = q.new_empty(*self.out_shape) if out is None or series.stages_out else out
        lse = q.new_empty(*self.out_shape[:-1], dtype=torch.float32) if series.wants_lse else None
        if launch is None:
            result.zero_()
            if lse is not None and given.sinks is None:
                lse.fill_(-math.inf)
            elif lse is not None and given.sinks is not None:
                lse.copy_(given.sinks)
        else:
            if not self.scratch_bytes:
                scratch = None
            elif self.takes_own_scratch:
                scratch = q.new_empty(self.scratch_bytes, dtype=torch.uint8)
            self.runner(given, addresses, result, lse, scratch)
            if trace.listeners.get():
                trace.record(series.plan, self.problem, given, launch, scratch)
        if out is not None and series.stages_out:
            result = out.copy_(result)
        return result if lse is None else (result, lse)


def prepare_first(
    problem: Problem, given: Operands, out: Any, common: tuple[Any, ...], plan: Any, scratch: Any
) -> Prepared:
    """Checks what the operator has not, and begins a series."""
    return_lse, *options = common
    wants_lse = boolean("return_lse", return_lse)
    checks_values = _checks_values(problem.device, environment_fingerprint())
    resolved = resolve_options(*options) if plan is None else None
    if plan is not None:
        check_options(plan, *options)
    if scratch is not None:
        check_plain("scratch", scratch)
        plan = plan.with_scratch(scratch)  # checks the buffer as it is now
    if out is not None:
        out_shape = (*given.q.shape[:-1], problem.shape.value_dim)
        tensor("out", out, [problem.shape.dtype], problem.device, out_shape)
        check_writable("out", out)
    if resolved:
        plan = unbounded_plan(problem.shape, problem.device, resolved, problem.features)

    def series_on(plan: Plan) -> Series:
        return Series(plan, problem, given, out, scratch, wants_lse, checks_values)

    series = series_on(plan)
    try:
        return Prepared(series, problem, given, scratch)
    except BackendError as error:
        # Triton compiles most kernels only now, so it can fail after dispatch chose it.
        if resolved is None or resolved.backend:
            raise
        on_torch = series_on(fall_back(plan, problem.device, resolved, error))
        return Prepared(on_torch, problem, given, scratch)
