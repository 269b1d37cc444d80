"""Numbers whose dtype is a run-time `kind`, for the small kernels. Their bits travel as int32."""

import triton
import triton.language as tl

from ..._spec import cache_formats
from ..._spec.variants.triton_small import KINDS
from .args import load_words
from .device import e4m3_to_float16, narrow

BFLOAT16 = tl.constexpr(KINDS.index(cache_formats.BFLOAT16))
FLOAT16 = tl.constexpr(KINDS.index(cache_formats.FLOAT16))
_FLOAT32 = tl.constexpr(KINDS.index(cache_formats.FLOAT32))
_E4M3FNUZ = tl.constexpr(KINDS.index(cache_formats.E4M3FNUZ))
_E5M2 = tl.constexpr(KINDS.index(cache_formats.E5M2))
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def pick(values: tl.tuple, index: tl.tensor) -> tl.tensor:
    picked = values[0]
    for other in tl.static_range(1, len(values)):
        picked = tl.where(index == other, values[other], picked)
    return picked


@triton.jit
def pick_address(addresses: tl.tuple, index: tl.tensor) -> tl.tensor:
    numbers = ()
    for each in tl.static_range(len(addresses)):
        numbers += (addresses[each].to(tl.int64),)
    return pick(numbers, index).to(tl.pointer_type(tl.int8))


@triton.jit
def load_integer(
    address: tl.tensor, wide: tl.tensor, index: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """An int32, or if `wide` a whole int64. It is 0 where not `live` or the tensor is absent."""
    low, high = load_words(address, wide != 0, index, live)
    high = tl.where(wide != 0, high, low >> 31)
    return (high.to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def size_of(kind: tl.tensor) -> tl.tensor:
    return tl.where(kind < _FLOAT32, 2, tl.where(kind == _FLOAT32, 4, 1))


@triton.jit
def load_bits(row: tl.tensor, index: tl.tensor, kind: tl.tensor, live: tl.tensor) -> tl.tensor:
    """By masks: a branch on the size would keep a block's loads from being in flight together."""
    size = size_of(kind)
    address = row + index * size
    byte = tl.load(address.to(tl.pointer_type(tl.uint8)), live & (size == 1), 0)
    half = tl.load(address.to(tl.pointer_type(tl.uint16)), live & (size == 2), 0)
    word = tl.load(address.to(tl.pointer_type(tl.int32)), live & (size == 4), 0)
    return byte.to(tl.int32) | half.to(tl.int32) | word


@triton.jit
def store_bits(
    row: tl.tensor, index: tl.tensor, kind: tl.tensor, bits: tl.tensor, live: tl.tensor
) -> None:
    size = size_of(kind)
    address = row + index * size
    tl.store(address, bits.to(tl.int8), live & (size == 1))
    tl.store(address.to(tl.pointer_type(tl.int16)), bits.to(tl.int16), live & (size == 2))
    tl.store(address.to(tl.pointer_type(tl.int32)), bits, live & (size == 4))


@triton.jit
def to_float(bits: tl.tensor, kind: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if kind > _FLOAT32:
        e5m2 = (bits << 8).to(tl.int16).to(tl.float16, bitcast=True)
        e4m3 = e4m3_to_float16(bits.to(tl.int8), kind == _E4M3FNUZ, cfg)
        value = tl.where(kind == _E5M2, e5m2, e4m3).to(tl.float32)
    else:
        half = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        value = tl.where(kind == BFLOAT16, bits << 16, bits).to(tl.float32, bitcast=True)
        value = tl.where((kind == BFLOAT16) | (kind == _FLOAT32), value, half)
    return value


@triton.jit
def to_fp8(value: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """In integers, since a GPU's own conversion knows some of the three types at most."""
    fnuz, e5m2 = kind == _E4M3FNUZ, kind == _E5M2
    mantissa = tl.where(e5m2, 2, 3)
    bias = tl.where(e5m2, 15, tl.where(fnuz, 8, 7))
    largest = tl.where(e5m2, 0x7B, tl.where(fnuz, 0x7F, 0x7E))
    bits = value.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    dropped = 23 - mantissa
    normal = magnitude - ((127 - bias) << 23)
    normal = (normal + (0x3FFFFF >> mantissa) + ((normal >> dropped) & 1)) >> dropped
    # Adding a float whose last bit is worth the least subnormal rounds to a count of those.
    anchor = (151 - bias - mantissa) << 23
    total = magnitude.to(tl.float32, bitcast=True) + anchor.to(tl.float32, bitcast=True)
    subnormal = total.to(tl.int32, bitcast=True) - anchor
    code = tl.where(magnitude < ((128 - bias) << 23), subnormal, tl.minimum(normal, largest))
    sign = (bits >> 24) & 0x80
    # In e4m3fnuz, the pattern of -0 is NaN.
    number = code | tl.where(fnuz & (code == 0), 0, sign)
    return tl.where(magnitude > INFINITY_BITS, tl.where(fnuz, 0x80, sign | 0x7F), number)


@triton.jit
def from_float(value: tl.tensor, kind: tl.tensor) -> tl.tensor:
    """Rounds to nearest even. The fp8 types saturate, and keep NaN."""
    if kind > _FLOAT32:
        bits = to_fp8(value, kind)
    else:
        half = tl.where(
            kind == BFLOAT16,
            narrow(value, tl.bfloat16).to(tl.int16, bitcast=True),
            narrow(value, tl.float16).to(tl.int16, bitcast=True),
        )
        bits = tl.where(kind == _FLOAT32, value.to(tl.int32, bitcast=True), half.to(tl.int32))
    return bits
