"""How a call lies on the GPU: its routes, its rounds and where partial results go."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._problem.problem import Problem
from .kernels import Kernel
from .rules import Schedule, SplitConfig
from .schedule import Extent, Line, Queries, Split, deal_batch, deal_chunks, passes_of, split_batch
from .scratch import Scratch


@dataclass(slots=True)
class Route:
    """One split kernel, and the requests that it takes."""

    kernel: Kernel
    schedule: Schedule
    q_lens: range  # it takes the requests with this many queries
    row_tiles: int
    teams: int
    pass_tokens: int  # 0 where it takes every request whole
    splits: int = 1  # every split's number is below it
    spread_limit: int = 0  # a folding kernel spreads a line of up to this many tiles
    even_teams: int = 0  # that equal requests take, where that is fewer than `teams`
    split_tiles: int = 0  # what splitting costs; requests stay whole where it saves no more

    @property
    def team_tokens(self) -> int:
        """The most query tokens that a team holds at once."""
        return self.pass_tokens or self.q_lens[-1]

    def sized(
        self,
        schedule: Schedule,
        teams: int,
        splits: int,
        spread_limit: int = 0,
        even_teams: int = 0,
        split_tiles: int = 0,
    ) -> "Route":
        """What `replace` gives, in a fifth of the time."""
        return Route(
            self.kernel, schedule, self.q_lens, self.row_tiles, teams, self.pass_tokens,
            splits, spread_limit, even_teams, split_tiles,
        )  # fmt: skip


class Pass(NamedTuple):
    """Some queries of one request, as a route schedules them."""

    request: int
    tokens: range
    route: Route
    splits: list[Split]
    spread: Counter[int]  # if it is spread, how many of its tiles each team takes


class Groups(NamedTuple):
    """The launch that reads shared prefixes. `abi.SCALARS` has the same fields."""

    route: Route
    tokens: range  # that its line can have
    room: int = 0  # with the next three, 0 where it ends before the private parts begin
    team_room: int = 0
    pace: int = 0
    start: int = 0


@dataclass(slots=True)
class Layout:
    """Each round runs every route and then the merge, on its own tokens and the same scratch."""

    routes: tuple[Route, ...]  # for the fewest queries first
    kv_heads: int
    rounds: tuple[range, ...]
    split_limit: int = 1  # the most `splits` of its routes
    scratch: Scratch = field(default_factory=Scratch)
    merges: bool = False
    token_slots: int = 0
    split_slots: int = 0
    merge_ways: int = 1  # threads that share one column's splits; it fixes the order of the sum
    groups: Groups | None = None  # where the device finds any, `routes` take the private parts

    @property
    def tallest(self) -> Route:
        """The route of the longest queries, which reports name."""
        return self.routes[-1]

    def grid(self, route: Route) -> tuple[int, int]:
        return self.kv_heads * route.row_tiles, route.teams

    def deals(self, route: Route) -> bool:
        """Whether its teams take whole requests in turn, whatever their lengths."""
        return self.split_limit == 1 and not (route.pass_tokens or route.spread_limit)

    def passes(self, problem: Problem, requests: Sequence[Queries]) -> Iterator[Pass]:
        """What the kernels make of the live lengths."""
        for tokens in self.rounds:
            for route in self.routes:
                yield from self._line(problem, requests, route, tokens)

    def _line(
        self, problem: Problem, requests: Sequence[Queries], route: Route, tokens: range
    ) -> Iterator[Pass]:
        parts = list(enumerate(requests))
        if route.pass_tokens:
            parts = [
                (index, part)
                for index, whole in parts
                if len(whole.tokens) in route.q_lens
                for part in passes_of(problem, whole, route.pass_tokens, tokens)
            ]
        extents: list[Extent] = [part.extent for _, part in parts]
        wholes = [requests[index].extent for index, _ in parts] if route.pass_tokens else None
        schedule, tile, gap, teams = (
            route.schedule,
            route.kernel.tile,
            route.kernel.gap,
            route.teams,
        )
        line = Line.of(schedule, extents, tile, teams, gap, route.even_teams, wholes is not None)
        if self.deals(route) or line.stays_whole(teams, route.split_tiles):
            batch = deal_batch(extents, tile, teams)
        else:
            batch = split_batch(schedule, extents, tile, line, wholes)
            equal = not route.pass_tokens and len(set(line.costs)) == 1
            unspread = route.kernel.folds and line.length > route.spread_limit
            if equal and unspread and len(parts) > 1 and isinstance(schedule, SplitConfig):
                batch = deal_chunks(batch, line.teams)
        for (index, part), splits, spread in zip(
            parts, batch, line.spread(route.spread_limit, tile), strict=True
        ):
            yield Pass(index, part.tokens, route, splits, spread)
