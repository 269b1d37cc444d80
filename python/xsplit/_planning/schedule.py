"""The work schedule, on the host. Every kernel computes exactly this from the live lengths.

The tiles of all requests form one line, and each team takes an equal share of it: stream-K. A team
is one block for each KV head and row tile. A query too long for one team goes onto the line in
passes, each like a request of its own, so that a request costs what its own queries cost.
Under `Balanced` a share's ends cut requests; under the other rules requests are cut beforehand, and
a split goes to the team whose share holds its first tile.
In a ragged batch a gap precedes each request, so that a share of many short ones has fewer tiles.
A folding kernel spreads a short line: its splits stay, but each team takes the tiles of its share.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._problem.problem import Problem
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


def line_tiles(extents: Sequence[Extent], tile: int) -> int:
    """The length of the line, without gaps."""
    return sum(_Runs.of(extent, tile).cost for extent in extents)


def most_tiles(problem: Problem, tile: int) -> int:
    """The tiles of the longest request that the call can address."""
    tiles = ceil_div(problem.max_keys, tile) + ceil_div(problem.max_extra_keys, tile)
    if problem.window:
        # A window need not begin on a tile.
        tiles = min(tiles, ceil_div(problem.window + problem.max_q_len - 1, tile) + 1)
    return max(1, tiles)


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
    return min(teams, step * max(1, line // (step * ceil_div(schedule.min_tokens, tile))))


def are_equal(extents: Sequence[Extent], tile: int) -> bool:
    return len({_Runs.of(extent, tile).cost for extent in extents}) == 1


def stay_whole(extents: Sequence[Extent], tile: int, teams: int, sharing: int, slack: int) -> bool:
    """Whether whole requests, dealt to `teams`, end within `slack` tiles of `sharing` shares."""
    if not slack:
        return False
    costs = [_Runs.of(extent, tile).cost for extent in extents]
    return (ceil_div(len(costs), teams) * max(costs) - slack) * sharing <= sum(costs)


def deal_batch(extents: Sequence[Extent], tile: int, teams: int) -> list[list[Split]]:
    """The teams take whole requests in turn."""
    all_runs = (_Runs.of(extent, tile) for extent in extents)
    return [
        [Split(request, request % teams, request % teams, *runs.joined(0, runs.cost))]
        for request, runs in enumerate(all_runs)
    ]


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
    teams: int,
    gap: int = 0,
    wholes: Sequence[Extent] | None = None,
) -> list[list[Split]]:
    """The splits of each request. Every request has at least one.

    With `wholes`, `extents` are passes of those requests, and fixed splits keep their borders.
    """
    all_runs = [_Runs.of(extent, tile) for extent in extents]
    total = sum(runs.cost for runs in all_runs)
    if not total:
        return []
    if wholes is None and are_equal(extents, tile):
        gap = 0
    teams = live_teams(schedule, teams, len(extents), total, tile, gap)
    total += gap * len(extents)

    def share_begin(team: int) -> int:
        return team * total // teams

    def team_at(position: int) -> int:
        return ((position + 1) * teams - 1) // total

    batch, offset = [], 0
    for request, (extent, runs) in enumerate(zip(extents, all_runs, strict=True)):
        splits, offset = [], offset + gap
        if isinstance(schedule, Balanced):
            for team in range(team_at(offset), team_at(offset + runs.cost - 1) + 1):
                begin, end = max(0, share_begin(team) - offset), share_begin(team + 1) - offset
                splits.append(Split(request, team, team, *runs.joined(begin, end)))
        else:
            position = offset
            for number, main, extra in _fixed_splits(
                schedule, extent, (wholes or extents)[request], tile
            ):
                splits.append(Split(request, number, team_at(position), main, extra))
                position += len(main) + len(extra)
        batch.append(splits)
        offset += runs.cost
    return batch
