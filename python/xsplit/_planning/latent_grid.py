"""Picks the kernel and the teams of a "tuned" latent call, by the time that each would take.

A tall kernel is fastest on many keys. But it starts slowly, and each of its blocks leaves 128 KB
to merge, so few keys end sooner on several short ones. It applies to kernels that have a `Pace`.
"""

from collections.abc import Sequence
from math import ceil, inf

from .._problem.problem import Problem
from .._problem.shapes import Shape, group_size
from .._spec.cache_formats import FLOAT32, FORMATS
from .kernels import Kernel
from .latent_rules import TALL_ROWS
from .layout import Route
from .merge import MOST_SPLITS_AT_ONCE
from .rules import UNSPLIT, Balanced, ceil_div
from .schedule import most_tiles
from .teams import even_teams

# Fitted with the paces, on an H200 and an H100.
_BYTES_PER_US = 3.9e6
_WRITE_US = 0.037  # for a block to write one row
_WRITTEN_ROWS_PER_US = 1560  # of partial results, where all blocks end together
_MERGE_US = 2.6
# For each row of a partial result. A merge finds those of evenly cut requests sooner.
_MERGE_ROW_US, _EVEN_MERGE_ROW_US = 0.0008, 0.00055
_PASSES_US = 2.2  # that a schedule which cuts queries takes longer
_SHARED_SM_PACE = 0.8  # of each block's time, where several take turns on an SM
# Where lengths are unknown: the share of its table that a request fills, and that the longest does.
_FILL, _LONGEST_FILL = 0.66, 0.75
# One request among short ones should not hold up the call for much longer than they do. It may have
# this many keys, and more for each time that the others fill the GPU with tall blocks.
_UNSPLIT_KEYS, _MORE_UNSPLIT_KEYS = 512, 384
# The share of the teams to keep so that equal requests are cut alike, and where that gains less.
_EVEN_FIT, _LONE_FIT = 0.72, 0.85


def contenders(shape: Shape, kernels: Sequence[Kernel], usual: Kernel, q_len: int) -> list[Kernel]:
    """Tallest first. `usual` is the kernel for `q_len` where there are many keys."""
    holding = (kernel.rows for kernel in kernels if kernel.rows >= group_size(shape) * q_len)
    tallest = next(holding, kernels[-1].rows)
    if (scales := FORMATS[shape.cache].scales) and scales.element is FLOAT32:
        # The tall kernel rounds such values to bfloat16, which fewer rows need not pay for.
        tallest = usual.rows
    return [kernel for kernel in reversed(kernels) if kernel.pace and kernel.rows <= tallest]


class Timer:
    """The times of one route, whose `teams` are those that the device holds."""

    def __init__(self, shape: Shape, route: Route) -> None:
        kernel = route.kernel
        assert kernel.pace
        start_us, self._tile_us, restart_us = kernel.pace
        self.route, self._held, self._tile = route, route.team_tokens, kernel.tile
        self._rows = group_size(shape) * self._held  # of a team
        self._write_us = _WRITE_US * ceil_div(self._rows, route.row_tiles)
        self.start_us = start_us + self._write_us + _PASSES_US * bool(route.pass_tokens)
        self._restart_us = restart_us + self._write_us
        self._per_sm, self._sms = kernel.blocks_per_sm, kernel.blocks // kernel.blocks_per_sm
        more_tiles = _MORE_UNSPLIT_KEYS / kernel.tile * ceil_div(self._rows, TALL_ROWS)
        self._tiles_of_a_pass = more_tiles / self._sms
        self._crowded = kernel.blocks_per_sm * _SHARED_SM_PACE if kernel.blocks_per_sm > 1 else 1
        # Of a tile, where the whole GPU is busy: that of memory, or of arithmetic.
        self._least_us = max(
            kernel.tile * shape.key_bytes / _BYTES_PER_US,
            self._crowded * self._tile_us * route.row_tiles / kernel.blocks,
        )
        self.key_us = self._least_us / kernel.tile  # with `start_us`, a bound on its time
        # Requests may be shorter than their table, and a split must still repay its partial result.
        self._guarded = Balanced(kernel.tile * (1 if self._write_us <= self._tile_us else 2))
        self._finest = Balanced(kernel.tile)

    def fastest(self, problem: Problem) -> tuple[float, int, int]:
        """Its time, the passes, and the teams that share them; 0 if they stay whole."""
        route, known = self.route, problem.lengths_known
        passes = max(problem.batch, -(-problem.tokens // self._held))
        tiles = most_tiles(problem, self._tile)
        line = passes * tiles * (1 if known else _FILL)
        least_us = self._least_us * line
        us, chosen = self._whole_us(passes, line, tiles, least_us, known), 0
        most = min(route.teams, passes * tiles, passes * MOST_SPLITS_AT_ONCE)
        aligned = most // passes * passes if passes > 1 else even_teams(most, 1, _LONE_FIT)
        if known:
            half = even_teams(max(1, most // passes // 2 * passes), passes, _LONE_FIT)
            for teams in {half, aligned, most} - {0, 1}:
                if (own := self._split_us(teams, passes, line, least_us, True)) < us:
                    us, chosen = own, teams
        elif most > 1:
            most = most if passes > 1 else aligned
            if (own := self._split_us(min(most, ceil(line)), passes, line, least_us, False)) < us:
                us, chosen = own, most
        return self.start_us + us, passes, chosen

    def _whole_us(
        self, passes: int, line: float, tiles: int, least_us: float, known: bool
    ) -> float:
        longest_us = tiles * self._tile_us
        if not known:
            allowed = _UNSPLIT_KEYS / self._tile + passes * self._tiles_of_a_pass
            if tiles > allowed and self.route.teams > 1:
                return inf
            longest_us *= _LONGEST_FILL
        waves, spare = divmod(-(-passes * self.route.row_tiles // self._sms), self._per_sm)
        restarts_us = (waves - (not spare)) * self._restart_us
        busy = (waves * self._crowded + spare) * line / passes * self._tile_us + restarts_us
        return max(busy, longest_us, least_us)

    def _split_us(
        self, teams: int, passes: int, line: float, least_us: float, equal: bool
    ) -> float:
        restarts, crowding, rows = (passes - 1) // teams, 0.0, self._rows
        if passes > 1 and (not equal or (teams % passes and passes % teams)):
            restarts += 1  # shares begin within requests
            merge = _MERGE_ROW_US * (teams + min(teams, passes)) * rows
        else:
            merge = _EVEN_MERGE_ROW_US * teams * rows
            crowding = max(0, teams * rows / _WRITTEN_ROWS_PER_US - self._write_us)
        busy = ceil(line / teams) * self._tile_us + restarts * self._restart_us
        if 2 * teams * self.route.row_tiles > self._sms:
            # Blocks that launch behind a merge go wherever they fit.
            busy = (busy + self._write_us) * self._crowded - self._write_us
        return max(busy, least_us) + _MERGE_US + merge + crowding

    def route_for(self, passes: int, teams: int, known: bool) -> Route:
        route = self.route
        if not teams:
            return route.sized(UNSPLIT, route.teams, 1)
        if known:
            return route.sized(self._finest, teams, teams)
        if passes == 1 or route.pass_tokens:
            return route.sized(self._guarded, teams, teams)
        cut_us = 2 * self._write_us  # the merge reads what is written
        if 2 * passes > route.teams:
            # Shares then begin within requests, and each team leaves two partial results.
            cut_us = self._restart_us + 2 * _MERGE_ROW_US * teams * self._rows
        even = even_teams(teams, passes, _EVEN_FIT)
        return route.sized(self._guarded, teams, teams, 0, even, 1 + int(cut_us / self._tile_us))


def fastest(timers: Sequence[Timer], problem: Problem) -> Route:
    keys = problem.batch * (problem.max_keys + problem.max_extra_keys)
    filled = keys if problem.lengths_known else keys * _FILL
    best, found = timers[0], timers[0].fastest(problem)
    for timer in timers[1:]:
        could_win = timer.start_us + filled * timer.key_us < found[0]
        if could_win and (own := timer.fastest(problem))[0] < found[0]:
            best, found = timer, own
    return best.route_for(found[1], found[2], problem.lengths_known)
