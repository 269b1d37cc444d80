"""Plans: a backend, a schedule and a capacity, resolved once."""

import warnings
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._errors import (
    ArgumentError,
    ArgumentTypeError,
    BackendError,
    CapacityError,
    StalePlanWarning,
)
from .._problem.checks.scalars import MAX_KEYS, choice
from .._problem.checks.tensors import ALIGNMENT
from .._problem.problem import Problem
from .._problem.shapes import Shape
from .._spec.targets import Costs, DeviceFacts
from . import stored
from .choices import BACKENDS, chunk_rule
from .grid import Assignment, Grids, Layer
from .groups import with_groups
from .kernels import Kernel, choose_kernel, resident_teams, row_tiles, split_kernels, target_of
from .layout import Layout
from .policies import POLICIES, Band, bands_for, kernels_for, schedule_for
from .rules import ChunkRule, Schedule
from .scratch import scratch_bound
from .teams import has_even_queries

_MOST_GRIDS = 256


@dataclass(frozen=True)
class Plan:
    """What `xsplit.plan` resolved. A call takes its kernel and grid from this and its own sizes."""

    shape: Shape
    device: DeviceFacts
    backend: str
    policy: str
    schedule: Schedule
    kernels: tuple[Kernel, ...]  # a call takes the one that fits its queries
    max_rows: int
    max_seq_len: int | None
    scratch: Tensor | None = field(default=None, compare=False, repr=False)
    own_rule: bool = False  # the schedule is the user's, and not the policy's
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
        rules = [(kernel, band.schedule) for band in self._bands for kernel in band.kernels]
        return scratch_bound(self.shape, rules, self.max_rows, self.max_seq_len or MAX_KEYS)

    @cached_property
    def _bands(self) -> list[Band]:
        return bands_for(self.policy, self.shape, self.kernels, self.schedule, self.own_rule)

    @cached_property
    def _costs(self) -> Costs:
        return target_of(self.device).costs

    @cached_property
    def _known_grids(self) -> dict[tuple[int, bool, bool], Grids]:
        return {}

    @property
    def kernel(self) -> str:
        """The kernel that serves one query a request."""
        return self._kernel_for(1).name

    @property
    def grid(self) -> tuple[int, int]:
        """The blocks of a team, and the teams that fill the device, at one query a request."""
        kernel = self._kernel_for(1)
        blocks = self.shape.kv_heads * row_tiles(kernel, self.shape)
        return blocks, resident_teams(kernel, self.shape)

    def with_scratch(self, scratch: Tensor | None) -> "Plan":
        """This plan on a caller's buffer. Calls on the result must not overlap."""
        made, record = object.__new__(type(self)), self.to_json()
        vars(made).update(vars(self), scratch=scratch, _json=record)  # with what it has worked out
        made.__post_init__()
        return made

    def to_json(self) -> str:
        """The record, without the scratch buffer."""
        return self._json or stored.dump(self._choices(), self._tuning())

    @classmethod
    def from_json(cls, text: str, *, exact: bool = False) -> "Plan":
        """Opens on any machine, and keeps what the user chose.

        Where this release tunes that otherwise it warns, or with `exact` raises BackendError.
        """
        choices, tuning = stored.load(text)
        try:
            made = make_plan(choices, split_kernels(choices.backend, choices.device, choices.shape))
        except (BackendError, ValueError) as error:
            raise ArgumentError(
                f"this is not a usable plan: backend {choices.backend!r} cannot serve it: {error}"
            ) from error
        if changes := "; ".join(stored.differences(tuning, made._tuning())):
            if exact:
                raise BackendError(f"this xsplit does not run the plan as recorded: {changes}")
            warnings.warn(
                f"the stored plan was tuned anew for this xsplit ({changes}); "
                "store its to_json() to open it without this warning",
                StalePlanWarning,
                stacklevel=2,
            )
        return made.with_scratch(None)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the stored form, so it opens in later releases as that does."""
        return {"_json": self.to_json(), "scratch": self.scratch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not state.get("_json"):
            # The first release pickled every field, and no record after `dataclasses.replace`.
            vars(self).update(state)
            state["_json"] = stored.as_version_2(self.to_json())
        made, scratch = self.from_json(state["_json"]), state["scratch"]
        if scratch is not None and scratch.nbytes < made.scratch_bytes:
            # Unpickling made this buffer, and its contents never matter.
            scratch = scratch.new_empty(made.scratch_bytes, dtype=torch.uint8)
        vars(self).clear()
        vars(self).update(vars(made.with_scratch(scratch)))

    def _choices(self) -> stored.Choices:
        rule = self.schedule if self.own_rule and isinstance(self.schedule, ChunkRule) else None
        return stored.Choices(
            self.shape,
            self.device,
            self.backend,
            self.policy,
            rule,
            self.max_rows,
            self.max_seq_len,
        )

    def _tuning(self) -> stored.Tuning:
        kernels = [asdict(kernel) for kernel in self.kernels]
        return stored.Tuning(
            self.schedule.label, self.kernel, kernels, list(self.grid), self.scratch_bytes
        )

    def _kernel_for(self, q_len: int) -> Kernel:
        band = next(band for band in reversed(self._bands) if band.first_q_len <= q_len)
        return choose_kernel(band.kernels, self.shape, q_len)


def make_plan(choices: stored.Choices, kernels: tuple[Kernel, ...]) -> Plan:
    """This release's tuning for what the user chose, from all of the backend's `kernels`."""
    shape, device, backend, policy, rule, max_rows, max_seq_len = choices
    kernels = kernels_for(policy, rule, kernels)
    schedule = rule or schedule_for(policy, shape, kernels)
    return Plan(
        shape,
        device,
        backend,
        policy,
        schedule,
        kernels,
        max_rows,
        max_seq_len,
        own_rule=bool(rule),
    )


def check_scratch_device(plan: Plan, device: torch.device) -> None:
    if plan.scratch is not None and plan.scratch.device != device:
        raise ArgumentError(f"scratch is on {plan.scratch.device}; it must be on {device}")


def check_options(plan: Any, policy: Any, num_splits: Any, backend: Any) -> None:
    if not isinstance(plan, Plan):
        raise ArgumentTypeError(f"plan must come from xsplit.plan, got {type(plan).__name__}")
    if policy is None and num_splits is None and backend is None:
        return
    given = {
        "policy": (policy is None or choice("policy", policy, POLICIES), plan.policy),
        "backend": (backend is None or choice("backend", backend, BACKENDS), plan.backend),
        "num_splits": (num_splits is None or chunk_rule(num_splits).label, plan.schedule.label),
    }
    for name, (asked, planned) in given.items():
        if asked not in (True, planned):
            raise ArgumentError(f"{name}={asked!r} contradicts the plan, which has {planned!r}")


def check_capacity(plan: Plan, problem: Problem) -> None:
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


def check_fits(plan: Plan, problem: Problem) -> None:
    if problem.shape != plan.shape:
        raise ArgumentError(f"plan is for {plan.shape}, but this call has {problem.shape}")
    check_capacity(plan, problem)
    if "prefixes" in problem.features and plan.policy != "tuned":
        raise ArgumentError(
            f"prefixes lets the batch change a request's bits, which policy {plan.policy!r} "
            "promises that it does not; leave it out, or use policy 'tuned'"
        )
    check_scratch_device(plan, problem.device)


def bands_of(plan: Plan, problem: Problem) -> list[Band]:
    """Those that a request of the call can be in."""
    bands = [band for band in plan._bands if band.first_q_len <= problem.max_q_len]
    return bands if problem.ragged else bands[-1:]


def on_bands(plan: Plan, bands: list[Band]) -> Plan:
    """`plan` with no scratch, for one call. Its bands stay, whatever kernels they have lost."""
    made = replace(plan, kernels=tuple(k for band in bands for k in band.kernels), scratch=None)
    vars(made)["_bands"] = bands
    return made


def _grids(plan: Plan, problem: Problem, even_queries: bool) -> Grids:
    assignments, end = [], problem.max_q_len + 1
    for first, kernels, schedule in reversed(bands_of(plan, problem)):
        kernel = choose_kernel(kernels, plan.shape, end - 1)
        assignments.append(Assignment(kernel, schedule, range(first, end)))
        end = first
    layer = Layer(plan.shape, plan.kernels, plan.schedule, plan._costs, plan.backend)
    return Grids(layer, assignments[::-1], even_queries)


def layout_for(plan: Plan, problem: Problem) -> Layout:
    known, even_queries = plan._known_grids, has_even_queries(problem)
    kind = problem.max_q_len, problem.ragged, even_queries
    if (grids := known.get(kind)) is None:
        if len(known) >= _MOST_GRIDS:
            known.clear()
        grids = known[kind] = _grids(plan, problem, even_queries)
    layout = grids.lay_out(problem)
    if "prefixes" not in problem.features:
        return layout
    return with_groups(problem, plan.kernels, plan.schedule, layout, plan._costs)
