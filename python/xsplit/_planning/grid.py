"""Sizes the grids of a call's split kernels. It uses only what the host knows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._problem.problem import Problem
from .._problem.shapes import Shape
from .._spec.targets import Costs
from . import teams
from .folding import spread_limit, spread_room
from .kernels import Kernel, resident_teams, row_tiles
from .latent_grid import Timer, contenders, fastest
from .latent_rules import halving_pays
from .layout import Layout, Route
from .merge import invariant_merge_ways, merge_ways, uneven_merge_ways
from .rules import UNSPLIT, Balanced, Schedule, ceil_div
from .schedule import Extent, most_chunks, most_tiles
from .scratch import Scratch, most_slots

_SHORT_ROWS = 8
_MAX_TEAMS = 2**15  # a grid's second axis has 16 bits


class Assignment(NamedTuple):
    """A policy's choice for the requests with some counts of queries."""

    kernel: Kernel
    schedule: Schedule
    q_lens: range


class Layer(NamedTuple):
    """What the routes of a plan have in common."""

    shape: Shape
    kernels: Sequence[Kernel]
    schedule: Schedule  # the plan's, from which the merge takes its order under a fixed rule
    costs: Costs
    backend: str


class _Router:
    """Gives one assignment its route, for a batch of any size."""

    def __init__(self, layer: Layer, assigned: Assignment, routed: bool, even: bool) -> None:
        """`routed` means that other routes take some requests, and `even` is of the queries."""
        shape, kernels, _, self._costs, backend = layer
        usual, schedule, q_lens = assigned

        def resident(kernel: Kernel) -> Route:
            held = teams.team_tokens(shape, kernel, q_lens[-1], even)
            across, most = row_tiles(kernel, shape, held), resident_teams(kernel, shape, held)
            pass_tokens = held if routed or held < q_lens[-1] else 0
            route = Route(kernel, schedule, q_lens, across, most, pass_tokens)
            if backend not in ("cuda", "hip"):
                return route
            return replace(route, split_tiles=teams.split_tiles(shape, route, self._costs))

        self._usual, self._timers, self._halved = resident(usual), [], None
        self._for_few_keys = None
        self._balances = isinstance(schedule, Balanced)
        if usual.pace and self._balances:
            own = contenders(shape, kernels, usual, q_lens[-1])
            self._timers = [Timer(shape, resident(kernel)) for kernel in own]
        elif shape.operator != "decode" and (usual.folds or self._balances):
            # A kernel of half the rows gives the same bits.
            halves = [k for k in kernels if (k.family, 2 * k.rows) == (usual.family, usual.rows)]
            if halves and halves[0].rows == _SHORT_ROWS:
                self._halved = resident(halves[0])
        elif self._balances and usual.runs_ahead and self._usual.row_tiles == 1:
            shorter = (resident(k) for k in kernels if k.runs_ahead and 2 * k.rows == usual.rows)
            self._for_few_keys = next((own for own in shorter if not own.pass_tokens), None)

    def route(self, problem: Problem) -> Route:
        if self._timers:
            route = fastest(self._timers, problem)
            return route if route.splits > 1 else self._sized(problem, route, False)
        if self._for_few_keys and teams.has_few_keys(problem, self._for_few_keys):
            return self._sized(problem, self._for_few_keys, True)
        route = self._sized(problem, self._usual, self._balances)
        if self._halved and halving_pays(route):
            return self._sized(problem, self._halved, self._balances)
        return route

    def _sized(self, problem: Problem, route: Route, balances: bool) -> Route:
        """`route` has the resident teams."""
        kernel, schedule, most, held = route.kernel, route.schedule, route.teams, route.pass_tokens
        cuts = held and held < route.q_lens[-1]
        passes = problem.batch + problem.tokens // held if cuts else problem.batch
        tiles, chunks, limit = most_tiles(problem, kernel.tile), 1, 0
        if balances:
            if balanced := teams.balanced(problem, route, passes, tiles, self._costs):
                return balanced
            schedule = UNSPLIT
        elif schedule is not UNSPLIT:
            longest = Extent(0, problem.max_keys - 1, problem.max_extra_keys - 1)
            chunks = most_chunks(schedule, tiles, longest, kernel.tile)
            if kernel.folds and not cuts:
                limit = spread_limit(problem, route, tiles, self._costs)
        if chunks == 1 and not (limit or held):
            # The hardware deals blocks to SMs best, but each new one begins with nothing in flight.
            stays = kernel.runs_ahead and tiles <= teams.SHORT_TILES
            most = min(problem.batch, most if stays else _MAX_TEAMS)
        else:
            # A folding kernel's splits are long. Teams without one would crowd the others.
            most = min(most, passes * (chunks if kernel.folds and not limit else tiles))
        return route.sized(schedule, most, chunks, limit)


def _rounds(tokens: int, most: int) -> tuple[range, ...]:
    """Equal ones, of at most `most` tokens."""
    size = ceil_div(tokens, ceil_div(tokens, max(1, most)))
    return tuple(range(first, min(first + size, tokens)) for first in range(0, tokens, size))


class Grids:
    """Lays out the calls that differ only in the sizes of their batch.

    An engine brings new sizes all the time, so what they do not change is worked out once.
    """

    def __init__(self, layer: Layer, assignments: Sequence[Assignment], even: bool) -> None:
        self._layer, self._most_slots = layer, most_slots(layer.shape)
        self._routers = [_Router(layer, each, len(assignments) > 1, even) for each in assignments]
        # The merge writes the rows of ragged tokens that no request owns, or else the split kernel.
        self._fills_unowned = layer.backend in ("cuda", "torch")
        self._fixed_ways = 0
        if not isinstance(layer.schedule, Balanced):
            chunks = layer.schedule.max_chunks
            self._fixed_ways = invariant_merge_ways(layer.shape, chunks, layer.costs)

    def lay_out(self, problem: Problem) -> Layout:
        shape, tokens = problem.shape, problem.tokens
        rounds: tuple[range, ...] = (range(tokens),)
        routes, splits, spreads = [], 1, False
        for router in self._routers:
            routes.append(route := router.route(problem))
            splits, spreads = max(splits, route.splits), spreads or route.spread_limit > 0
        if splits > 1:
            token_slots, split_slots, team_slots, ways = self._slots(problem, route, splits)
            if tokens > (most := (self._most_slots - team_slots) // token_slots) and tokens > 1:
                # A round can end within a request, whose tiles then have no one place to be spread.
                rounds, spreads = _rounds(tokens, most), False
                routes = [replace(r, pass_tokens=r.team_tokens, spread_limit=0) for r in routes]
        elif spreads or (problem.ragged and not self._fills_unowned):
            token_slots, split_slots, team_slots, ways = 0, 0, 0, 1
        else:
            return Layout(tuple(routes), shape.kv_heads, rounds)
        spread = (
            [spread_room(r, problem.batch) for r in routes if r.spread_limit] if spreads else ()
        )
        scratch = Scratch.of(shape, tokens, len(rounds[0]) * token_slots + team_slots, spread)
        merges = splits > 1 or problem.ragged
        return Layout(
            tuple(routes),
            shape.kv_heads,
            rounds,
            splits,
            scratch,
            merges,
            token_slots,
            split_slots,
            ways,
        )

    def _slots(self, problem: Problem, tallest: Route, splits: int) -> tuple[int, int, int, int]:
        """Those of a token, of a split and of all teams, and then the merge's ways."""
        if self._fixed_ways:
            return splits, 1, 0, self._fixed_ways
        shape, held = problem.shape, tallest.team_tokens
        ways = merge_ways(shape, problem.tokens, splits, self._layer.costs)
        # Large latent batches have a merge of their own, which divides a long request's splits.
        if shape.operator == "decode" and not problem.lengths_known:
            ways = max(ways, uneven_merge_ways(splits))
        return 1, held, splits * held, ways
