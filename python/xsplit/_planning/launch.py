"""A launch: all that one call submits to the GPU, as plain data."""

from typing import NamedTuple

from torch import Tensor

from .._problem.problem import Operands, Problem
from .._spec import abi
from .._spec.targets import Target
from .._spec.variants import triton
from .._spec.variants.variant import Variant
from .folding import finisher_grid
from .grid import Layout
from .kernels import native_variants, split_variants
from .merge import native_merge, triton_merge
from .plan import Plan, layout_for
from .scalars import scalar_fields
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
    layout: Layout  # of the split kernel


def _adapted(variant: Variant, operands: Operands, fields: abi.Scalars) -> Variant:
    """Triton compiles in what a call needs and most do not."""
    flags = {name for bit, name in enumerate(abi.FLAGS) if fields["flags"] >> bit & 1}  # type: ignore[operator]
    return triton.adapted(
        variant,
        unaligned="unaligned" in flags,
        fnuz="main_fnuz" in flags or "extra_fnuz" in flags,
        biased=operands.rel_bias is not None or operands.alibi_slopes is not None,
        tree=operands.draft_mask is not None,
    )


def _steps(
    plan: Plan, target: Target, problem: Problem, layout: Layout, operands: Operands, out: Tensor
) -> tuple[Step, ...]:
    """The split kernel, and the finisher and the merge where they are needed."""
    backend, sm_count, ways = plan.backend, plan.device.sm_count, layout.merge_ways
    serving = split_variants(backend, target, problem.shape)
    split = next(variant for variant in serving if variant.name == layout.kernel.name)
    if backend == "torch":
        return (Step(split, layout.grid, b""),)
    fields = scalar_fields(problem, layout, operands, out)
    kernels = [(_adapted(split, operands, fields) if backend == "triton" else split, layout.grid)]
    if split.folding and layout.spread_limit:
        finisher = native_variants(target)[split.folding.finisher]
        grid = finisher_grid(problem, split.folding, finisher, layout.split_limit, sm_count)
        kernels.append((finisher, grid))
    if layout.merges and backend == "triton":
        kernels.append(triton_merge(problem, layout.schedule, layout.teams, ways, target, sm_count))
    elif layout.merges:
        kernels.append(native_merge(problem, ways, target, sm_count))
    scalars = abi.pack_scalars(fields)
    return tuple(Step(variant, grid, scalars) for variant, grid in kernels)


def launch_for(
    plan: Plan, target: Target, problem: Problem, operands: Operands, out: Tensor
) -> Launch:
    """It serves all calls whose tensors have these shapes, strides, dtypes and alignment."""
    layout = layout_for(plan, problem)
    return Launch(_steps(plan, target, problem, layout, operands, out), layout.scratch, layout)
