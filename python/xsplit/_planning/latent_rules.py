"""The rules of the native latent kernels: their fixed chunks, short blocks and merge."""

from math import ceil

from .._problem.shapes import Shape, SparseShape
from .._spec.targets import Target
from .._spec.variants.cuda.latent import LATENT_MERGE
from .._spec.variants.variant import Variant
from .kernels import Kernel, native_variants, row_tiles
from .layout import Route
from .rules import ceil_div

TALL_ROWS = 64
_LISTED_KEYS_OF_A_ROW = 32  # in a chunk; they take about ten times the bytes of its partial result
# A lone request then takes under twice the time that all the teams would. More chunks would make a
# large batch run in more rounds.
_LONE_SHARE = 0.6
_MERGE_PARTS = 4  # into which latent_merge/kernel.cu divides a token with many splits


def latent_chunk(shape: Shape, kernel: Kernel, q_len: int) -> int:
    """Each chunk costs a restart and a partial result, but a small batch waits for its longest."""
    if isinstance(shape, SparseShape):
        return _LISTED_KEYS_OF_A_ROW * kernel.rows
    # Fewer teams need fewer chunks to be busy, and the short kernels spread at less cost.
    return 1024 if kernel.rows == TALL_ROWS and row_tiles(kernel, shape, q_len) == 1 else 2048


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


def latent_merge(
    shape: Shape, tokens: int, target: Target, sm_count: int
) -> tuple[Variant, tuple[int, int]] | None:
    """It stands in for a merge of one way whose blocks the device does not hold at once."""
    variant = native_variants(target).get(LATENT_MERGE)
    if not variant or shape.operator == "decode":
        return None
    across = ceil_div(shape.q_heads, variant.rows)
    resident = max(1, variant.blocks_per_sm * sm_count // across)
    return variant, (across, min(_MERGE_PARTS * tokens, resident))
