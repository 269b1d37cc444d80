"""Folding: a kernel spreads a split's tiles over blocks, and a finisher adds them up in order.

A variant opts in with a `Folding` record. Nothing here applies to one without.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import gcd

from .._problem.problem import Problem
from .._spec.abi import UNSPREAD_KEYS
from .._spec.targets import Costs
from .._spec.variants.variant import Folding, Variant
from .kernels import Kernel
from .layout import Route
from .rules import Positional, SplitConfig, ceil_div
from .scratch import most_spread_tiles

_LATE_START = 0.5  # of a share
_STRIDES_TRIED = 8
_FINISHED_ROWS = 6  # that an SM finishes in the time that a finisher takes to launch


def prefer_folding(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """The plain kernels, each replaced by the folding one of its height if there is one."""
    folding = {kernel.rows: kernel for kernel in kernels if kernel.folds}
    return tuple(folding.get(kernel.rows, kernel) for kernel in kernels if not kernel.folds)


def spread_room(route: Route, batch: int) -> tuple[int, int]:
    """The places that spread tiles can have, gaps included, and the bytes that each takes."""
    kernel = route.kernel
    return route.spread_limit + kernel.gap * batch, route.row_tiles * kernel.spread_bytes


def spread_limit(problem: Problem, route: Route, tiles: int, costs: Costs) -> int:
    """Spreading pays while it saves the block with the longest split more than it costs.

    `route` has the resident teams, and a request has up to `tiles`.
    """
    kernel, schedule, teams, batch = route.kernel, route.schedule, route.teams, problem.batch
    assert isinstance(schedule, SplitConfig | Positional)
    lists = (problem.max_keys, problem.max_extra_keys)
    first_split = sum(ceil_div(min(keys, schedule.chunk_tokens), kernel.tile) for keys in lists)
    # A finisher takes the requests in turn, with more blocks for each the taller the kernel is.
    turns = batch / teams * kernel.rows / _FINISHED_ROWS
    finishing = (1 + turns) * costs.finisher_keys / kernel.tile
    # Among mixed lengths the longest split may begin late in its share.
    cost = kernel.spread_cost - (0 if problem.lengths_known else _LATE_START)

    def loses(line: int) -> bool:
        # A wide table does not make longer splits likely, but a long line does.
        longest = max(first_split, line / (batch * schedule.max_chunks)) * (1 - kernel.finish_cost)
        return longest < -(-line // teams) + cost * line / teams + finishing

    addressable = batch * tiles
    room = most_spread_tiles(kernel) // route.row_tiles - kernel.gap * batch
    if tiles <= UNSPREAD_KEYS // kernel.tile:
        return 0
    if problem.lengths_known:
        return addressable if addressable <= room and not loses(addressable) else 0
    limit = bisect_left(range(1, min(addressable, room) + 1), True, key=loses)
    return limit if limit >= batch else 0


def finisher_grid(
    problem: Problem, route: Route, folding: Folding, finisher: Variant, sm_count: int
) -> tuple[int, int]:
    """Blocks over one request's output, and over splits; the kernel strides over the rest."""
    shape = problem.shape
    row_blocks = ceil_div(shape.q_heads * route.team_tokens, finisher.rows)
    across = row_blocks * shape.value_dim // folding.finisher_dims
    resident = max(1, finisher.blocks_per_sm * sm_count // across)
    if problem.batch * route.splits <= resident:
        return across, problem.batch * route.splits
    # A stride with few factors of the batch deals a long request's splits to many blocks.
    strides = range(resident, max(0, resident - _STRIDES_TRIED), -1)
    return across, max(strides, key=lambda stride: stride * stride / gcd(stride, problem.batch))
