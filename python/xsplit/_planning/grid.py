"""Sizes the grids of a call's split kernels. It uses only what the host knows."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from .._problem.problem import Problem
from .._problem.shapes import group_size
from .._spec.targets import Costs
from .folding import spread_limit
from .kernels import Kernel, resident_teams, row_tiles
from .latent_rules import halving_pays
from .layout import Layout, Route
from .merge import MOST_SPLITS_AT_ONCE, invariant_merge_ways, merge_ways, uneven_merge_ways
from .rules import UNSPLIT, Balanced, Schedule, ceil_div
from .schedule import Extent, live_teams, most_chunks, most_tiles
from .scratch import Scratch, most_slots

_SHORT_ROWS = 8
_SHORT_TILES = 32  # requests of no more are balanced well enough when teams take them in turn
_MAX_TEAMS = 2**15  # a grid's second axis has 16 bits
# The blocks of a team read the same keys together, so L2 serves all but one. Beyond this many row
# tiles that saves less than the keys which passes skip.
_MOST_ROW_TILES = 4
_EVEN_QUERIES = 0.75  # ragged queries that fill this share of batch x max_q_len count as equal


class Assignment(NamedTuple):
    """A policy's choice for the requests with some counts of queries."""

    kernel: Kernel
    schedule: Schedule
    q_lens: range
    # Of a Balanced schedule, if they are already chosen. `Route` has the same fields.
    teams: int = 0
    even_teams: int = 0
    split_tiles: int = 0


class Call(NamedTuple):
    """What all the routes of a call have in common."""

    costs: Costs
    routed: bool  # it has several, so each takes only some requests, which needs passes
    adapts: bool  # the backend's schedule knows `Route.even_teams` and `Route.split_tiles`


def team_tokens(problem: Problem, kernel: Kernel, q_len: int) -> int:
    """How many query tokens a team holds. Longer queries are cut into passes of that many."""
    if q_len == 1:
        return 1
    shape = problem.shape
    even = problem.tokens >= _EVEN_QUERIES * problem.batch * problem.max_q_len
    tiles = row_tiles(kernel, shape, q_len)
    if even and tiles <= _MOST_ROW_TILES and 2 * shape.kv_heads * tiles <= kernel.blocks:
        return q_len
    return min(q_len, row_tiles(kernel, shape) * kernel.rows // group_size(shape))


def even_teams(teams: int, batch: int, costs: Costs) -> int:
    """Slightly fewer teams, if equal requests then begin where shares begin."""
    fewest = ceil(teams * costs.even_fit)
    if batch == 1:
        # The merge reads a power of two of splits at once, and a few more would double its threads.
        power = 1 << (teams.bit_length() - 1)
        return power if power >= fewest else teams
    if batch <= teams:
        multiple = teams - teams % batch
        return multiple if multiple >= fewest else teams
    return next((n for n in range(teams, fewest - 1, -1) if batch % n == 0), teams)


def _unsplit_waves(batch: int, teams: int, kernel: Kernel) -> float:
    """In a last wave that leaves blocks more of their SM, they are faster."""
    if batch <= teams:
        return 1
    return ceil_div(batch * kernel.blocks_per_sm, teams) / kernel.blocks_per_sm


def _split_tiles(problem: Problem, kernel: Kernel, held: int, costs: Costs) -> int:
    """What cutting a request costs its teams, in tiles: a restart, and the partial results."""
    shape = problem.shape
    rows = min(kernel.rows, group_size(shape) * held)
    partial_tiles = rows * shape.value_dim * 4 / (kernel.tile * shape.key_bytes)
    return int(costs.restart_tiles + costs.partial_trips * partial_tiles)


def _balanced(problem: Problem, route: Route, passes: int, call: Call) -> Route | None:
    """`route` has the resident teams. None where no request is worth splitting."""
    kernel, resident, costs = route.kernel, route.teams, call.costs
    tiles = most_tiles(problem, kernel.tile)

    # More splits than the merge has in flight would cost it a second trip to memory.
    most = min(resident, passes * MOST_SPLITS_AT_ONCE)
    live = live_teams(route.schedule, most, passes, passes * tiles, kernel.tile)
    even = min(live, even_teams(most, passes, costs)) if passes == problem.batch else live
    slack = _split_tiles(problem, kernel, route.team_tokens, costs) if call.adapts else 0
    # The fuller the GPU is with whole requests, the less a cut can save.
    saved = tiles - 1 - slack * min(1, 2 * passes / resident)
    if problem.lengths_known:
        saved = _unsplit_waves(passes, resident, kernel) * tiles - ceil_div(passes * tiles, even)
    if even == 1 or saved < costs.merge_tiles * (1 + even / resident):
        return None
    if not call.adapts or passes == 1 or route.pass_tokens or problem.lengths_known:
        return route._replace(teams=even, splits=even)
    return route._replace(teams=live, splits=live, even_teams=even, split_tiles=slack)


def _route(problem: Problem, assigned: Assignment, call: Call) -> Route:
    (kernel, schedule, q_lens, chosen, even, slack), shape = assigned, problem.shape
    held = team_tokens(problem, kernel, q_lens[-1])
    cuts = held < q_lens[-1]
    passes = problem.batch + cuts * (problem.tokens // held)
    teams = resident_teams(kernel, shape, held)
    pass_tokens = held if cuts or call.routed else 0
    route = Route(kernel, schedule, q_lens, row_tiles(kernel, shape, held), teams, pass_tokens)
    if chosen:
        return route._replace(teams=chosen, splits=chosen, even_teams=even, split_tiles=slack)
    if isinstance(schedule, Balanced):
        if balanced := _balanced(problem, route, passes, call):
            return balanced
        schedule = UNSPLIT
    tiles = most_tiles(problem, kernel.tile)
    longest = Extent(0, problem.max_keys - 1, problem.max_extra_keys - 1)
    chunks = most_chunks(schedule, tiles, longest, kernel.tile)
    own = problem if held == problem.max_q_len else problem.having(max_q_len=held)
    limit = 0 if cuts else spread_limit(own, kernel, schedule, call.costs)
    if chunks == 1 and not (limit or pass_tokens):
        # The hardware deals blocks to SMs best, but each new block begins with nothing in flight.
        stays = kernel.runs_ahead and tiles <= _SHORT_TILES
        teams = min(problem.batch, teams if stays else _MAX_TEAMS)
    else:
        # A folding kernel's splits are long. Teams without one would crowd the others onto few SMs.
        teams = min(teams, passes * (chunks if kernel.folds and not limit else tiles))
    return route._replace(schedule=schedule, teams=teams, splits=chunks, spread_limit=limit)


def _fitted_route(
    problem: Problem, kernels: Sequence[Kernel], assigned: Assignment, call: Call
) -> Route:
    """On the assigned kernel, or on a shorter one of `kernels` that gives the same bits."""
    route, kernel = _route(problem, assigned, call), assigned.kernel
    is_latent = problem.shape.operator != "decode"
    is_free = kernel.folds or (isinstance(assigned.schedule, Balanced) and not assigned.teams)
    if is_latent and is_free and kernel.rows == 2 * _SHORT_ROWS and halving_pays(route):
        for shorter in kernels:
            if (shorter.family, shorter.rows) == (kernel.family, _SHORT_ROWS):
                return _route(problem, assigned._replace(kernel=shorter), call)
    return route


def _rounds(tokens: int, most: int) -> tuple[range, ...]:
    """Equal ones, of at most `most` tokens."""
    if tokens <= most:
        return (range(tokens),)
    size = ceil_div(tokens, ceil_div(tokens, max(1, most)))
    return tuple(range(first, min(first + size, tokens)) for first in range(0, tokens, size))


def lay_out(
    problem: Problem,
    kernels: Sequence[Kernel],
    assignments: Sequence[Assignment],
    schedule: Schedule,
    costs: Costs,
    backend: str,
) -> Layout:
    """`schedule` is the plan's, from which the merge takes its order under a fixed rule."""
    shape, tokens = problem.shape, problem.tokens
    call = Call(costs, routed=len(assignments) > 1, adapts=backend in ("cuda", "hip"))
    routes = [_fitted_route(problem, kernels, each, call) for each in assignments]
    splits, tallest = max(route.splits for route in routes), routes[-1]
    if splits == 1:
        token_slots, split_slots, ways = 0, 0, 1
    elif isinstance(schedule, Balanced):
        token_slots, split_slots = 1, tallest.team_tokens
        ways = merge_ways(shape, tokens, splits, costs)
        # Large latent batches have a merge of their own, which divides a long request's splits.
        if shape.operator == "decode" and not problem.lengths_known:
            ways = max(ways, uneven_merge_ways(splits))
    else:
        token_slots, split_slots = splits, 1
        ways = invariant_merge_ways(shape, schedule.max_chunks, costs)
    team_slots = splits * split_slots if isinstance(schedule, Balanced) else 0
    rounds = _rounds(
        tokens, (most_slots(shape) - team_slots) // token_slots if splits > 1 else tokens
    )
    if len(rounds) > 1:
        # A round can end within a request, whose tiles then have no one place to be spread from.
        routes = [r._replace(pass_tokens=r.team_tokens, spread_limit=0) for r in routes]
    # A spread tile's result lies at its place on the line, so the gaps take room too.
    spread = [
        (r.spread_limit + r.kernel.gap * problem.batch, r.row_tiles * r.kernel.spread_bytes)
        for r in routes
        if r.spread_limit
    ]
    needs_scratch = splits > 1 or bool(spread)
    # The merge writes the rows of ragged tokens that no request owns, if the split kernel does not.
    fills_unowned = backend in ("cuda", "torch")
    if not needs_scratch and (fills_unowned or not problem.ragged):
        return Layout(tuple(routes), shape.kv_heads, rounds)
    scratch = Scratch.of(shape, tokens, len(rounds[0]) * token_slots + team_slots, spread)
    merges = splits > 1 or problem.ragged
    return Layout(
        tuple(routes), shape.kv_heads, rounds, scratch, merges, token_slots, split_slots, ways
    )
