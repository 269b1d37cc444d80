"""The grid of a call's split kernel. It uses only what the host knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from .._problem.problem import Problem
from .._spec.targets import Costs
from .folding import spread_limit
from .kernels import Kernel, resident_teams, row_tiles
from .merge import MOST_SPLITS_AT_ONCE, invariant_merge_ways, merge_ways
from .rules import UNSPLIT, Balanced, Schedule, ceil_div
from .schedule import (
    Extent,
    Split,
    line_tiles,
    live_teams,
    most_chunks,
    most_tiles,
    split_batch,
)
from .scratch import Scratch

_SHORT_ROWS = 8
_MAX_TEAMS = 2**15


@dataclass(frozen=True)
class Layout:
    """How one split kernel divides a call, and where its partial results go."""

    kernel: Kernel
    schedule: Schedule
    kv_heads: int
    row_tiles: int
    teams: int
    split_limit: int = 1  # every split's number is below it
    token_slots: int = 0
    split_slots: int = 0
    merge_ways: int = 1  # threads that share one column's splits; it fixes the order of the sum
    scratch: Scratch = Scratch()  # noqa: RUF009
    merges: bool = False
    spread_limit: int = 0  # a folding kernel spreads a line of up to this many tiles

    @property
    def grid(self) -> tuple[int, int]:
        return self.kv_heads * self.row_tiles, self.teams

    def spreads(self, extents: Sequence[Extent]) -> bool:
        """Whether teams take equal shares of the tiles, whatever split they belong to."""
        return line_tiles(extents, self.kernel.tile) <= self.spread_limit

    def splits_of(self, extents: Sequence[Extent]) -> list[list[Split]]:
        splits = split_batch(self.schedule, extents, self.kernel.tile, self.teams, self.kernel.gap)
        if self.split_limit == 1 and self.teams == len(extents) and not self.spread_limit:
            # With a team for each unsplit request, the kernels take no shares.
            return [[split._replace(team=split.request)] for (split,) in splits]
        return splits


def _even_teams(teams: int, batch: int, costs: Costs) -> int:
    """Slightly fewer teams, if equal requests then begin where shares begin."""
    fewest = max(1, int(teams * costs.even_fit))
    if batch == 1:
        # The merge reads a power of two of splits at once, and a few more would double its threads.
        power = 1 << (teams.bit_length() - 1)
        return power if power >= fewest else teams
    fits = (n for n in range(teams, fewest - 1, -1) if n % batch == 0 or batch % n == 0)
    return next(fits, teams)


def _unsplit_rounds(batch: int, teams: int, kernel: Kernel) -> float:
    """In a last round that leaves blocks more of their SM, they are faster."""
    if batch <= teams:
        return 1
    return ceil_div(batch * kernel.blocks_per_sm, teams) / kernel.blocks_per_sm


def _balanced_teams(
    problem: Problem, kernel: Kernel, schedule: Balanced, costs: Costs
) -> int | None:
    """None where no request is worth splitting."""
    shape, batch = problem.shape, problem.batch
    teams = resident_teams(kernel, shape, problem.max_q_len)
    if problem.ragged:
        spare = kernel.blocks * costs.ragged_oversubscription * kernel.rows
        teams = min(resident_teams(kernel, shape), spare // (shape.q_heads * problem.max_q_len))
    if teams < 2:
        return None
    tiles = most_tiles(problem, kernel.tile)
    # More splits than the merge has in flight would cost it a second trip to memory.
    used = _even_teams(min(teams, batch * MOST_SPLITS_AT_ONCE), batch, costs)
    used = live_teams(schedule, used, batch, batch * tiles, kernel.tile)
    saved: float = tiles - 1
    if problem.lengths_known:
        saved = _unsplit_rounds(batch, teams, kernel) * tiles - ceil_div(batch * tiles, used)
    return used if used > 1 and saved >= costs.merge_tiles * (1 + used / teams) else None


def _lay_out_on(problem: Problem, kernel: Kernel, schedule: Schedule, costs: Costs) -> Layout:
    shape, q_len = problem.shape, problem.max_q_len
    tiling = (shape.kv_heads, row_tiles(kernel, shape, q_len))
    if isinstance(schedule, Balanced):
        if teams := _balanced_teams(problem, kernel, schedule, costs):
            ways = merge_ways(shape, problem.tokens, teams, costs)
            scratch = Scratch.of(shape, problem.tokens, problem.tokens + teams * q_len)
            return Layout(
                kernel, schedule, *tiling, teams, teams, 1, q_len, ways, scratch, merges=True
            )
        schedule = UNSPLIT
    tiles = most_tiles(problem, kernel.tile)
    longest = Extent(0, problem.max_keys - 1, problem.max_extra_keys - 1)
    chunks = most_chunks(schedule, tiles, longest, kernel.tile)
    limit = spread_limit(problem, kernel, schedule, costs)
    if chunks == 1 and not limit:
        # The merge also writes the rows of ragged tokens that no request owns.
        scratch = Scratch.of(shape, problem.tokens, 0) if problem.ragged else Scratch()
        teams = min(problem.batch, _MAX_TEAMS)
        return Layout(kernel, schedule, *tiling, teams, scratch=scratch, merges=problem.ragged)
    teams = resident_teams(kernel, shape, 1 if problem.ragged else q_len)
    # A folding kernel's splits are long. Teams without one would crowd the others onto few SMs.
    teams = min(teams, problem.batch * (chunks if kernel.folds and not limit else tiles))
    ways = invariant_merge_ways(shape, schedule.max_chunks, costs)
    slots = problem.tokens * chunks if chunks > 1 else 0
    scratch = Scratch.of(shape, problem.tokens, slots, limit, tiling[1] * kernel.spread_bytes)
    merges = chunks > 1 or problem.ragged
    return Layout(kernel, schedule, *tiling, teams, chunks, chunks, 1, ways, scratch, merges, limit)


def lay_out(
    problem: Problem, kernels: Sequence[Kernel], kernel: Kernel, schedule: Schedule, costs: Costs
) -> Layout:
    """On `kernel`, or on a shorter one of `kernels` that gives the same bits."""
    layout = _lay_out_on(problem, kernel, schedule, costs)
    # Half the rows make a latent tile faster, and an idle GPU has blocks for the other half.
    is_latent = problem.shape.operator != "decode"
    may_shorten = is_latent and (kernel.folds or isinstance(schedule, Balanced))
    if may_shorten and kernel.rows == 2 * _SHORT_ROWS and 2 * prod(layout.grid) <= kernel.blocks:
        for shorter in kernels:
            if (shorter.family, shorter.rows) == (kernel.family, _SHORT_ROWS):
                return _lay_out_on(problem, shorter, schedule, costs)
    return layout
