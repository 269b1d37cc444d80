"""The variant and the grid of the kernel that merges partial results.

Its blocks lie over one token's columns, and over tokens; the kernel strides over the rest.
"""

from .._problem.problem import Problem
from .._problem.shapes import Shape
from .._spec.targets import Costs, Target
from .._spec.variants import triton
from .._spec.variants.cuda import MERGE_OF_PARTS, SMALL_MERGES
from .._spec.variants.cuda.latent import LATENT_MERGE
from .._spec.variants.variant import MERGE, Variant
from .kernels import native_variants
from .policies import is_wide
from .rules import Balanced, Schedule, ceil_div

_COLUMN_DIMS = 4  # a native merge thread holds this many dims of one head
_SPLITS_IN_FLIGHT = 8  # of one such thread
_MAX_WAYS = 32
MOST_SPLITS_AT_ONCE = _MAX_WAYS * _SPLITS_IN_FLIGHT
_MOST_TRIPS = 5  # to memory, one after another, for a request that fills all teams
_LATENT_PARTS = 4  # into which latent_merge/kernel.cu divides a token with many splits
_TYPICAL_TOKENS = 16  # stands in for the batch where that must not affect the merge


def merge_ways(shape: Shape, tokens: int, splits: int, costs: Costs) -> int:
    """Threads for each column: enough to have all `splits` in flight, while the merge is small."""
    columns = tokens * shape.q_heads * shape.value_dim // _COLUMN_DIMS
    wanted = 1 << ((splits - 1) // _SPLITS_IN_FLIGHT).bit_length()
    affordable = 1 << max(0, (costs.merge_threads // columns).bit_length() - 1)
    return min(_MAX_WAYS, wanted, affordable)


def uneven_merge_ways(splits: int) -> int:
    """The fewest for a batch in which one request may have nearly all the `splits`."""
    return min(_MAX_WAYS, 1 << ((splits - 1) // (_MOST_TRIPS * _SPLITS_IN_FLIGHT)).bit_length())


def invariant_merge_ways(shape: Shape, max_chunks: int, costs: Costs) -> int:
    """From the rule alone: neither the batch nor the table may change the order of the sum."""
    # Wide heads have longer chunks, so a full batch can afford the ways that a small one needs.
    tokens = _TYPICAL_TOKENS // 2 if is_wide(shape) else _TYPICAL_TOKENS
    return merge_ways(shape, tokens, max_chunks, costs)


class NativeMerges:
    """Those of one layer."""

    def __init__(self, shape: Shape, target: Target, sm_count: int) -> None:
        self._own, self._sm_count = native_variants(target), sm_count
        self._columns = shape.q_heads * shape.value_dim // _COLUMN_DIMS
        self._heads, self._latent = shape.q_heads, None
        if shape.operator != "decode":
            self._latent = self._own.get(LATENT_MERGE)

    def choose(self, tokens: int, ways: int, grouped: bool) -> tuple[Variant, tuple[int, int]]:
        """A small one, if the device holds its blocks for all tokens at once."""
        usual = self._own[MERGE]
        across = -(-self._columns * ways // usual.threads)
        small = None if grouped else self._own.get(SMALL_MERGES[ways])
        if small and across * tokens <= small.blocks_per_sm * self._sm_count:
            return small, (across, tokens)
        variant = self._own.get(MERGE_OF_PARTS, usual) if grouped else usual
        resident = self._resident(variant, across)
        if self._latent and resident < tokens and ways == 1 and not grouped:
            across = -(-self._heads // self._latent.rows)
            down = min(_LATENT_PARTS * tokens, self._resident(self._latent, across))
            return self._latent, (across, down)
        return variant, (across, min(tokens, resident))

    def _resident(self, variant: Variant, across: int) -> int:
        return max(1, variant.blocks_per_sm * self._sm_count // across)


def triton_merge(
    problem: Problem, schedule: Schedule, teams: int, ways: int, target: Target, sm_count: int
) -> tuple[Variant, tuple[int, int]]:
    """The first variant that reads a row's likely splits at once, or else the last."""
    if isinstance(schedule, Balanced):
        # Those of an even batch, or as many as the rows leave threads for.
        likely = max(ceil_div(teams, problem.batch), min(teams, 4 * ways))
    else:
        # From the rule alone, since it fixes the order of the sum.
        likely = ceil_div(schedule.max_chunks, 4)
    merges = triton.merge_variants(target)
    variant = next((v for v in merges if triton.constants_of(v).ways >= likely), merges[-1])
    shape = problem.shape
    across = shape.q_heads * ceil_div(shape.value_dim, triton.constants_of(variant).dims)
    resident = variant.blocks_per_sm * sm_count
    return variant, (across, min(problem.tokens, ceil_div(resident, across)))
