"""The variant and the grid of the kernel that merges partial results.

Its blocks lie over one token's columns, and over tokens; the kernel strides over the rest.
"""

from collections.abc import Iterator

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
    half_affordable = costs.merge_threads // (2 * columns)
    return 1 << min(_MAX_WAYS - 1, (splits - 1) // _SPLITS_IN_FLIGHT, half_affordable).bit_length()


def uneven_merge_ways(splits: int) -> int:
    """The fewest for a batch in which one request may have nearly all the `splits`."""
    return min(_MAX_WAYS, 1 << ((splits - 1) // (_MOST_TRIPS * _SPLITS_IN_FLIGHT)).bit_length())


def invariant_merge_ways(shape: Shape, max_chunks: int, costs: Costs) -> int:
    """From the rule alone: neither the batch nor the table may change the order of the sum."""
    # Wide heads have longer chunks, so a full batch can afford the ways that a small one needs.
    tokens = _TYPICAL_TOKENS // 2 if is_wide(shape) else _TYPICAL_TOKENS
    return merge_ways(shape, tokens, max_chunks, costs)


# A merge, its blocks across, how many rows of them the device holds, and the rows of a token.
_Candidate = tuple[Variant, int, int, int]


class NativeMerges:
    """Those of one layer."""

    def __init__(self, shape: Shape, target: Target, sm_count: int) -> None:
        self._own, self._sm_count = native_variants(target), sm_count
        self._columns = shape.q_heads * shape.value_dim // _COLUMN_DIMS
        self._heads, self._latent = shape.q_heads, None
        if shape.operator != "decode":
            self._latent = self._own.get(LATENT_MERGE)
        self._choices: dict[tuple[int, bool], list[_Candidate]] = {}

    def choose(self, tokens: int, ways: int, grouped: bool) -> tuple[Variant, tuple[int, int]]:
        """The first whose blocks for all tokens the device holds at once, or else the last."""
        if (choices := self._choices.get((ways, grouped))) is None:
            choices = self._choices[ways, grouped] = [*self._candidates(ways, grouped)]
        for variant, across, resident, parts in choices:
            if parts * tokens <= resident:
                return variant, (across, parts * tokens)
        return variant, (across, resident or 1)

    def _candidates(self, ways: int, grouped: bool) -> Iterator[_Candidate]:
        def candidate(variant: Variant, across: int, parts: int = 1) -> _Candidate:
            return variant, across, variant.blocks_per_sm * self._sm_count // across, parts

        usual = self._own[MERGE]
        across = ceil_div(self._columns * ways, usual.threads)
        if grouped:
            yield candidate(self._own.get(MERGE_OF_PARTS, usual), across)
            return
        if small := self._own.get(SMALL_MERGES[ways]):
            yield candidate(small, across)
        yield candidate(usual, across)
        if self._latent and ways == 1:
            yield candidate(self._latent, ceil_div(self._heads, self._latent.rows), _LATENT_PARTS)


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
