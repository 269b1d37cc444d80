"""Lays one call out on the GPU: its kernel, grid and scratch. Uses only what the host knows."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, Self

from .._problem.problem import Problem
from .._problem.shapes import Shape, group_size
from .._spec.variants.variant import Variant
from .rules import UNSPLIT, Balanced, Positional, Schedule, SplitConfig, ceil_div
from .schedule import Extent, Split, line_tiles, live_teams, positional_chunk, split_batch

# Ragged queries leave row tiles idle, so their teams may oversubscribe the GPU by this much.
_RAGGED_OVERSUBSCRIPTION = 4
# The share of the GPU worth keeping when teams are dropped to fit the batch evenly.
_EVEN_FIT = 0.85
# What a merge costs, in one block's tiles: this much, and as much again if every team leaves a
# partial result.
_MERGE_TILES = 2.25
_FINISHER_KEYS = 72  # what its launch costs, in one block's keys
_SPREAD_BYTES = 48 << 20  # of scratch, for the results of spread tiles
_SHORT_ROWS = 8
_MAX_TEAMS = 2**15
MERGE_COLUMN_DIMS = 4  # a merge thread holds this many dims of one head
_SPLITS_IN_FLIGHT = 8  # of one merge thread
_MERGE_THREADS = 2**16
_MAX_MERGE_WAYS = 32
_TYPICAL_TOKENS = 16  # stands in for the batch where that must not affect the merge
_SCRATCH_ALIGNMENT = 256


@dataclass(frozen=True)
class Kernel:
    """A split kernel as planning sees it; `Variant` explains the fields."""

    name: str
    rows: int
    tile: int
    blocks: int  # how many the whole device holds at once
    family: str
    gap: int = 0
    blocks_per_sm: int = 1
    spread_bytes: int = 0
    spread_cost: float = field(default=0, compare=False)  # it changes no result

    @classmethod
    def of(cls, variant: Variant, sm_count: int) -> Self:
        per_sm, family = variant.blocks_per_sm, variant.family or variant.name
        name, blocks = variant.name, per_sm * sm_count
        spread = variant.spread_bytes, variant.spread_cost
        return cls(name, variant.rows, variant.tile, blocks, family, variant.gap, per_sm, *spread)

    @property
    def folds(self) -> bool:
        return self.spread_bytes > 0


class Scratch(NamedTuple):
    """Byte offsets in scratch; `abi.SCALARS` describes its contents."""

    lse_offset: int = 0
    out_offset: int = 0
    size: int = 0
    place_offset: int = 0
    tile_result_offset: int = 0

    @classmethod
    def of(cls, shape: Shape, tokens: int, slots: int, tiles: int = 0, tile_bytes: int = 0) -> Self:
        """With room for `tiles` spread ones."""

        def after(start: int, size: int) -> int:
            return start + ceil_div(size, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT

        lses = after(0, tokens * 8)
        outs = after(lses, slots * shape.q_heads * 4)
        end = outs + slots * shape.q_heads * shape.value_dim * 4
        if not tiles:
            return cls(lses, outs, end)
        results = after(end, tiles * 4)
        return cls(lses, outs, results + tiles * tile_bytes, end, results)


@dataclass(frozen=True)
class Launch:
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
        return split_batch(self.schedule, extents, self.kernel.tile, self.teams, self.kernel.gap)


def _best_fit(kernels: Sequence[Kernel], rows: int) -> Kernel:
    """The tallest kernel that `rows` fill by more than half."""
    return next((k for k in reversed(kernels) if 2 * rows > k.rows), kernels[0])


def choose_kernel(kernels: Sequence[Kernel], shape: Shape, q_len: int, invariant: bool) -> Kernel:
    """Where results must be `invariant`, the heads alone pick the family."""
    if invariant:
        family = _best_fit(kernels, group_size(shape)).family
        kernels = [kernel for kernel in kernels if kernel.family == family]
    return _best_fit(kernels, group_size(shape) * q_len)


def resident_teams(kernel: Kernel, shape: Shape, q_len: int = 1) -> int:
    row_tiles = ceil_div(group_size(shape) * q_len, kernel.rows)
    return max(1, kernel.blocks // (shape.kv_heads * row_tiles))


def _even_teams(teams: int, batch: int) -> int:
    """Slightly fewer teams, if equal requests then begin where shares begin."""
    fewest = max(1, int(teams * _EVEN_FIT))
    if batch == 1:
        # The merge reads a power of two of splits at once, and a few more would double its threads.
        power = 1 << (teams.bit_length() - 1)
        return power if power >= fewest else teams
    fits = (n for n in range(teams, fewest - 1, -1) if n % batch == 0 or batch % n == 0)
    return next(fits, teams)


def _most_tiles(problem: Problem, tile: int) -> int:
    tiles = ceil_div(problem.max_keys, tile) + ceil_div(problem.max_extra_keys, tile)
    if problem.window:
        # A window need not begin on a tile.
        tiles = min(tiles, ceil_div(problem.window + problem.max_q_len - 1, tile) + 1)
    return max(1, tiles)


def _most_chunks(schedule: Schedule, tiles: int, longest: Extent, tile: int) -> int:
    assert not isinstance(schedule, Balanced)
    if isinstance(schedule, Positional):
        return positional_chunk(schedule, max(1, longest.end, longest.extra) // tile, tile) + 1
    shortest = ceil_div(schedule.chunk_tokens, tile) if isinstance(schedule, SplitConfig) else 1
    return min(schedule.max_chunks, ceil_div(tiles, shortest))


def _merge_ways(shape: Shape, tokens: int, splits: int) -> int:
    """Enough to have all of `splits` in flight at once, while the merge stays small."""
    columns = tokens * shape.q_heads * shape.value_dim // MERGE_COLUMN_DIMS
    wanted = 1 << (ceil_div(splits, _SPLITS_IN_FLIGHT) - 1).bit_length()
    affordable = 1 << max(0, (_MERGE_THREADS // columns).bit_length() - 1)
    return min(_MAX_MERGE_WAYS, wanted, affordable)


def _unsplit_rounds(batch: int, teams: int, kernel: Kernel) -> float:
    """In a last round that leaves blocks more of their SM, they are faster."""
    if batch <= teams:
        return 1
    return ceil_div(batch * kernel.blocks_per_sm, teams) / kernel.blocks_per_sm


def _balanced_teams(problem: Problem, kernel: Kernel, schedule: Balanced) -> int | None:
    """None where no request is worth splitting."""
    shape, batch = problem.shape, problem.batch
    teams = resident_teams(kernel, shape, problem.max_q_len)
    if problem.ragged:
        spare = kernel.blocks * _RAGGED_OVERSUBSCRIPTION * kernel.rows
        teams = min(resident_teams(kernel, shape), spare // (shape.q_heads * problem.max_q_len))
    if teams < 2:
        return None
    tiles = _most_tiles(problem, kernel.tile)
    # More splits than the merge has in flight would cost it a second trip to memory.
    used = _even_teams(min(teams, batch * _MAX_MERGE_WAYS * _SPLITS_IN_FLIGHT), batch)
    used = live_teams(schedule, used, batch, batch * tiles, kernel.tile)
    saved: float = tiles - 1
    if problem.lengths_known:
        saved = _unsplit_rounds(batch, teams, kernel) * tiles - ceil_div(batch * tiles, used)
    return used if used > 1 and saved >= _MERGE_TILES * (1 + used / teams) else None


def _most_spread_tiles(kernel: Kernel) -> int:
    """Of all row tiles together."""
    return _SPREAD_BYTES // kernel.spread_bytes


def _spread_limit(problem: Problem, kernel: Kernel, schedule: Schedule, row_tiles: int) -> int:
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
        cost = _FINISHER_KEYS / kernel.tile + kernel.spread_cost * line / teams
        return longest < ceil_div(line, teams) + cost

    addressable = problem.batch * _most_tiles(problem, kernel.tile)
    lines = range(1, min(addressable, _most_spread_tiles(kernel) // row_tiles) + 1)
    limit = bisect_left(lines, True, key=loses)
    return limit if limit >= (addressable if problem.lengths_known else problem.batch) else 0


def _lay_out_on(problem: Problem, kernel: Kernel, schedule: Schedule) -> Launch:
    shape, q_len = problem.shape, problem.max_q_len
    tiling = (shape.kv_heads, ceil_div(group_size(shape) * q_len, kernel.rows))
    if isinstance(schedule, Balanced):
        if teams := _balanced_teams(problem, kernel, schedule):
            ways = _merge_ways(shape, problem.tokens, teams)
            scratch = Scratch.of(shape, problem.tokens, problem.tokens + teams * q_len)
            return Launch(
                kernel, schedule, *tiling, teams, teams, 1, q_len, ways, scratch, merges=True
            )
        schedule = UNSPLIT
    tiles = _most_tiles(problem, kernel.tile)
    longest = Extent(0, problem.max_keys - 1, problem.max_extra_keys - 1)
    chunks = _most_chunks(schedule, tiles, longest, kernel.tile)
    limit = _spread_limit(problem, kernel, schedule, tiling[1])
    if chunks == 1 and not limit:
        # The merge also writes the rows of ragged tokens that no request owns.
        scratch = Scratch.of(shape, problem.tokens, 0) if problem.ragged else Scratch()
        teams = min(problem.batch, _MAX_TEAMS)
        return Launch(kernel, schedule, *tiling, teams, scratch=scratch, merges=problem.ragged)
    teams = resident_teams(kernel, shape, 1 if problem.ragged else q_len)
    # A folding kernel's splits are long. Teams without one would crowd the others onto few SMs.
    teams = min(teams, problem.batch * (chunks if kernel.folds and not limit else tiles))
    # From the rule alone: the table's width must not change the order of the sum.
    ways = _merge_ways(shape, _TYPICAL_TOKENS, schedule.max_chunks)
    slots = problem.tokens * chunks if chunks > 1 else 0
    scratch = Scratch.of(shape, problem.tokens, slots, limit, tiling[1] * kernel.spread_bytes)
    merges = chunks > 1 or problem.ragged
    return Launch(kernel, schedule, *tiling, teams, chunks, chunks, 1, ways, scratch, merges, limit)


def lay_out(
    problem: Problem, kernels: Sequence[Kernel], kernel: Kernel, schedule: Schedule
) -> Launch:
    """On `kernel`, or on a shorter one of `kernels` that gives the same bits."""
    launch = _lay_out_on(problem, kernel, schedule)
    # Half the rows make a latent tile faster, and an idle GPU has blocks for the other half.
    is_latent = problem.shape.operator != "decode"
    may_shorten = is_latent and (kernel.folds or isinstance(schedule, Balanced))
    if may_shorten and kernel.rows == 2 * _SHORT_ROWS and 2 * prod(launch.grid) <= kernel.blocks:
        for shorter in kernels:
            if (shorter.family, shorter.rows) == (kernel.family, _SHORT_ROWS):
                return _lay_out_on(problem, shorter, schedule)
    return launch


def scratch_bound(
    shape: Shape, kernels: Sequence[Kernel], schedule: Schedule, rows: int, keys: int
) -> int:
    """Bytes enough for any call with up to `rows` query tokens and `keys` keys a request."""

    def slots(kernel: Kernel) -> int:
        if isinstance(schedule, Balanced):
            spare = kernel.blocks * _RAGGED_OVERSUBSCRIPTION * kernel.rows // shape.q_heads
            return rows + min(spare, resident_teams(kernel, shape) * rows)
        # Main and extra may each end in a partial tile.
        tiles = ceil_div(keys, kernel.tile) + (shape.operator == "sparse_decode")
        chunks = _most_chunks(schedule, tiles, Extent(0, keys - 1), kernel.tile)
        return rows * chunks if chunks > 1 else 0

    most = max(map(slots, kernels))
    spread = [(_most_spread_tiles(k), k.spread_bytes) for k in kernels if k.folds]
    return max(Scratch.of(shape, rows, most, *tiles).size for tiles in [(0, 0), *spread])
