"""What one compiled kernel is."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..forms import Form
from ..operators import FEATURES

MERGE = "merge"


class KernelKey(NamedTuple):
    """The part of a shape that selects kernels."""

    operator: str  # "decode", "mla_decode" or "sparse_decode"
    dtype: str  # the query's, as torch names it: "bfloat16"
    cache: str  # a row of the table of cache formats
    head_dim: int
    value_dim: int


@dataclass(frozen=True)
class Folding:
    """How a split kernel spreads the tiles of a split over blocks with no change in any bit."""

    spread_bytes: int  # what a spread tile leaves in scratch
    spread_cost: float  # what spreading adds to a tile's time, in tiles
    finish_cost: float  # what a tile adds to the time of its split's finisher, in tiles
    finisher: str  # the variant that adds the tiles' results up
    finisher_dims: int  # how many dims of each row a block of the finisher holds


class Pace(NamedTuple):
    """The measured times of a block of a split kernel that has its SM to itself."""

    start_us: float  # of a call, but for its tiles and results
    tile_us: float
    restart_us: float  # from one split to the next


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
    least_rows: int = 0  # with fewer a shorter kernel is faster; 0 means over half of `rows`
    runs_ahead: bool = False  # it loads its next split while it ends the last
    takes_groups: bool = False  # of shared prefixes; the tallest native kernel of a shape must
    # Variants of one family give each row the same bits, so a batch-invariant policy may switch
    # between them. Empty: a family of its own.
    family: str = ""
    folding: Folding | None = None
    form: Form = Form.GENERAL  # plans name that one, and a launch takes the form of its call
    pace: Pace | None = None
    features: tuple[str, ...] = ()  # that it honours; it is never given a call that sets another

    def __post_init__(self) -> None:
        if self.serves and not self.features:
            raise ValueError(f"{self.name} must declare its features; see variants/features.py")
        if unknown := set(self.features) - FEATURES:
            raise ValueError(f"{self.name} declares {sorted(unknown)}, which no operator has")

    def name_in(self, form: Form) -> str:
        return self.name + "_" + form

    def in_form(self, form: Form) -> "Variant":
        return replace(self, name=self.name_in(form), form=form)

    @property
    def spread_bytes(self) -> int:
        """0 where it does not fold."""
        return self.folding.spread_bytes if self.folding else 0
