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

from .._errors import ArgumentError, BackendError
from .._planning.choices import environment_fingerprint, resolve_options, wants_value_checks
from .._planning.launch import Launch, launch_for
from .._planning.plan import Plan, check_options
from .._planning.scalars import fixed_fields
from .._problem.arguments import Binding, Operator
from .._problem.call_checks.values import check_values
from .._problem.checks.overlap import Footprint, overlap
from .._problem.checks.scalars import boolean
from .._problem.checks.tensors import check_plain, check_writable, is_aligned, tensor
from .._problem.problem import Operands, Problem
from .._spec.operators import OPERANDS, Holds, argument_name
from . import trace
from .backends.base import Backend
from .call_cache import SignatureCache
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


def _spell_tensors(operator: str) -> list[str]:
    inputs = [f"the input {argument_name(operator, name)}" for name in Operands._fields]
    return [*inputs, "out", "the plan's scratch"]


def _batch_axes(given: Operands, out: Tensor | None, scratch: Tensor | None) -> list[int]:
    """For each tensor of a call, how many of its first axes have sizes of the batch."""
    query_axes = given.q.dim() - 2
    counts = [
        query_axes if row.holds is Holds.QUERIES else own.dim() * row.has_batch_sizes
        for row, own in zip(OPERANDS, given, strict=True)
        if own is not None
    ]
    return counts + [query_axes] * (out is not None) + [0] * (scratch is not None)


class _Overlaps:
    """Keeps what a call writes apart from its other tensors."""

    def __init__(
        self, operator: str, given: Operands, out: Tensor | None, scratch: Tensor | None
    ) -> None:
        tensors = (*given, out, scratch)
        self._operator = operator
        self._places = [place for place, t in enumerate(tensors) if t is not None]
        self._footprints = prints = [Footprint.of(t) for t in tensors if t is not None]
        first_written = len(prints) - (out is not None) - (scratch is not None)
        # Two tensors, and the distances from one to the other between which their spans meet.
        self._pairs = [
            (written, other, -prints[other].span, prints[written].span)
            for written in range(first_written, len(prints))
            for other in range(written)
        ]

    # An engine passes the same addresses at every step, one set for each layer.
    @lru_cache(maxsize=4096)  # noqa: B019
    def refuse(self, *addresses: int) -> None:
        for written, other, low, high in self._pairs:
            distance = addresses[other] - addresses[written]
            if low < distance < high and overlap(
                self._footprints[written], self._footprints[other], distance
            ):
                names = [_spell_tensors(self._operator)[self._places[i]] for i in (written, other)]
                raise ArgumentError(f"{names[0]} overlaps {names[1]}; pass separate memory")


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
        self._options = resolve_options(*options) if plan is None else None
        if plan is not None:
            check_options(plan, *options)
        if scratch is not None:
            check_plain("scratch", scratch)
            plan = plan.with_scratch(scratch)  # checks the buffer as it is now
        self._fixed = fixed_fields(problem, given)
        self._take_sizes(problem, given, out, plan, scratch)
        self.batch_axes = _batch_axes(given, out, scratch)

    def resized(self, problem: Problem, given: Operands, out: Any, plan: Any, scratch: Any) -> Self:
        """For a call that differs from this one only in the sizes of its batch."""
        made = object.__new__(type(self))
        vars(made).update(vars(self))
        made._take_sizes(problem, given, out, plan, scratch)
        return made

    def _take_sizes(
        self, problem: Problem, given: Operands, out: Any, plan: Any, scratch: Any
    ) -> None:
        self.problem, options = problem, self._options
        self.out_shape = (*given.q.shape[:-1], problem.shape.value_dim)
        if out is not None:
            tensor("out", out, [problem.shape.dtype], problem.device, self.out_shape)
            check_writable("out", out)
        if options:
            plan = unbounded_plan(problem.shape, problem.device, options, problem.features)
        backend, self.plan = replay(plan, problem)
        self.overlaps = None
        if out is not None or scratch is not None:
            self.overlaps = _Overlaps(problem.shape.operator, given, out, scratch)
        # Kernels move q and out in 16-byte pieces, so odd views of them go through a copy.
        self.copies_q = not is_aligned(given.q)
        self.stages_out = out is not None and not is_aligned(out)
        self.launch: Launch | None = None
        if problem.tokens and problem.batch:
            try:
                self._bind(backend, given, out)
            except BackendError as error:
                # Triton compiles most kernels only now, so it can fail after dispatch chose it.
                if options is None or options.backend:
                    raise
                on_torch = fall_back(plan, problem.device, options, error)
                backend, self.plan = replay(on_torch, problem)
                self._bind(backend, given, out)
            # A plan's scratch has no room set aside for prefixes, which most calls do not pass.
            has_groups = self.launch and self.launch.layout.groups and scratch is not None
            self.outgrows_scratch = has_groups and scratch.nbytes < self.scratch_bytes

    def _bind(self, backend: Backend, given: Operands, out: Tensor | None) -> None:
        problem, buffers = self.problem, self._buffers(given, out)
        self.launch = launch_for(self.plan, backend.target, problem, *buffers, self._fixed)
        self.scratch_bytes = self.launch.scratch.size
        self.runner = backend.prepare(problem, self.launch, given)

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
        given, settings = Operands._make(self.operands(arguments)), self._settings(arguments)
        if earlier:
            problem = self._operator.resize(earlier.problem, given, settings)
            return earlier.resized(problem, given, out, plan, scratch)
        problem = self._operator.check(given, settings)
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
    if prepared.overlaps:
        prepared.overlaps.refuse(*addresses)
    return prepared, tuple.__new__(Operands, form.operands(arguments)), addresses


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
