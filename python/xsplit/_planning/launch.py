"""A launch: all that one call submits to the GPU, as plain data."""

from dataclasses import dataclass

from torch import Tensor

from .._problem.problem import Operands, Problem
from .._spec import abi
from .._spec.forms import Form
from .._spec.targets import Target
from .._spec.variants import triton
from .._spec.variants.variant import Variant
from .folding import finisher_grid
from .forms import form_for, is_rare
from .kernels import native_variants, split_variants
from .layout import Layout, Route
from .merge import NativeMerges, triton_merge
from .plan import Plan, layout_for
from .scalars import fill_grouped, fill_operands, fill_step, fixed_fields, row_fields
from .scratch import Scratch


@dataclass(slots=True)
class Step:
    """One kernel of any kind. Its arguments are the call's pointers, and then `scalars`."""

    variant: Variant
    grid: tuple[int, int]
    scalars: bytes

    @property
    def kernel(self) -> str:
        return self.variant.name


@dataclass(slots=True)
class Launch:
    steps: tuple[Step, ...]  # in the order of the stream
    layout: Layout

    @property
    def scratch(self) -> Scratch:
        return self.layout.scratch


class Launches:
    """Those of the calls that differ from one only in their data and in the sizes of their batch.

    `max_q_len` must stay, and the strides of q and out.
    """

    def __init__(
        self, plan: Plan, target: Target, problem: Problem, operands: Operands, out: Tensor
    ) -> None:
        self._plan, self._target = plan, target
        fixed = fixed_fields(problem, operands) | row_fields(operands.q, out)
        self._packer, self._flags = abi.ScalarPacker(fixed), fixed["flags"]
        self._is_rare = is_rare(problem, self._flags)
        self._native = native_variants(target)
        self._merges = NativeMerges(plan.shape, target, plan.device.sm_count)
        self._splits = {v.name: v for v in split_variants(plan.backend, target, plan.shape)}

    def launch(self, problem: Problem, operands: Operands) -> Launch:
        """Any groups. Then in each round, each route's split kernel and finisher, and the merge."""
        layout, steps = layout_for(self._plan, problem), []
        if self._plan.backend == "torch":
            split = self._splits[layout.tallest.kernel.name]
            return Launch((Step(split, layout.grid(layout.tallest), b""),), layout)
        fields, pack = self._packer.blank.copy(), self._packer.pack
        fill_operands(fields, operands)
        if groups := layout.groups:
            split = self._split(problem, layout, groups.route, operands)
            fill_grouped(fields, problem, layout, groups)
            steps.append(Step(split, layout.grid(groups.route), pack(fields)))
        for tokens in layout.rounds:
            for route in layout.routes:
                split = self._split(problem, layout, route, operands)
                fill_step(fields, problem, layout, route, tokens)
                scalars = pack(fields)
                steps.append(Step(split, layout.grid(route), scalars))
                if route.spread_limit:
                    steps.append(Step(*self._finisher(problem, route, split), scalars))
            if layout.merges:
                steps.append(Step(*self._merge(problem, layout, len(tokens)), scalars))
        return Launch(tuple(steps), layout)

    def _split(self, problem: Problem, layout: Layout, route: Route, operands: Operands) -> Variant:
        variant = self._splits[route.kernel.name]
        if variant.backend == "triton":
            grouped = layout.groups is not None and route is layout.groups.route
            return self._adapted(variant, operands, grouped)
        if self._is_rare:
            return variant
        return self._in_form(variant, form_for(problem, layout, route, self._flags))

    def _in_form(self, variant: Variant, form: Form) -> Variant:
        return self._native.get(variant.name_in(form), variant)

    def _adapted(self, variant: Variant, operands: Operands, grouped: bool) -> Variant:
        """Triton compiles in what a call needs and most do not."""
        return triton.adapted(
            variant,
            unaligned=bool(self._flags & abi.flag_bits("unaligned")),
            fnuz=bool(self._flags & abi.flag_bits("main_fnuz", "extra_fnuz")),
            biased=operands.rel_bias is not None or operands.alibi_slopes is not None,
            tree=operands.draft_mask is not None,
            grouped=grouped,
        )

    def _finisher(
        self, problem: Problem, route: Route, split: Variant
    ) -> tuple[Variant, tuple[int, int]]:
        assert split.folding
        finisher = self._in_form(self._native[split.folding.finisher], split.form)
        sm_count = self._plan.device.sm_count
        return finisher, finisher_grid(problem, route, split.folding, finisher, sm_count)

    def _merge(
        self, problem: Problem, layout: Layout, tokens: int
    ) -> tuple[Variant, tuple[int, int]]:
        plan, ways = self._plan, layout.merge_ways
        if plan.backend == "triton":
            teams, sm_count = layout.tallest.teams, plan.device.sm_count
            return triton_merge(problem, plan.schedule, teams, ways, self._target, sm_count)
        return self._merges.choose(tokens, ways, layout.groups is not None)
