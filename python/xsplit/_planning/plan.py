"""Plans: a backend, a schedule and a capacity, resolved once."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError, BackendError, CapacityError
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, choice, integer
from .._problem.checks.tensors import ALIGNMENT, indexed_device
from .._problem.problem import Problem
from .._problem.shapes import Shape
from .._runtime import dispatch as _dispatch
from .._runtime import drivers as _drivers
from .._runtime.backends.base import Backend
from .._spec.targets import DeviceFacts
from . import stored as _plan_json
from .choices import BACKENDS, NumSplits, Options, chunk_rule, resolve_options
from .grid import Kernel, Launch, choose_kernel, lay_out, resident_teams, scratch_bound
from .policies import POLICIES, kernels_for, schedule_for
from .rules import Schedule


@dataclass(frozen=True)
class Plan:
    """What `xsplit.plan` resolved. Calls follow this record and derive nothing anew."""

    shape: Shape
    device: DeviceFacts
    backend: str
    policy: str
    schedule: Schedule
    kernels: tuple[Kernel, ...]  # a call takes the one that fits its queries
    max_rows: int
    max_seq_len: int | None
    scratch: Tensor | None = field(default=None, compare=False, repr=False)
    # torch.compile cannot trace to_json(), but it can pass this on to the operator.
    _json: str = field(init=False, default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        scratch = self.scratch
        if scratch is None:
            return
        if not isinstance(scratch, Tensor):
            raise ArgumentTypeError(f"scratch must be a tensor, got {type(scratch).__name__}")
        if not scratch.is_contiguous() or scratch.data_ptr() % ALIGNMENT:
            raise ArgumentError(f"scratch must be contiguous and aligned to {ALIGNMENT} bytes")
        if scratch.nbytes < self.scratch_bytes:
            raise CapacityError(
                f"scratch has {scratch.nbytes} bytes, and this plan needs {self.scratch_bytes}"
            )

    @cached_property
    def scratch_bytes(self) -> int:
        """The most scratch that any call on this plan uses."""
        keys = self.max_seq_len or MAX_KEYS
        return scratch_bound(self.shape, self.kernels, self.schedule, self.max_rows, keys)

    @property
    def kernel(self) -> str:
        """The kernel that serves one query a request."""
        return self._kernel_for(1).name

    @property
    def grid(self) -> tuple[int, int]:
        """The blocks of a team, and the teams that fill the device, at one query a request."""
        kernel = self._kernel_for(1)
        row_tiles = -(-self.shape.q_heads // (self.shape.kv_heads * kernel.rows))
        return self.shape.kv_heads * row_tiles, resident_teams(kernel, self.shape)

    def with_scratch(self, scratch: Tensor | None) -> "Plan":
        """This plan on a caller's buffer. Calls on the result must not overlap."""
        made = replace(self, scratch=scratch)
        object.__setattr__(made, "_json", self.to_json())
        return made

    def to_json(self) -> str:
        """The record, without the scratch buffer."""
        return self._json or _plan_json.dump(self)

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """Opens on any machine. A call raises if it would not run as the record says."""
        return _plan_json.load(cls, text)

    def _kernel_for(self, q_len: int) -> Kernel:
        return choose_kernel(self.kernels, self.shape, q_len, invariant=self.policy != "tuned")


def resolve(
    shape: Shape, device: torch.device, options: Options, max_rows: int, max_seq_len: int | None
) -> Plan:
    backend, kernels, passed_over = _dispatch.choose(shape, device, options.backend)
    _dispatch.warn_once(backend.name, passed_over)
    kernels = kernels_for(options.policy, options.rule, kernels)
    schedule = options.rule or schedule_for(options.policy, shape, kernels)
    facts = _drivers.facts_for(device)
    return Plan(
        shape, facts, backend.name, options.policy, schedule, kernels, max_rows, max_seq_len
    )


def plan(
    shape: Shape,
    *,
    max_rows: int,
    max_seq_len: int | None = None,
    device: torch.device | str | int | None = None,
    policy: str | None = None,
    num_splits: NumSplits | None = None,
    backend: str | None = None,
    scratch: Tensor | None = None,
) -> Plan:
    """Resolve how calls of `shape` run, for up to `max_rows` query tokens a call.

    An engine passes `max_rows = max_seqs * (1 + draft_tokens)`. `max_seq_len` bounds what a block
    table may address. `device` defaults to that of `scratch`, else the current GPU, else the CPU.
    """
    if not isinstance(shape, Shape):
        raise ArgumentTypeError(f"shape must be a GqaShape, MlaShape or SparseShape, got {shape!r}")
    max_rows = integer("max_rows", max_rows, 1, MAX_ROWS)
    if max_seq_len is not None:
        max_seq_len = integer("max_seq_len", max_seq_len, 1, MAX_KEYS)
    if device is None and isinstance(scratch, Tensor):
        device = scratch.device
    where = indexed_device(device)
    options = resolve_options(policy, num_splits, backend)
    made = resolve(shape, where, options, max_rows, max_seq_len).with_scratch(scratch)
    _check_scratch_device(made, where)
    return made


def _check_scratch_device(plan: Plan, device: torch.device) -> None:
    if plan.scratch is not None and plan.scratch.device != device:
        raise ArgumentError(f"scratch is on {plan.scratch.device}; it must be on {device}")


def check_options(plan: Any, policy: Any, num_splits: Any, backend: Any) -> None:
    if not isinstance(plan, Plan):
        raise ArgumentTypeError(f"plan must come from xsplit.plan, got {type(plan).__name__}")
    given = {
        "policy": (policy is None or choice("policy", policy, POLICIES), plan.policy),
        "backend": (backend is None or choice("backend", backend, BACKENDS), plan.backend),
        "num_splits": (num_splits is None or chunk_rule(num_splits).label, plan.schedule.label),
    }
    for name, (asked, planned) in given.items():
        if asked not in (True, planned):
            raise ArgumentError(f"{name}={asked!r} contradicts the plan, which has {planned!r}")


def _check_fits(plan: Plan, problem: Problem) -> None:
    if problem.shape != plan.shape:
        raise ArgumentError(f"plan is for {plan.shape}, but this call has {problem.shape}")
    if problem.tokens > plan.max_rows:
        raise CapacityError(
            f"this call has {problem.tokens} query rows, but the plan has max_rows="
            f"{plan.max_rows}; plan with max_rows={problem.tokens} or more"
        )
    keys = problem.max_keys + problem.max_extra_keys
    if plan.max_seq_len is not None and keys > plan.max_seq_len:
        raise CapacityError(
            f"this call can address {keys} tokens a request, but the plan has max_seq_len="
            f"{plan.max_seq_len}; plan with max_seq_len={keys} or more, or without one"
        )
    _check_scratch_device(plan, problem.device)


def launch_for(plan: Plan, problem: Problem) -> Launch:
    return lay_out(problem, plan.kernels, plan._kernel_for(problem.max_q_len), plan.schedule)


def replay(plan: Plan, problem: Problem) -> Backend:
    """The backend that a plan names, once it is certain to run `problem` as recorded."""
    _check_fits(plan, problem)
    facts = _drivers.facts_for(problem.device)
    if facts != plan.device:
        raise ArgumentError(f"plan is for {plan.device}, but the tensors are on {facts}")
    backend, kernels, _ = _dispatch.choose(plan.shape, problem.device, plan.backend)
    if missing := [kernel for kernel in plan.kernels if kernel not in kernels]:
        raise BackendError(
            f"the plan records {missing[0]}, which backend {plan.backend!r} does not have here; "
            "make a new plan"
        )
    if plan._json and (differs := _plan_json.difference(plan)):
        raise BackendError(f"the plan records {differs}; make a new plan")
    return backend
