"""Where things lie in a call's scratch, and how much of it a plan can need."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from .._problem.shapes import Shape
from .._spec.targets import Costs
from .folding import most_spread_tiles
from .kernels import Kernel, resident_teams
from .rules import Balanced, Schedule, ceil_div
from .schedule import Extent, most_chunks

_SCRATCH_ALIGNMENT = 256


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


def scratch_bound(
    shape: Shape, kernels: Sequence[Kernel], schedule: Schedule, rows: int, keys: int, costs: Costs
) -> int:
    """Bytes enough for any call with up to `rows` query tokens and `keys` keys a request."""

    def slots(kernel: Kernel) -> int:
        if isinstance(schedule, Balanced):
            spare = kernel.blocks * costs.ragged_oversubscription * kernel.rows // shape.q_heads
            return rows + min(spare, resident_teams(kernel, shape) * rows)
        # Main and extra may each end in a partial tile.
        tiles = ceil_div(keys, kernel.tile) + (shape.operator == "sparse_decode")
        chunks = most_chunks(schedule, tiles, Extent(0, keys - 1), kernel.tile)
        return rows * chunks if chunks > 1 else 0

    most = max(map(slots, kernels))
    spread = [(most_spread_tiles(k), k.spread_bytes) for k in kernels if k.folds]
    return max(Scratch.of(shape, rows, most, *tiles).size for tiles in [(0, 0), *spread])
