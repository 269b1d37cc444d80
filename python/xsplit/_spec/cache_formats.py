"""How a cache encodes its tokens: the one table that checks, torch and all kernels read.

How keys are found, through pages or lists, is the operator's matter and no part of a format.
The build reads this module, so it does not import torch; `formats.py` gives torch's view of it.
"""

from enum import Enum, auto
from typing import NamedTuple

from .operators import DECODE, MLA, OPERATORS, SPARSE


class Element(NamedTuple):
    """A kind of stored number."""

    name: str  # of its torch dtype
    symbol: str  # in the device's `enum class Element`
    bits: int
    largest: float = 0  # what a writer scales a group's largest magnitude to


BFLOAT16 = Element("bfloat16", "kBfloat16", 16)
FLOAT16 = Element("float16", "kFloat16", 16)
E4M3FN = Element("float8_e4m3fn", "kE4m3fn", 8, 448.0)
E4M3FNUZ = Element("float8_e4m3fnuz", "kE4m3fnuz", 8, 224.0)
E5M2 = Element("float8_e5m2", "kE5m2", 8)
E8M0 = Element("float8_e8m0fnu", "kE8m0", 8)  # an exponent alone, worth 2 ** (byte - 127)
FLOAT32 = Element("float32", "kFloat32", 32)
E2M1 = Element("float4_e2m1fn_x2", "kE2m1", 4, 6.0)  # two to a byte, the even dim in the low half
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; 8 adds the sign
LEAST_BLOCK_SCALE = 2.0**-9  # the least positive e4m3fn, so that a writer never stores 0


class Place(Enum):
    """Where a token's scales lie."""

    RECORD = auto()  # between its codes and its tail
    PAGE_END = auto()  # after the records of all the page's tokens, which lie close together
    OWN_TENSOR = auto()


class Scales(NamedTuple):
    """One multiplier for each group of a token's coded dims."""

    element: Element
    group_dims: int
    place: Place
    spare_bytes: int = 0  # after a token's scales


class Record(NamedTuple):
    """The sizes and byte offsets of one token of one head. Its codes come first."""

    coded_dims: int
    code_bytes: int
    group_dims: int
    scale_bytes: int
    tail_offset: int
    record_bytes: int  # without the scales that lie elsewhere
    token_bytes: int  # with them


class CacheFormat(NamedTuple):
    """A cache of plain elements goes by their dtype's name, and a packed one by its own."""

    name: str
    element: Element
    operators: tuple[str, ...]  # that take it
    scales: Scales | None = None
    head_dim: int = 0  # that a packed format fixes
    tail_dims: int = 0  # the last dims of a token, which are bfloat16 and have no scale

    @property
    def packed(self) -> bool:
        """Its tensor is of bytes, and holds codes and scales together."""
        return self.scales is not None and self.scales.place is not Place.OWN_TENSOR

    @property
    def scales_end_page(self) -> bool:
        return self.scales is not None and self.scales.place is Place.PAGE_END

    @property
    def symbol(self) -> str:
        """In the device's `enum class Format`."""
        return "k" + self.name.title().replace("_", "") if self.scales else "kPlain"

    def record(self, dims: int = 0) -> Record:
        """Of a token that is `dims` wide, or as wide as the format fixes."""
        coded = (dims or self.head_dim) - self.tail_dims
        codes, tail = coded * self.element.bits // 8, self.tail_dims * BFLOAT16.bits // 8
        group_dims = scale_bytes = inside = 0
        if scales := self.scales:
            group_dims = scales.group_dims
            scale_bytes = coded // group_dims * scales.element.bits // 8 + scales.spare_bytes
            inside = scale_bytes if scales.place is Place.RECORD else 0
        sizes = codes + inside + tail, codes + scale_bytes + tail
        return Record(coded, codes, group_dims, scale_bytes, codes + inside, *sizes)


def _plain(element: Element, *operators: str) -> CacheFormat:
    return CacheFormat(element.name, element, operators)


NVFP4 = CacheFormat("nvfp4", E2M1, (DECODE,), Scales(E4M3FN, 16, Place.OWN_TENSOR))
V41 = CacheFormat("v41", E4M3FN, (SPARSE,), Scales(E8M0, 32, Place.RECORD), 512)
V41_FP4 = CacheFormat("v41_fp4", E2M1, (SPARSE,), Scales(E4M3FN, 16, Place.RECORD), 512)
_ROWS = (
    _plain(BFLOAT16, *OPERATORS),
    _plain(FLOAT16, DECODE, MLA),
    _plain(E4M3FN, *OPERATORS),
    _plain(E4M3FNUZ, *OPERATORS),
    _plain(E5M2, *OPERATORS),
    _plain(FLOAT32, DECODE, MLA),
    CacheFormat("v4", E4M3FN, (SPARSE,), Scales(E8M0, 64, Place.PAGE_END, 1), 512, tail_dims=64),
    CacheFormat("v32", E4M3FN, (SPARSE,), Scales(FLOAT32, 128, Place.RECORD), 576, tail_dims=64),
    NVFP4,
    V41,
    V41_FP4,
)
FORMATS = {row.name: row for row in _ROWS}
PACKED = {row.name: row for row in _ROWS if row.packed}
MIXABLE = (V41.name, V41_FP4.name)  # the main and the extra cache of a call may be one of each
# How a call may ask for the e4m3 codes of a packed cache to be read.
E4M3_FLAVOURS = {"e4m3fn": E4M3FN, "e4m3fnuz": E4M3FNUZ}


def c_declarations() -> list[str]:
    """The table as lines of the generated header, for CUDA and HIP."""
    # Device code relies on this order: the 16-bit elements come before the narrower ones.
    elements = dict.fromkeys(row.element for row in _ROWS)
    formats = dict.fromkeys(row.symbol for row in _ROWS)
    special = "template <> inline constexpr"
    return [
        f"enum class Element {{ {', '.join(element.symbol for element in elements)} }};",
        "template <Element> inline constexpr int kBitsOf = 0;",
        *(f"{special} int kBitsOf<Element::{e.symbol}> = {e.bits};" for e in elements),
        f"enum class Format {{ {', '.join(formats)} }};",
        f"struct PackedRecord {{ int {', '.join(Record._fields)}; }};",
        "template <Format> inline constexpr PackedRecord kRecordOf{};",
        *(
            f"{special} PackedRecord kRecordOf<Format::{row.symbol}>"
            f"{{{', '.join(map(str, row.record()))}}};"
            for row in PACKED.values()
        ),
    ]
