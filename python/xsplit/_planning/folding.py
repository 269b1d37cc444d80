"""Folding: a kernel spreads a split's tiles over blocks, and a finisher adds them up in order.

A variant opts in with a `Folding` record. Nothing here applies to one without.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import gcd

from .._problem.problem import Problem
from .._spec.targets import Costs
from .._spec.variants.variant import Folding, Variant
from .kernels import Kernel, resident_teams, row_tiles
from .rules import Positional, Schedule, SplitConfig, ceil_div
from .schedule import most_tiles

_SPREAD_BYTES = 48 << 20  # of scratch, for the results of spread tiles
_STRIDES_TRIED = 8
_FINISHED_ROWS = 6  # that an SM finishes in the time that a finisher takes to launch


def prefer_folding(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """The plain kernels, each replaced by the folding one of its height if there is one."""
    folding = {kernel.rows: kernel for kernel in kernels if kernel.folds}
    return tuple(folding.get(kernel.rows, kernel) for kernel in kernels if not kernel.folds)


def most_spread_tiles(kernel: Kernel) -> int:
    """How many tiles' results fit in scratch, of all row tiles together."""
    return _SPREAD_BYTES // kernel.spread_bytes


def spread_limit(problem: Problem, kernel: Kernel, schedule: Schedule, costs: Costs) -> int:
    """Spreading pays while it saves the block with the longest split more than it costs."""
    if not kernel.folds:
        return 0
    assert isinstance(schedule, SplitConfig | Positional)
    teams = resident_teams(kernel, problem.shape, problem.max_q_len)
    lists = (problem.max_keys, problem.max_extra_keys)
    first_split = sum(ceil_div(min(keys, schedule.chunk_tokens), kernel.tile) for keys in lists)
    # A finisher takes the requests in turn, with more blocks for each the taller the kernel is.
    turns = problem.batch / teams * kernel.rows / _FINISHED_ROWS
    finishing = (1 + turns) * costs.finisher_keys / kernel.tile

    def loses(line: int) -> bool:
        # A wide table does not make longer splits likely, but a long line does.
        longest = max(first_split, line / (problem.batch * schedule.max_chunks))
        if not problem.lengths_known:
            longest += line / teams / 2  # among mixed lengths it may begin late in its share
        return longest < ceil_div(line, teams) + kernel.spread_cost * line / teams + finishing

    addressable = problem.batch * most_tiles(problem, kernel.tile)
    room = most_spread_tiles(kernel) // row_tiles(kernel, problem.shape, problem.max_q_len)
    room -= kernel.gap * problem.batch
    limit = bisect_left(range(1, min(addressable, room) + 1), True, key=loses)
    return limit if limit >= (addressable if problem.lengths_known else problem.batch) else 0


def finisher_grid(
    problem: Problem, folding: Folding, finisher: Variant, split_limit: int, sm_count: int
) -> tuple[int, int]:
    """Blocks over one request's output, and over splits; the kernel strides over the rest."""
    shape = problem.shape
    row_blocks = ceil_div(shape.q_heads * problem.max_q_len, finisher.rows)
    across = row_blocks * shape.value_dim // folding.finisher_dims
    resident = max(1, finisher.blocks_per_sm * sm_count // across)
    down = problem.batch * split_limit
    if down > resident:
        # A stride with few factors of the batch deals a long request's splits to many blocks.
        strides = range(resident, max(0, resident - _STRIDES_TRIED), -1)
        down = max(strides, key=lambda stride: stride * stride / gcd(stride, problem.batch))
    return across, down
