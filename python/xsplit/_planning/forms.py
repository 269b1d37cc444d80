"""Picks the form of a native kernel that suits a launch."""

from .._problem.problem import Problem
from .._spec import abi, forms
from .._spec.forms import Form
from .layout import Layout, Route
from .rules import Balanced, StepTable

_PARTIAL_TILES = 2  # that end a request: one of each list
_RARE_FEATURES = frozenset(forms.RARE_OPERANDS + forms.RARE_SCALARS)
_RARE_FLAGS, _FP4_FLAGS = abi.flag_bits(*forms.RARE_FLAGS), abi.flag_bits(*forms.FP4_FLAGS)


def is_rare(problem: Problem, flags: int) -> bool:
    """Such a call takes the general form, whatever its sizes."""
    return bool(flags & _RARE_FLAGS or problem.features & _RARE_FEATURES)


def form_for(problem: Problem, layout: Layout, route: Route, flags: int) -> Form:
    """For a call that is not rare. A kernel that lacks the form runs in the general one."""
    kernel, schedule = route.kernel, route.schedule
    tiles = (problem.max_keys + problem.max_extra_keys) // kernel.tile + _PARTIAL_TILES + kernel.gap
    if (problem.batch + problem.tokens) * tiles >= forms.LONG_LINE or type(schedule) is StepTable:
        return Form.GENERAL
    if layout.groups:
        if route is layout.groups.route:
            return Form.GROUPED
        return Form.GENERAL if route.pass_tokens else Form.PRIVATE
    if route.pass_tokens:
        return Form.PASSES
    if kernel.spread_bytes or not (layout.split_limit == 1 or type(schedule) is Balanced):
        return Form.FIXED
    return Form.FP4 if flags & _FP4_FLAGS else Form.PLAIN
