"""The few operations that differ between GPUs, or in Triton's interpreter."""

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._spec.variants.triton_tilings import SLAB_DIMS

SLAB = tl.constexpr(SLAB_DIMS)
LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
NEG_INF = tl.constexpr(-math.inf)
# The interpreter truncates to bfloat16, and multiplies its bits as if they were integers.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Four values at a time. A float16's fields move into a bfloat16, whose bias is 112 greater; its
# product with zero supplies the sign, or NaN.
_E4M3_TO_BFLOAT16 = tl.constexpr(
    "{ .reg .b16 pair<2>; .reg .b32 half, sign, zero, bias;"
    "mov.b32 {pair0, pair1}, $2; mov.b32 zero, 0; mov.b32 bias, 0x77807780;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 half, pair{i}; mul.rn.f16x2 sign, half, zero;"
        "shr.b32 half, half, 3; and.b32 half, half, 0x0FFF0FFF; or.b32 half, half, sign;"
        f"mul.rn.bf16x2 ${i}, half, bias;"
        for i in range(2)
    )
    + "}"
)
# Two 16-bit words at a time. `{}` selects their low bytes or their high ones.
_E4M3_OF_PAIRS = (
    "{{ .reg .b32 picked; .reg .b16 pair, rest; prmt.b32 picked, $1, 0, {};"
    "mov.b32 {{pair, rest}}, picked; cvt.rn.f16x2.e4m3x2 $0, pair; }}"
)
_LOW_E4M3 = tl.constexpr(_E4M3_OF_PAIRS.format("0x20"))
_HIGH_E4M3 = tl.constexpr(_E4M3_OF_PAIRS.format("0x31"))


@triton.jit
def wait_for_inputs(cfg: tl.constexpr) -> None:
    """Comes before any read, since the launch may overlap the kernel that writes the inputs."""
    if cfg.overlaps:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def wait_behind_successor(cfg: tl.constexpr) -> None:
    """`wait_for_inputs` of a kernel that takes less time than the launch of the next."""
    if cfg.overlaps:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32, rounded to the nearest value of a 16-bit dtype."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    if _INTERPRETED:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator)
    else:
        return tl.dot(a, b, accumulator)


@triton.jit
def e4m3_to_float16(byte: tl.tensor, fnuz: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Exact for every int8 `byte`. A GPU's own conversion knows one of the two formats at most."""
    if cfg.has_e4m3fn and not cfg.fnuz:
        return byte.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # The same sign, exponent and mantissa in a float16, whose bias is 8 or 7 greater.
        bits = (byte.to(tl.int16) << 7) & -0x4080
        nan_mask = tl.where(fnuz, -1, 0x7FFF).to(tl.int16)
        nan_bits = tl.where(fnuz, -0x8000, 0x3F80).to(tl.int16)
        bits = tl.where((bits & nan_mask) == nan_bits, 0x7FFF, bits)
        return bits.to(tl.float16, bitcast=True) * tl.where(fnuz, 128.0, 256.0).to(tl.float16)


@triton.jit
def fp8_to_float16(byte: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    if cfg.cache == "float8_e5m2":
        return (byte.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        return e4m3_to_float16(byte, cfg.cache == "float8_e4m3fnuz", cfg)


@triton.jit
def fp8_pairs_to_float16(pairs: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """The low bytes of int16 `pairs`, and the high ones."""
    if cfg.has_e4m3fn:
        return (
            tl.inline_asm_elementwise(_LOW_E4M3, "=r,r", [pairs], tl.float16, True, pack=2),
            tl.inline_asm_elementwise(_HIGH_E4M3, "=r,r", [pairs], tl.float16, True, pack=2),
        )
    else:
        return fp8_to_float16(pairs.to(tl.int8), cfg), fp8_to_float16((pairs >> 8).to(tl.int8), cfg)


@triton.jit
def e2m1_to_float16(code: tl.tensor) -> tl.tensor:
    """The low four bits of each int16. In a float16's fields they are worth 2**-14 of the code."""
    bits = ((code & 7) << 9) | ((code & 8) << 12)
    return bits.to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def scale_e4m3(byte: tl.tensor, scale: tl.tensor, fnuz: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """e4m3 times a float32 `scale`, as bfloat16."""
    if cfg.has_e4m3fn and not cfg.fnuz:
        # In pairs throughout: by way of float32, a tile would not fit the registers.
        value = tl.inline_asm_elementwise(
            _E4M3_TO_BFLOAT16, "=r,=r,r", [byte], tl.bfloat16, is_pure=True, pack=4
        )
        high = scale.to(tl.bfloat16)
        if cfg.cache != "v32":  # a power of two
            return value * high
        else:
            return tl.fma(value, high, value * (scale - high.to(tl.float32)).to(tl.bfloat16))
    else:
        return narrow(e4m3_to_float16(byte, fnuz, cfg).to(tl.float32) * scale, tl.bfloat16)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Its relative error stays small near 0, which a large softcap needs."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
