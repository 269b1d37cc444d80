"""Picks the kernel and the teams of a "tuned" latent call, by the time that each would take.

A tall kernel is fastest on many keys. But it starts slowly, and each of its blocks leaves 128 KB
to merge, so few keys end sooner on several short ones. It applies to kernels that have a `Pace`.
"""

from collections.abc import Sequence
from math import inf, sqrt
from typing import NamedTuple, Self

from .._problem.problem import Problem
from .._problem.shapes import group_size
from .._spec.cache_formats import FLOAT32, FORMATS
from .._spec.targets import Costs
from .._spec.variants.variant import Pace
from .grid import Assignment, even_teams, team_tokens
from .kernels import Kernel, resident_teams, row_tiles
from .latent_rules import TALL_ROWS
from .merge import MOST_SPLITS_AT_ONCE
from .rules import UNSPLIT, Balanced, ceil_div
from .schedule import most_tiles

# Fitted with the paces, on an H200.
_BYTES_PER_US = 3.9e6
_TALL_BLOCK_BYTES_PER_US = 35e3  # that one gets from memory while many others read
_WRITE_US = 0.037  # for a block to write one row
_WRITTEN_ROWS_PER_US = 1560  # of partial results, where all blocks end together
_MERGE_US = 2.6
# For each row of a partial result. A merge finds those of evenly cut requests sooner.
_MERGE_ROW_US, _EVEN_MERGE_ROW_US = 0.00075, 0.0005
_PASSES_US = 2.0  # that a schedule which cuts queries takes longer, with its merge
_SHARED_SM_PACE = 0.8  # of each block's time, where several take turns on an SM
_UNEVEN_FILL = 3  # a batch of mixed lengths has about one in this many of its table's tiles
_MOST_UNSPLIT_LOSS = 1.5  # that one request which fills the table may cause among short ones


class _Work(NamedTuple):
    """A call, as one kernel would take it."""

    kernel: Kernel
    pace: Pace
    passes: int
    row_tiles: int
    rows: int  # that a block holds
    tiles: int  # of the longest request
    tile_bytes: int

    @classmethod
    def of(cls, problem: Problem, kernel: Kernel, pace: Pace, held: int) -> Self:
        """A team holds `held` query tokens."""
        shape = problem.shape
        passes = max(problem.batch, ceil_div(problem.tokens, held))
        across = row_tiles(kernel, shape, held)
        rows, tiles = ceil_div(group_size(shape) * held, across), most_tiles(problem, kernel.tile)
        return cls(kernel, pace, passes, across, rows, tiles, kernel.tile * shape.key_bytes)

    def least_us(self, line: int) -> float:
        """A bound below `us`, with any teams: all SMs are equally busy, and nothing else costs."""
        kernel, pace = self.kernel, self.pace
        turns = kernel.blocks_per_sm * _SHARED_SM_PACE if kernel.blocks_per_sm > 1 else 1
        return pace.start_us + turns * pace.tile_us * line * self.row_tiles / kernel.blocks

    def us(self, teams: int, line: int) -> float:
        """With `line` tiles in all. No `teams` means one for each request, and no merge."""
        kernel, (start_us, tile_us, restart_us), passes, across, rows, tiles, tile_bytes = self
        per_sm, write, merge = kernel.blocks_per_sm, _WRITE_US * rows, 0.0
        on_sm = ceil_div((teams or passes) * across * per_sm, kernel.blocks)
        if 2 * teams * across * per_sm > kernel.blocks:
            on_sm = per_sm  # blocks that launch behind a merge go wherever they fit
        turns = on_sm // per_sm * per_sm * _SHARED_SM_PACE + on_sm % per_sm if per_sm > 1 else on_sm
        bytes_per_us = _BYTES_PER_US
        if teams:
            if across == 1 and kernel.rows == TALL_ROWS:
                bytes_per_us = min(bytes_per_us, teams * _TALL_BLOCK_BYTES_PER_US)
            share = ceil_div(line, teams)
            restarts, row_us, crowding = (passes - 1) // teams, 0.0, 0.0
            if line != passes * tiles:
                # The gaps stand for the restarts.
                share, restarts = ceil_div(line + kernel.gap * passes, teams), 0
                cuts = min(teams, line // share)
                row_us = _MERGE_ROW_US * (cuts + min(cuts, passes))
            elif tiles > 1 and teams % passes and passes % teams:
                restarts += 1  # shares begin within requests
                row_us = _MERGE_ROW_US * (teams + min(teams, passes))
            elif teams > passes:
                row_us = _EVEN_MERGE_ROW_US * teams
                crowding = max(0, teams * across * rows / _WRITTEN_ROWS_PER_US - write)
            busy = share * tile_us + restarts * (restart_us + write)
            busy = turns * (busy + write)
            merge = _MERGE_US + row_us * across * rows + crowding
        else:
            mean = turns * (line / passes * tile_us + write) + (on_sm - 1) // per_sm * restart_us
            busy = max(mean, tiles * tile_us + write)
        return start_us + max(busy, line * tile_bytes / bytes_per_us + write) + merge


class _Teams(NamedTuple):
    """How many share the line, where its requests are equal and where they are not."""

    even: int = 0
    uneven: int = 0


def _team_counts(
    work: _Work, resident: int, known: bool, adapts: bool, costs: Costs
) -> list[_Teams]:
    """Fewer teams than the GPU holds leave less to merge, and may begin where equal requests do."""
    passes = work.passes
    most = min(resident, passes * work.tiles, passes * MOST_SPLITS_AT_ONCE)
    each = most // passes
    half = even_teams(max(1, each // 2 * passes), passes, costs)
    counts = {_Teams(half, most // 2), _Teams(most * known, most)}
    counts |= {_Teams(even_teams(most, passes, costs), most), _Teams(each * passes, most)}
    split = sorted(
        {_Teams(even, uneven if adapts else even) for even, uneven in counts if even > 1}
    )
    one_long = work.tiles + passes - 1
    if split and not known and work.us(0, one_long) > _MOST_UNSPLIT_LOSS * work.us(most, one_long):
        return split
    return [_Teams(), *split]


def _assignment(work: _Work, teams: _Teams, q_lens: range, known: bool, adapts: bool) -> Assignment:
    """Requests may be shorter than their table, and a split must still repay its partial result."""
    kernel, partial_tiles = work.kernel, _WRITE_US * work.rows / work.pace.tile_us
    if not teams.even:
        return Assignment(kernel, UNSPLIT, q_lens)
    schedule = Balanced(kernel.tile * (1 if known or partial_tiles <= 1 else 2))
    slack = int(2 * partial_tiles) if adapts else 0  # the merge reads what is written
    return Assignment(kernel, schedule, q_lens, teams.uneven, teams.even, slack)


def fastest(
    problem: Problem, kernels: Sequence[Kernel], assigned: Assignment, costs: Costs
) -> Assignment:
    """Where lengths are unknown, it must suit both a full table and one of mixed lengths."""
    if not (assigned.kernel.pace and isinstance(assigned.schedule, Balanced)):
        return assigned
    shape, q_len, known = problem.shape, assigned.q_lens[-1], problem.lengths_known
    holding = (kernel.rows for kernel in kernels if kernel.rows >= group_size(shape) * q_len)
    tallest = max(assigned.kernel.rows, next(holding, kernels[-1].rows))
    if (scales := FORMATS[shape.cache].scales) and scales.element is FLOAT32:
        # The tall kernel rounds such values to bfloat16, which fewer rows need not pay for.
        tallest = assigned.kernel.rows
    best, least_us = None, inf
    for kernel in reversed(kernels):
        if not kernel.pace or kernel.rows > tallest:
            continue
        held = team_tokens(problem, kernel, q_len)
        work = _Work.of(problem, kernel, kernel.pace, held)
        full = work.passes * work.tiles
        mixed = full if known else work.tiles + (full - work.tiles) // _UNEVEN_FILL
        if work.least_us(full) * work.least_us(mixed) > least_us**2:
            continue
        adapts = not known and held == q_len and work.passes > 1
        for teams in _team_counts(work, resident_teams(kernel, shape, held), known, adapts, costs):
            us = work.us(teams.even, full)
            if mixed < full:
                us = sqrt(us * work.us(teams.uneven, mixed))
            if held < q_len:
                us += _PASSES_US
            if us < least_us:
                best, least_us = (work, teams, adapts), us
    assert best
    work, teams, adapts = best
    return _assignment(work, teams, assigned.q_lens, known, adapts)
