"""Folding: a kernel spreads a split's tiles over blocks, and a finisher adds them up in order.

A variant opts in with a `Folding` record. Nothing here applies to one without.
"""

from bisect import bisect_left
from collections.abc import Sequence
from math import gcd

from .._problem.problem import Problem
from .._problem.shapes import Shape, SparseShape
from .._spec.targets import Costs
from .._spec.variants.variant import Folding, Variant
from .kernels import Kernel, resident_teams, row_tiles
from .rules import Positional, Schedule, SplitConfig, ceil_div
from .schedule import most_tiles

_SPREAD_BYTES = 48 << 20  # of scratch, for the results of spread tiles


def prefer_folding(kernels: Sequence[Kernel]) -> tuple[Kernel, ...]:
    """The plain kernels, each replaced by the folding one of its height if there is one."""
    folding = {kernel.rows: kernel for kernel in kernels if kernel.folds}
    return tuple(folding.get(kernel.rows, kernel) for kernel in kernels if not kernel.folds)


def folded_chunk(shape: Shape, kernel: Kernel) -> int:
    """A small batch spreads its tiles, so only the balance of a large one limits the chunk."""
    return 512 if isinstance(shape, SparseShape) else 2048 if kernel.rows <= 16 else 4096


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

    def loses(line: int) -> bool:
        # A wide table does not make longer splits likely, but a long line does.
        longest = max(first_split, line / (problem.batch * schedule.max_chunks))
        cost = costs.finisher_keys / kernel.tile + kernel.spread_cost * line / teams
        return longest < ceil_div(line, teams) + cost

    addressable = problem.batch * most_tiles(problem, kernel.tile)
    room = most_spread_tiles(kernel) // row_tiles(kernel, problem.shape, problem.max_q_len)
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
        # A stride with no factor of the batch deals a long request's splits to many blocks.
        down = next(n for n in range(resident, 0, -1) if gcd(n, problem.batch) == 1)
    return across, down
