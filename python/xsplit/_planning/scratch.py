"""Where things lie in a call's scratch, and how much of it a plan can need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from .._problem.shapes import Shape
from .kernels import Kernel, resident_teams
from .rules import Balanced, Schedule, ceil_div
from .schedule import Extent, most_chunks

_SCRATCH_ALIGNMENT = 256
_MOST_PARTIAL_BYTES = 768 << 20  # a call that could leave more runs in rounds
_SPREAD_BYTES = 48 << 20  # for the results of spread tiles


def most_slots(shape: Shape) -> int:
    """A slot holds one split of one token, for all heads."""
    return _MOST_PARTIAL_BYTES // (shape.q_heads * (shape.value_dim + 1) * 4)


def most_spread_tiles(kernel: Kernel) -> int:
    """How many tiles' results fit in scratch, of all row tiles together."""
    return _SPREAD_BYTES // kernel.spread_bytes


def _aligned(size: int) -> int:
    return size + -size % _SCRATCH_ALIGNMENT


@dataclass(slots=True)
class Scratch:
    """Byte offsets in scratch; `abi.SCALARS` describes its contents."""

    lse_offset: int = 0
    out_offset: int = 0
    size: int = 0
    place_offset: int = 0
    tile_result_offset: int = 0

    @classmethod
    def of(
        cls, shape: Shape, tokens: int, slots: int, spread: Sequence[tuple[int, int]] = ()
    ) -> Self:
        """With room for any one of `spread`: a count of tiles, and the bytes that each leaves."""
        rows = slots * shape.q_heads
        lses = _aligned(tokens * 8)
        outs = lses + _aligned(rows * 4)
        end = outs + rows * shape.value_dim * 4
        if not spread:
            return cls(lses, outs, end)
        results = end + _aligned(max(count for count, _ in spread) * 4)
        return cls(lses, outs, results + max(n * size for n, size in spread), end, results)


def scratch_bound(
    shape: Shape, rules: Sequence[tuple[Kernel, Schedule]], rows: int, keys: int
) -> int:
    """Bytes enough for any call with up to `rows` query tokens and `keys` keys a request."""

    def slots(kernel: Kernel, schedule: Schedule) -> int:
        if isinstance(schedule, Balanced):
            held = kernel.blocks * kernel.rows // shape.q_heads
            of_teams = min(held, resident_teams(kernel, shape) * rows)
            return min(rows + of_teams, max(most_slots(shape), 1 + of_teams))
        # Main and extra may each end in a partial tile.
        tiles = ceil_div(keys, kernel.tile) + (shape.operator == "sparse_decode")
        chunks = most_chunks(schedule, tiles, Extent(0, keys - 1), kernel.tile)
        return min(rows * chunks, max(most_slots(shape), chunks)) if chunks > 1 else 0

    spread = [(most_spread_tiles(k), k.spread_bytes) for k, _ in rules if k.folds]
    return Scratch.of(shape, rows, max(slots(*rule) for rule in rules), spread).size
