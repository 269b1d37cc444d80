"""Runs a call: arguments, checked problem, plan, backend.

Checks and planning depend only on a call's signature, so each signature pays for them once.
One that is new only in the sizes of its batch pays for what depends on those.
"""

import math
from functools import cache, lru_cache
from operator import attrgetter, itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from .._errors import BackendError
from .._internals import Free
from .._planning.choices import environment_fingerprint, resolve_options, wants_value_checks
from .._planning.launch import Launch, Launches
from .._planning.plan import Plan, check_capacity, check_options
from .._problem.arguments import Binding, Operator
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
from .call_cache import SignatureCache
from .overlaps import Overlaps
from .plans import fall_back, forget_plans, replay, unbounded_plan

Result = Tensor | tuple[Tensor, Tensor]

COMMON = ("return_lse", "policy", "num_splits", "backend")  # what every operator takes
_MOST_FORMS = 1024

_forms: dict[tuple[Any, ...], "_Form"] = {}
_signatures: SignatureCache["_Prepared"] = SignatureCache(attrgetter("batch_axes"))


def forget_signatures() -> None:
    _forms.clear()
    _signatures.clear()
    forget_plans()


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


class _Prepared:
    """Everything about a call but its data. It holds no tensor, not even a plan's scratch."""

    def __init__(
        self,
        problem: Problem,
        given: Operands,
        out: Any,
        common: tuple[Any, ...],
        plan: Any,
        scratch: Any,
    ) -> None:
        return_lse, *options = common
        self.requires_grad = any(t.requires_grad for t in given if t is not None)
        self.wants_lse = boolean("return_lse", return_lse)
        self.checks_values = _checks_values(problem.device, environment_fingerprint())
        resolved = resolve_options(*options) if plan is None else None
        if plan is not None:
            check_options(plan, *options)
        if scratch is not None:
            check_plain("scratch", scratch)
            plan = plan.with_scratch(scratch)  # checks the buffer as it is now
        self.problem, self.out_shape = problem, (*given.q.shape[:-1], problem.shape.value_dim)
        if out is not None:
            tensor("out", out, [problem.shape.dtype], problem.device, self.out_shape)
            check_writable("out", out)
        if resolved:
            plan = unbounded_plan(problem.shape, problem.device, resolved, problem.features)
        self._backend, self.plan = replay(plan, problem)
        self.overlaps = (
            None
            if out is None and scratch is None
            else Overlaps(problem.shape.operator, given, out, scratch)
        )
        # Kernels move q and out in 16-byte pieces, so odd views of them go through a copy.
        self.copies_q = not is_aligned(given.q)
        self.stages_out = out is not None and not is_aligned(out)
        self.launch: Launch | None = None
        self.batch_axes = None
        if not (problem.tokens and problem.batch):
            return
        try:
            self._begin(given, out, scratch)
        except BackendError as error:
            # Triton compiles most kernels only now, so it can fail after dispatch chose it.
            if resolved is None or resolved.backend:
                raise
            on_torch = fall_back(plan, problem.device, resolved, error)
            self._backend, self.plan = replay(on_torch, problem)
            self._begin(given, out, scratch)
        self.batch_axes = _batch_axes(given, out, scratch)

    def _begin(self, given: Operands, out: Tensor | None, scratch: Tensor | None) -> None:
        buffers = self._buffers(given, out)
        self._launches = Launches(self.plan, self._backend.target, self.problem, *buffers)
        self._bind(given, scratch)

    def _bind(self, given: Operands, scratch: Any) -> None:
        self.launch = launch = self._launches.launch(self.problem, given)
        self.runner = self._backend.prepare(self.problem, launch, given)
        self.scratch_bytes = size = launch.layout.scratch.size
        # A plan's scratch has no room set aside for prefixes, which most calls do not pass.
        self.outgrows_scratch = (
            launch.layout.groups and scratch is not None and scratch.nbytes < size
        )

    def resized(self, problem: Problem, given: Operands, out: Any, scratch: Any) -> Self | None:
        """For a call that differs from this one only within its `batch_axes`, if that is enough."""
        out_shape = (given.q.shape[0], *self.out_shape[1:])
        if problem.max_q_len != self.problem.max_q_len or not problem.batch:
            return None
        if out is not None:
            if out.shape != out_shape:
                return None
            check_writable("out", out)
        check_capacity(self.plan, problem)
        made = object.__new__(type(self))
        made.__dict__ = self.__dict__.copy()
        made.problem, made.out_shape = problem, out_shape
        if self.overlaps is not None:
            made.overlaps = self.overlaps.resized()
        try:
            made._bind(given, scratch)
        except BackendError:
            return None  # a first call knows whether it may fall back
        return made

    def _buffers(self, given: Operands, out: Tensor | None) -> tuple[Operands, Tensor]:
        if self.copies_q:
            given = given._replace(q=given.q.clone(memory_format=torch.contiguous_format))
        if out is None or self.stages_out:
            out = given.q.new_empty(*self.out_shape)  # a tuple takes torch longer to parse
        return given, out

    def run(
        self, given: Operands, addresses: list[int], out: Tensor | None, scratch: Tensor | None
    ) -> Result:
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
            if not self.scratch_bytes:
                scratch = None
            elif scratch is None or self.outgrows_scratch:
                scratch = q.new_empty(self.scratch_bytes, dtype=torch.uint8)
            if self.copies_q:
                addresses[0] = q.data_ptr()
            self.runner(given, addresses, result, lse, scratch)
            if trace.listeners.get():
                trace.record(self.plan, self.problem, given, launch, scratch)
        if out is not None and self.stages_out:
            result = out.copy_(result)
        return result if lse is None else (result, lse)


class _Form:
    """Picks apart the arguments of all calls in which they have the same types."""

    def __init__(self, binding: Binding, arguments: tuple[Any, ...]) -> None:
        operands, settings = binding.places(arguments)
        out, *common = map(binding.names.index, ("out", *COMMON))
        scratch, record, none = range(len(binding.names), len(arguments))

        def present(*places: int | None) -> list[int]:
            return [i for i in places if i is not None and arguments[i] is not None]

        self.operands = itemgetter(*(none if i is None else i for i in operands))
        self._settings = itemgetter(*(none if i is None else i for i in settings))
        self._operator = binding.operator
        self._common = itemgetter(*common)
        self.values = itemgetter(record, *present(*settings, *common))
        tensors = present(*operands, out, scratch)
        # Fewer than two would not come as a tuple, and the checks refuse such a call anyway.
        self.tensors = itemgetter(*tensors) if len(tensors) > 1 else lambda _: ()

    def check(
        self,
        arguments: tuple[Any, ...],
        out: Any,
        plan: Any,
        scratch: Any,
        earlier: _Prepared | None = None,
    ) -> _Prepared:
        given = tuple.__new__(Operands, self.operands(arguments))
        settings = self._settings(arguments)
        problem = earlier and self._operator.resize(earlier.problem, given, settings)
        problem = problem or self._operator.check(given, settings)
        if earlier and (resized := earlier.resized(problem, given, out, scratch)):
            return resized
        return _Prepared(problem, given, out, self._common(arguments), plan, scratch)


def prepare(
    binding: Binding,
    arguments: tuple[Any, ...],
    out: Tensor | None,
    plan: Plan | None,
    scratch: Tensor | None,
) -> tuple[_Prepared, Operands, list[int]]:
    """Checks a call, and gives what `_Prepared.run` takes.

    Besides the operator's rows, `binding` names `out` and `COMMON`.
    """
    # A plan counts by its record, so that one entry serves it on any buffer.
    arguments += (scratch, None if plan is None else plan.to_json(), None)
    # The types also tell 1 from True and 1.0, which compare equal but are not all valid.
    types = (binding, *map(type, arguments))
    form = _forms.get(types)
    if form is None:
        if len(_forms) >= _MOST_FORMS:
            forget_signatures()
        form = _forms[types] = _Form(binding, arguments)
    plain = (form, form.values(arguments), environment_fingerprint())
    tensors = form.tensors(arguments)
    prepared, addresses = _signatures.get(plain, tensors, form.check, arguments, out, plan, scratch)
    given = tuple.__new__(Operands, form.operands(arguments))
    if prepared.overlaps is not None and tuple(addresses) not in prepared.overlaps.passed:
        prepared.overlaps.refuse(tensors, addresses)
    return prepared, given, addresses


@cache
def _by_name(operator: Operator) -> tuple[Binding, dict[str, Any]]:
    defaults = operator.defaults | dict.fromkeys(("out", *COMMON)) | {"return_lse": False}
    return Binding(operator, list(defaults)), defaults


def rehearse(operator: Operator, arguments: dict[str, Any]) -> tuple[Problem, Operands]:
    """Checks and plans a call that has no plan, and launches nothing."""
    binding, defaults = _by_name(operator)
    named = defaults | arguments
    prepared, given, _ = prepare(binding, tuple(named.values()), named["out"], None, None)
    return prepared.problem, given
