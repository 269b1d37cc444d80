"""Makes plans for the devices that are present, and finds the backend that a plan names."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError, ArgumentTypeError, BackendError
from .._planning.choices import NumSplits, Options, resolve_options
from .._planning.kernels import Kernel
from .._planning.plan import Plan, bands_of, check_fits, check_scratch_device, make_plan, on_bands
from .._planning.stored import Choices
from .._problem.checks.scalars import MAX_KEYS, MAX_ROWS, integer
from .._problem.checks.tensors import indexed_device
from .._problem.problem import Problem
from .._problem.shapes import Shape
from . import dispatch, drivers
from .backends.base import Backend

_MOST_REMEMBERED = 1024
_narrowings: dict[tuple[Any, ...], tuple[Backend, Plan]] = {}


def forget_plans() -> None:
    _narrowings.clear()
    unbounded_plan.cache_clear()


def resolve(
    shape: Shape,
    device: torch.device,
    options: Options,
    max_rows: int,
    max_seq_len: int | None,
    features: frozenset[str] = frozenset(),
) -> Plan:
    backend, kernels, passed_over = dispatch.choose(shape, device, options.backend, features)
    dispatch.warn_once(backend.name, passed_over)
    facts = drivers.facts_for(device)
    policy, rule = options.policy, options.rule
    return make_plan(
        Choices(shape, facts, backend.name, policy, rule, max_rows, max_seq_len), kernels
    )


@lru_cache(_MOST_REMEMBERED)
def unbounded_plan(
    shape: Shape, device: torch.device, options: Options, features: frozenset[str]
) -> Plan:
    """For the calls that bring none."""
    return resolve(shape, device, options, MAX_ROWS, None, features).with_scratch(None)


def fall_back(failed: Plan, device: torch.device, options: Options, why: BackendError) -> Plan:
    """The torch backend's plan, for a call whose kernel did not load on the one dispatch chose."""
    dispatch.warn_once("torch", (f"backend {failed.backend!r} cannot serve this: {why}",))
    on_torch = options._replace(backend="torch")
    return resolve(failed.shape, device, on_torch, failed.max_rows, failed.max_seq_len)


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
    check_scratch_device(made, where)
    return made


def replay(plan: Plan, problem: Problem) -> tuple[Backend, Plan]:
    """A plan's backend, once it is certain to run `problem` as planned, and the plan narrowed."""
    check_fits(plan, problem)
    # The call's sizes have no more say than in which bands its requests can be.
    bands = [band.first_q_len for band in bands_of(plan, problem)]
    key = plan.to_json(), problem.device, problem.features, *bands
    found = _narrowings.get(key)
    if found is None:
        if len(_narrowings) >= _MOST_REMEMBERED:
            _narrowings.clear()
        backend = _backend_of(plan, problem)
        found = _narrowings[key] = backend, _narrowed(plan, backend, problem)
    return found


def _backend_of(plan: Plan, problem: Problem) -> Backend:
    facts = drivers.facts_for(problem.device)
    if facts != plan.device:
        raise ArgumentError(f"plan is for {plan.device}, but the tensors are on {facts}")
    backend, kernels, _ = dispatch.choose(plan.shape, problem.device, plan.backend)
    if missing := [kernel for kernel in plan.kernels if kernel not in kernels]:
        raise BackendError(
            f"the plan has {missing[0]}, which backend {plan.backend!r} does not have here; "
            "make a new plan"
        )
    return backend


def _narrowed(plan: Plan, backend: Backend, problem: Problem) -> Plan:
    """`plan` with no scratch, and with only the kernels that honour the call's features."""

    def honouring(kernels: Sequence[Kernel]) -> Sequence[Kernel]:
        return dispatch.honouring(backend, plan.shape, tuple(kernels), problem.features)

    try:
        # Band by band, since an invariant plan promises a request the bits of its band's family.
        bands = [b._replace(kernels=honouring(b.kernels)) for b in bands_of(plan, problem)]
    except BackendError as error:
        raise BackendError(
            f"the plan's backend {plan.backend!r} cannot serve this: {error}; "
            "make a plan for another backend, or call without one"
        ) from None
    return on_bands(plan, bands)
