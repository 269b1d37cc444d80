"""How many query tokens a team holds, and how many teams share a balanced line."""

from math import ceil

from .._problem.problem import Problem
from .._problem.shapes import Shape, group_size
from .._spec.targets import Costs
from .kernels import Kernel, row_tiles
from .layout import Route
from .merge import MOST_SPLITS_AT_ONCE
from .rules import ceil_div
from .schedule import live_teams, most_tiles

SHORT_TILES = 32  # requests of no more are balanced well enough when teams take them in turn
# With short requests a restart costs more than the teams that it takes to avoid it, where each SM
# has several blocks.
_SHORT_EVEN_FIT = 0.5
# The blocks of a team read the same keys together, so L2 serves all but one. Beyond this many row
# tiles that saves less than the keys which passes skip.
_MOST_ROW_TILES = 4
_FEW_KEYS = 7000  # of a team; with more, reading them twice costs more than the merge saves
_EVEN_QUERIES = 0.75  # ragged queries that fill this share of batch x max_q_len count as equal


def has_even_queries(problem: Problem) -> bool:
    q_len = problem.max_q_len
    return q_len == 1 or problem.tokens >= _EVEN_QUERIES * problem.batch * q_len


def team_tokens(shape: Shape, kernel: Kernel, q_len: int, even_queries: bool) -> int:
    """Longer queries are cut into passes of that many."""
    tiles = row_tiles(kernel, shape, q_len)
    if even_queries and tiles <= _MOST_ROW_TILES and 2 * shape.kv_heads * tiles <= kernel.blocks:
        return q_len
    return min(q_len, row_tiles(kernel, shape) * kernel.rows // group_size(shape))


def even_teams(teams: int, batch: int, fit: float) -> int:
    """Fewer teams, down to `fit` of them, if equal requests then begin where shares begin."""
    fewest = ceil(teams * fit)
    if batch == 1:
        # The merge reads a power of two of splits at once, and a few more would double its threads.
        power = 1 << (teams.bit_length() - 1)
        return power if power >= fewest else teams
    if batch <= teams:
        multiple = teams - teams % batch
        return multiple if multiple >= fewest else teams
    return next((n for n in range(teams, fewest - 1, -1) if batch % n == 0), teams)


def has_few_keys(problem: Problem, halved: Route) -> bool:
    """Whether a kernel of half the rows is faster. It reads keys twice, but has half the splits."""
    tile = halved.kernel.tile
    keys = problem.batch * most_tiles(problem, tile) * tile
    return problem.batch <= halved.teams and keys <= _FEW_KEYS * halved.teams


def split_tiles(shape: Shape, route: Route, costs: Costs) -> int:
    """What cutting a request costs its teams, in tiles: a restart, and the partial results."""
    kernel = route.kernel
    rows = min(kernel.rows, group_size(shape) * route.team_tokens)
    partial_tiles = rows * shape.value_dim * 4 / (kernel.tile * shape.key_bytes)
    return int(costs.restart_tiles + costs.partial_trips * partial_tiles)


def _unsplit_waves(batch: int, teams: int, kernel: Kernel) -> float:
    """In a last wave that leaves blocks more of their SM, they are faster."""
    if batch <= teams:
        return 1
    return ceil_div(batch * kernel.blocks_per_sm, teams) / kernel.blocks_per_sm


def balanced(problem: Problem, route: Route, passes: int, tiles: int, costs: Costs) -> Route | None:
    """None where no request is worth splitting.

    `route` has the resident teams, and `split_tiles` if the backend's schedule knows them.
    """
    kernel, schedule, resident, slack = route.kernel, route.schedule, route.teams, route.split_tiles
    # The fuller the GPU is with whole requests, the less a cut can save.
    saved = tiles - 1 - slack * min(1, 2 * passes / resident)
    if saved < costs.merge_tiles and not problem.lengths_known:
        return None
    # More splits than the merge has in flight would cost it a second trip to memory.
    most = min(resident, passes * MOST_SPLITS_AT_ONCE)
    even = live = live_teams(schedule, most, passes, passes * tiles, kernel.tile)
    if passes == problem.batch:
        short = tiles <= SHORT_TILES and kernel.blocks_per_sm > 1 and 1 < passes <= most
        even = min(live, even_teams(most, passes, _SHORT_EVEN_FIT if short else costs.even_fit))
    if problem.lengths_known:
        saved = _unsplit_waves(passes, resident, kernel) * tiles - ceil_div(passes * tiles, even)
    if even == 1 or saved < costs.merge_tiles * (1 + even / resident):
        return None
    if not slack or passes == 1 or route.pass_tokens or problem.lengths_known:
        return route.sized(schedule, even, even)
    return route.sized(schedule, live, live, 0, even, slack)
