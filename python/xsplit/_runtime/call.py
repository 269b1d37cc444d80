"""Runs a call: arguments, checked problem, plan, backend.

Checks and planning depend only on a call's signature, so each signature pays for them once.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._planning.choices import environment_fingerprint, resolve_options, wants_value_checks
from .._planning.launch import launch_for
from .._planning.plan import Plan, check_options
from .._problem.checks.scalars import MAX_ROWS, boolean
from .._problem.checks.tensors import check_writable, is_aligned, span_bytes, tensor
from .._problem.checks.values import check_values
from .._problem.problem import Operands, Problem
from . import trace as _trace
from .call_cache import SignatureCache
from .plans import replay, resolve

Result = Tensor | tuple[Tensor, Tensor]
Checker = Callable[..., Problem]

_signatures: SignatureCache["_Prepared"] = SignatureCache()


def forget_signatures() -> None:
    _signatures.clear()


class _Prepared:
    """Everything about a call but its data. It holds none of the operands."""

    def __init__(
        self, problem: Problem, given: Operands, out: Any, common: tuple[Any, ...], plan: Any
    ) -> None:
        return_lse, *options = common
        self.problem = problem
        self.requires_grad = any(t is not None and t.requires_grad for t in given)
        self.wants_lse = boolean("return_lse", return_lse)
        self.out_shape = (*given.q.shape[:-1], problem.shape.value_dim)
        if out is not None:
            tensor("out", out, [problem.shape.dtype], problem.device, self.out_shape)
            check_writable("out", out)
        self.checks_values = wants_value_checks() or problem.device.type == "cpu"
        if plan is None:
            options_found = resolve_options(*options)
            plan = resolve(problem.shape, problem.device, options_found, MAX_ROWS, None)
        else:
            check_options(plan, *options)
        # Holding the plan keeps its id, which is part of the signature, from being reused.
        self.plan: Plan = plan
        backend = replay(plan, problem)
        self.spans = [
            (i, span_bytes(t), t.is_contiguous()) for i, t in enumerate(given) if t is not None
        ]
        self.out_span = 0 if out is None else span_bytes(out)
        # Kernels move q and out in 16-byte pieces, so odd views of them go through a copy.
        self.copies_q = not is_aligned(given.q)
        self.stages_out = out is not None and not is_aligned(out)
        self.launch = None
        if problem.tokens and problem.batch:
            self.launch = launch_for(plan, backend.target, problem, *self._buffers(given, out))
            self.scratch_bytes = self.launch.scratch.size
            self.runner = backend.prepare(problem, self.launch, given)

    def _buffers(self, given: Operands, out: Tensor | None) -> tuple[Operands, Tensor]:
        if self.copies_q:
            given = given._replace(q=given.q.clone(memory_format=torch.contiguous_format))
        if out is None or self.stages_out:
            out = given.q.new_empty(*self.out_shape)  # a tuple takes torch longer to parse
        return given, out

    def _refuse_overlap(self, given: Operands, out: Tensor) -> None:
        """Strided views may interleave without touching, so only certain overlaps are refused."""
        begin = out.data_ptr()
        for index, span, dense in self.spans:
            start = given[index].data_ptr()  # type: ignore[union-attr]
            touches = start < begin + self.out_span and begin < start + span
            if touches and (start == begin or (dense and out.is_contiguous())):
                name = Operands._fields[index]
                raise ArgumentError(f"out overlaps the input {name}; pass separate memory")

    def __call__(self, given: Operands, out: Tensor | None) -> Result:
        if out is not None:
            self._refuse_overlap(given, out)
        if self.checks_values:
            check_values(self.problem, given)
        given, result = self._buffers(given, out)
        q, launch = given.q, self.launch
        lse = q.new_empty(*self.out_shape[:-1], dtype=torch.float32) if self.wants_lse else None
        if launch is None:
            result.zero_()
            if lse is not None and given.sinks is None:
                lse.fill_(-math.inf)
            elif lse is not None and given.sinks is not None:
                lse.copy_(given.sinks)
        else:
            scratch = self.plan.scratch if self.scratch_bytes else None
            if self.scratch_bytes and scratch is None:
                scratch = q.new_empty(self.scratch_bytes, dtype=torch.uint8)
            self.runner(given, result, lse, scratch)
            if _trace.listeners.get():
                _trace.record(self.plan, self.problem, launch, scratch)
        if out is not None and self.stages_out:
            result = out.copy_(result)
        return result if lse is None else (result, lse)


def prepare(
    check: Checker,
    given: Operands,
    settings: tuple[Any, ...],
    out: Tensor | None,
    common: tuple[Any, ...],
    plan: Plan | None,
) -> _Prepared:
    """`settings` follow the operands into `check`; `common` is return_lse and the three options."""
    values = settings + common
    # The types tell 1 from True and 1.0, which compare equal but are not all valid.
    plain = (check, id(plan), values, environment_fingerprint(), *map(type, values))
    return _signatures.get(
        plain, (*given, out), lambda: _Prepared(check(given, *settings), given, out, common, plan)
    )
