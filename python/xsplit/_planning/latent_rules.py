"""The rules of the native latent kernels: their fixed chunks and short blocks."""

from math import ceil

from .._problem.shapes import Shape, SparseShape
from .kernels import Kernel
from .layout import Route

TALL_ROWS = 64
_LEAST_CHUNK, _MOST_CHUNK, _KEYS_OF_A_ROW = 512, 2048, 16
# A lone request then takes under twice the time that all the teams would. More chunks would make a
# large batch run in more rounds.
_LONE_SHARE = 0.6


def latent_chunk(shape: Shape, kernel: Kernel, q_len: int) -> int:
    """Each chunk costs a restart and a partial result, but a small batch waits for its longest."""
    if kernel.rows < TALL_ROWS:
        # Blocks that share an SM are slower, and there are more of them to keep busy.
        dense = _MOST_CHUNK // kernel.blocks_per_sm
        return _LEAST_CHUNK if isinstance(shape, SparseShape) else dense
    # Fewer rows leave less to merge, and have more teams to keep busy.
    keys = _KEYS_OF_A_ROW * shape.q_heads * q_len
    return min(_MOST_CHUNK, max(_LEAST_CHUNK, 1 << (keys - 1).bit_length()))


def lone_chunks(teams: int) -> int:
    """How many chunks of one length a dense request should have at most."""
    return ceil(_LONE_SHARE * teams)


def halving_pays(route: Route) -> bool:
    """Half the rows make a tile faster, unless twice the blocks then begin to share SMs."""
    kernel, blocks = route.kernel, route.row_tiles * route.teams
    if route.spread_limit or kernel.blocks_per_sm == 1:
        return 2 * blocks <= kernel.blocks
    sms = kernel.blocks // kernel.blocks_per_sm
    # Behind a merge, blocks go wherever they fit, and share SMs once they could fill half of them.
    apart = sms // 2 if route.splits > 1 else sms
    return 2 * blocks <= apart or (blocks > apart and 2 * blocks <= kernel.blocks)
