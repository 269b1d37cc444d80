"""The work schedule, on the host. Every kernel computes exactly this from the live lengths.

The tiles of all requests form one line, and each team takes an equal share of it: stream-K. A team
is one block for each KV head and row tile. A query too long for one team goes onto the line in
passes, each like a request of its own, so that a request costs what its own queries cost.
Under `Balanced` a share's ends cut requests; under the other rules requests are cut beforehand, and
a split goes to the team whose share holds its first tile.
In a ragged batch a gap precedes each request, so that a share of many short ones has fewer tiles.
A folding kernel spreads a short line: its splits stay, but each team takes the tiles of its share.
It does so only with the requests that are not tiny, and among gaps longer than a share. Where it
does not spread equal requests, each chunk has a team of its own if there are enough.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, Self

from .._problem.problem import Problem
from .._spec.abi import UNSPREAD_KEYS
from .rules import Balanced, Positional, Schedule, SplitConfig, ceil_div


class Extent(NamedTuple):
    """The keys that some query of a request can see: positions, or entries of two index lists."""

    begin: int
    end: int
    extra: int = 0


def dense_extent(length: int, q_len: int, start: int, window: int | None) -> Extent:
    """Hidden or empty requests, and those with no query, have the extent (0, 0)."""
    begin = max(0, start, length - q_len + 1 - window if window else 0)
    return Extent(begin, length) if q_len and begin < length else Extent(0, 0)


class Queries(NamedTuple):
    """The query tokens of a request, or of one pass of it, and the keys that they see."""

    tokens: range
    extent: Extent


def passes_of(problem: Problem, whole: Queries, size: int, within: range) -> Iterator[Queries]:
    """A request's tokens that lie `within` a round, `size` at a time."""
    begin, end, extra = whole.extent
    last = min(whole.tokens.stop, within.stop)
    looks_back_only = problem.causal and "draft_mask" not in problem.features
    for first in range(max(whole.tokens.start, within.start), last, size):
        tokens = range(first, min(first + size, last))
        position = end - (whole.tokens.stop - first)
        own_begin = max(begin, position + 1 - problem.window) if problem.window else begin
        own_end = min(end, position + len(tokens)) if looks_back_only else end
        seen = (own_begin, own_end) if own_begin < own_end else (0, 0)
        yield Queries(tokens, Extent(*seen, extra))


class Split(NamedTuple):
    request: int  # its place among those on the line
    number: int  # consecutive within a request, but not always from 0
    team: int
    tiles: range  # tile t holds keys t * tile and up
    extra_tiles: range


class _Runs(NamedTuple):
    """An extent in tiles."""

    first: int
    main: int
    extra: int

    @classmethod
    def of(cls, extent: Extent, tile: int) -> "_Runs":
        first = extent.begin // tile
        return cls(first, ceil_div(extent.end, tile) - first, ceil_div(extent.extra, tile))

    @property
    def cost(self) -> int:
        # An empty request still needs a team to write its zeros.
        return max(1, self.main + self.extra)

    def joined(self, begin: int, end: int) -> tuple[range, range]:
        """Tiles `begin` to `end` of main followed by extra."""
        main = range(self.first, self.first + self.main)
        extra = range(self.extra)[max(0, begin - self.main) : max(0, end - self.main)]
        return main[begin:end], extra

    def abreast(self, begin: int, end: int) -> tuple[range, range]:
        """Tiles `begin` to `end` of each run, so that padding one does not move the other."""
        main = range(max(begin, self.first), min(end, self.first + self.main))
        return main, range(self.extra)[begin:end]


def positional_chunk(rule: Positional, tile_index: int, tile: int) -> int:
    """The chunk that holds a tile."""
    chunks = range(rule.max_chunks)
    return bisect_right(chunks, tile_index, key=lambda chunk: rule.first_tile(chunk, tile)) - 1


def most_tiles(problem: Problem, tile: int) -> int:
    """The tiles of the longest request that the call can address."""
    tiles = -(-problem.max_keys // tile) - (-problem.max_extra_keys // tile)
    if problem.window:
        # A window need not begin on a tile.
        tiles = min(tiles, ceil_div(problem.window + problem.max_q_len - 1, tile) + 1)
    return tiles or 1


def most_chunks(schedule: Schedule, tiles: int, longest: Extent, tile: int) -> int:
    """The splits of the `longest` request, which has `tiles`."""
    assert not isinstance(schedule, Balanced)
    if isinstance(schedule, Positional):
        return positional_chunk(schedule, max(1, longest.end, longest.extra) // tile, tile) + 1
    shortest = ceil_div(schedule.chunk_tokens, tile) if isinstance(schedule, SplitConfig) else 1
    return min(schedule.max_chunks, ceil_div(tiles, shortest))


def live_teams(
    schedule: Schedule, teams: int, batch: int, total: int, tile: int, gap: int = 0
) -> int:
    """How many teams share `total` tiles."""
    if not isinstance(schedule, Balanced):
        return min(teams, total)
    # Without gaps a multiple of the batch, so that equal requests are cut at their own borders.
    step, line = 1 if gap else batch, total + gap * batch
    return min(teams, step * max(1, line // (step * -(-schedule.min_tokens // tile))))


class Line(NamedTuple):
    """The tiles of all requests in a row, and the teams that share them."""

    costs: list[int]  # the tiles of each request
    gap: int  # before each
    teams: int
    length: int

    @classmethod
    def of(
        cls,
        schedule: Schedule,
        extents: Sequence[Extent],
        tile: int,
        teams: int,
        gap: int = 0,
        even_teams: int = 0,
        in_passes: bool = False,
    ) -> Self:
        """Equal requests have no gaps, and take `even_teams` if that is given."""
        costs = [_Runs.of(extent, tile).cost for extent in extents]
        if not in_passes and len(set(costs)) == 1:
            teams, gap = even_teams or teams, 0
        live = live_teams(schedule, teams, len(costs), sum(costs), tile, gap) if costs else 0
        return cls(costs, gap, live, sum(costs) + gap * len(costs))

    def share_begin(self, team: int) -> int:
        return team * self.length // self.teams

    def team_at(self, position: int) -> int:
        return ((position + 1) * self.teams - 1) // self.length

    def places(self) -> Iterator[range]:
        """Of each request's tiles."""
        ends = accumulate(cost + self.gap for cost in self.costs)
        return (range(end - cost, end) for end, cost in zip(ends, self.costs, strict=True))

    def stays_whole(self, teams: int, slack: int) -> bool:
        """Whether whole requests, dealt to `teams`, end within `slack` tiles of the shares."""
        if not (slack and self.costs):
            return False
        dealt = ceil_div(len(self.costs), teams) * max(self.costs)
        return (dealt - slack) * self.teams <= sum(self.costs)

    def spread(self, limit: int, tile: int) -> list[Counter[int]]:
        """For each request that is spread, how many of its tiles each team takes."""
        if not 0 < sum(self.costs) <= limit:
            return [Counter() for _ in self.costs]
        most_unspread = max(self.gap and self.length // self.teams, UNSPREAD_KEYS // tile)
        return [
            Counter(map(self.team_at, place) if len(place) > most_unspread else ())
            for place in self.places()
        ]


def deal_batch(extents: Sequence[Extent], tile: int, teams: int) -> list[list[Split]]:
    """The teams take whole requests in turn."""
    all_runs = (_Runs.of(extent, tile) for extent in extents)
    return [
        [Split(request, request % teams, request % teams, *runs.joined(0, runs.cost))]
        for request, runs in enumerate(all_runs)
    ]


def deal_chunks(batch: list[list[Split]], teams: int) -> list[list[Split]]:
    """With a team for each split of these equal requests, if there are enough."""
    each = len(batch[0])
    if each * len(batch) > teams:
        return batch
    return [[s._replace(team=s.request * each + n) for n, s in enumerate(own)] for own in batch]


def _fixed_splits(
    schedule: Schedule, extent: Extent, whole: Extent, tile: int
) -> Iterator[tuple[int, range, range]]:
    assert not isinstance(schedule, Balanced)
    runs = _Runs.of(extent, tile)
    if isinstance(schedule, Positional):
        end = max(1, runs.first + runs.main, runs.extra)
        first, last = (positional_chunk(schedule, t, tile) for t in (runs.first, end - 1))
        for number in range(first, last + 1):
            stop = end if number == last else schedule.first_tile(number + 1, tile)
            yield number, *runs.abreast(schedule.first_tile(number, tile), stop)
        return
    # Each list starts on a tile of its own, so main counts whole tiles when extra follows it.
    origin, main, _ = _Runs.of(whole, tile)
    keys = main * tile + whole.extra if whole.extra else whole.end - origin * tile
    chunk, skipped = schedule.chunk(keys, tile) // tile, max(0, runs.first - origin)
    for number in range(skipped // chunk, ceil_div(skipped + runs.cost, chunk)):
        begin = number * chunk - skipped
        yield number, *runs.joined(max(0, begin), begin + chunk)


def split_batch(
    schedule: Schedule,
    extents: Sequence[Extent],
    tile: int,
    line: Line,
    wholes: Sequence[Extent] | None = None,
) -> list[list[Split]]:
    """The splits of each request. Every request has at least one.

    With `wholes`, `extents` are passes of those requests, and fixed splits keep their borders.
    """
    batch = []
    for request, (extent, place) in enumerate(zip(extents, line.places(), strict=True)):
        splits, position = [], place.start
        if isinstance(schedule, Balanced):
            runs = _Runs.of(extent, tile)
            for team in range(line.team_at(position), line.team_at(place[-1]) + 1):
                begin, end = (line.share_begin(t) - position for t in (team, team + 1))
                splits.append(Split(request, team, team, *runs.joined(max(0, begin), end)))
        else:
            whole = (wholes or extents)[request]
            for number, main, extra in _fixed_splits(schedule, extent, whole, tile):
                splits.append(Split(request, number, line.team_at(position), main, extra))
                position += len(main) + len(extra)
        batch.append(splits)
    return batch
