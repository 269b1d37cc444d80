"""What one compiled kernel is."""

from dataclasses import dataclass, field
from typing import NamedTuple

MERGE = "merge"


class KernelKey(NamedTuple):
    """The part of a shape that selects kernels."""

    operator: str  # "decode", "mla_decode" or "sparse_decode"
    dtype: str  # the query's, as torch names it: "bfloat16"
    cache: str  # a dtype name, or the packed formats "v4" and "v32"
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class Variant:
    """One code object: a source file compiled with fixed constants."""

    name: str
    backend: str  # "cuda", "hip" or "triton"
    source: str  # within kernels/<backend>
    threads: int
    blocks_per_sm: int  # the build checks that this many fit
    defines: dict[str, int | str] = field(default_factory=dict, hash=False)
    # The rest describes split kernels; helpers such as the merge serve no key.
    serves: tuple[KernelKey, ...] = ()
    rows: int = 0  # (query, head) pairs of one KV head that a block holds
    tile: int = 0  # keys; splits begin at multiples of it
    gap: int = 0  # what it costs a block to begin another request, in tiles
    # Variants of one family give each row the same bits, so a batch-invariant policy may switch
    # between them. Empty: a family of its own.
    family: str = ""
    # A folding kernel can spread the tiles of a split over blocks with no change in any bit.
    # `finisher` names the variant that then adds them up.
    spread_bytes: int = 0  # what a spread tile leaves in scratch; 0 where it does not fold
    spread_cost: float = 0  # what spreading adds to a tile's time, in tiles
    finisher: str = ""
    dims: int = 0  # of a finisher: those of each row that a block holds
