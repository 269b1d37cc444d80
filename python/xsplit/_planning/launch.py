"""A launch: all that one call submits to the GPU, as plain data."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .._problem.problem import Operands, Problem
from .._spec import abi
from .._spec.targets import Target
from .._spec.variants import triton
from .._spec.variants.variant import Variant
from .folding import finisher_grid
from .kernels import native_variants, split_variants
from .layout import Layout
from .merge import native_merge, triton_merge
from .plan import Plan, layout_for
from .scalars import Fields, call_fields, grouped_fields, step_fields
from .scratch import Scratch


class Step(NamedTuple):
    """One kernel of any kind. Its arguments are the call's pointers, and then `scalars`."""

    variant: Variant
    grid: tuple[int, int]
    scalars: bytes

    @property
    def kernel(self) -> str:
        return self.variant.name


class Launch(NamedTuple):
    steps: tuple[Step, ...]  # in the order of the stream
    scratch: Scratch
    layout: Layout


def _adapted(variant: Variant, operands: Operands, fields: abi.Scalars) -> Variant:
    """Triton compiles in what a call needs and most do not."""
    flags = {name for bit, name in enumerate(abi.FLAGS) if fields["flags"] >> bit & 1}  # type: ignore[operator]
    return triton.adapted(
        variant,
        unaligned="unaligned" in flags,
        fnuz="main_fnuz" in flags or "extra_fnuz" in flags,
        biased=operands.rel_bias is not None or operands.alibi_slopes is not None,
        tree=operands.draft_mask is not None,
        grouped=fields["role"] == abi.Role.GROUPED,
    )


def _split_variant(plan: Plan, target: Target, name: str) -> Variant:
    if plan.backend == target.backend:
        return native_variants(target)[name]
    return next(v for v in split_variants(plan.backend, target, plan.shape) if v.name == name)


def _merge(
    plan: Plan, target: Target, problem: Problem, layout: Layout, tokens: range
) -> tuple[Variant, tuple[int, int]]:
    ways, sm_count = layout.merge_ways, plan.device.sm_count
    if plan.backend == "triton":
        return triton_merge(problem, plan.schedule, layout.tallest.teams, ways, target, sm_count)
    return native_merge(problem.shape, len(tokens), ways, target, sm_count, bool(layout.groups))


def _steps(
    plan: Plan, target: Target, problem: Problem, layout: Layout, operands: Operands, fields: Fields
) -> Iterator[Step]:
    """Any groups. Then in each round, every route's split kernel and finisher, and the merge."""
    if plan.backend == "torch":
        split = _split_variant(plan, target, layout.tallest.kernel.name)
        yield Step(split, layout.grid(layout.tallest), b"")
        return
    if groups := layout.groups:
        own_fields = {**fields, **grouped_fields(problem, layout, groups)}
        split = _split_variant(plan, target, groups.route.kernel.name)
        if plan.backend == "triton":
            split = _adapted(split, operands, own_fields)
        yield Step(split, layout.grid(groups.route), abi.pack_scalars(own_fields))
    for tokens in layout.rounds:
        for route in layout.routes:
            fields.update(step_fields(problem, layout, route, tokens))
            scalars = abi.pack_scalars(fields)
            split = _split_variant(plan, target, route.kernel.name)
            if plan.backend == "triton":
                split = _adapted(split, operands, fields)
            yield Step(split, layout.grid(route), scalars)
            if split.folding and route.spread_limit:
                finisher = native_variants(target)[split.folding.finisher]
                own = problem.having(max_q_len=route.team_tokens)
                sm_count = plan.device.sm_count
                grid = finisher_grid(own, split.folding, finisher, layout.split_limit, sm_count)
                yield Step(finisher, grid, scalars)
        if layout.merges:
            yield Step(*_merge(plan, target, problem, layout, tokens), scalars)


def launch_for(
    plan: Plan, target: Target, problem: Problem, operands: Operands, out: Tensor, fixed: Fields
) -> Launch:
    """It serves all calls whose tensors have these shapes, strides, dtypes and alignment.

    `fixed` comes from `fixed_fields`.
    """
    layout = layout_for(plan, problem)
    fields = fixed | call_fields(problem, layout, operands, out)
    return Launch(
        tuple(_steps(plan, target, problem, layout, operands, fields)), layout.scratch, layout
    )
