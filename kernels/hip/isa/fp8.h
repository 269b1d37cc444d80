// Widens fp8 exactly, NaN included. The conversion instructions read e4m3fnuz on gfx942 and e4m3fn
// on gfx950, so each GPU needs a detour for the other's format.
#pragma once

#include "hip/isa/gcn.h"

constexpr bool is_fp8(Element type) { return type >= Element::kE4m3fn; }

// A detour leaves values too small by this power of two, which callers fold into their scales.
template <Element kFrom>
constexpr float kShortfall = kFrom == Element::kE4m3fn && !kGfx950    ? 2
                             : kFrom == Element::kE4m3fnuz && kGfx950 ? 128
                                                                      : 1;

// Four e4m3fn bytes as the e4m3fnuz of half their values. Only -0 and NaN need new bits.
DEVICE u32 as_fnuz(u32 bytes) {
  const u32 magnitudes = bytes & 0x7F7F7F7F;
  const u32 signs = bytes & (magnitudes + 0x7F7F7F7F) & 0x80808080;
  const u32 nans = (magnitudes + 0x01010101) >> 7 & 0x01010101;
  return signs | (magnitudes + nans);
}

// Each byte at the top of a 16-bit half, which makes e5m2 a float16.
DEVICE u32x2 spread(u32 bytes) {
  return {permute(0, bytes, 0x010C000C), permute(0, bytes, 0x030C020C)};
}

// Two spread e4m3fnuz bytes as float16, with one more exponent bit.
DEVICE u32 fnuz_to_halves(u32 pair) {
  using Pair = Vector<short, 2>;
  const auto halves =
      bit_cast<Vector<u16, 2>>(bit_cast<u32>(bit_cast<Pair>(pair) >> 1) & 0xBF80BF80);
  // Only NaN, now 0x8000, wraps on the way down and sticks at 0x7FFF on the way back.
  return bit_cast<u32>(__builtin_elementwise_add_sat(bit_cast<Pair>(halves - u16{1}), Pair{1, 1}));
}

template <Element kFrom>
constexpr bool kThroughHalves = kFrom == Element::kE5m2 || (kFrom == Element::kE4m3fnuz && kGfx950);

template <Element kFrom>
DEVICE u32x2 to_halves(u32 bytes) {
  const u32x2 pairs = spread(bytes);
  return kFrom == Element::kE5m2 ? pairs : u32x2{fnuz_to_halves(pairs.x), fnuz_to_halves(pairs.y)};
}

template <Element kFrom>
DEVICE float4 to_floats(u32 bytes) {
  if constexpr (kThroughHalves<kFrom>) {
    return __builtin_convertvector(bit_cast<Vector<_Float16, 4>>(to_halves<kFrom>(bytes)), float4);
  }
  if constexpr (kShortfall<kFrom> != 1) bytes = as_fnuz(bytes);
  const float2 low = __builtin_amdgcn_cvt_pk_f32_fp8(bytes, false);
  const float2 high = __builtin_amdgcn_cvt_pk_f32_fp8(bytes, true);
  return {low.x, low.y, high.x, high.y};
}

// Four values times `power`, a power of two.
template <Element kFrom, Element kTo>
DEVICE u32x2 widen(u32 bytes, float power = 1) {
  if constexpr (kGfx950 && kFrom == Element::kE4m3fn && kTo == Element::kFloat16) {
    return {bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, power, false)),
            bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, power, true))};
  } else if constexpr (kGfx950 && kFrom == Element::kE4m3fn) {
    return {bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, power, false)),
            bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, power, true))};
  } else if constexpr (kGfx950 && kFrom == Element::kE5m2 && kTo == Element::kBfloat16) {
    return {bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(bytes, power, false)),
            bit_cast<u32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(bytes, power, true))};
  } else if constexpr (kThroughHalves<kFrom> && kTo == Element::kFloat16) {
    return bit_cast<u32x2>(bit_cast<Vector<_Float16, 4>>(to_halves<kFrom>(bytes)) *
                           _Float16(power));
  } else {
    const float4 values = to_floats<kFrom>(bytes) * power;
    return {pack_exact<kTo>(values.lo), pack_exact<kTo>(values.hi)};
  }
}

// Four values times any factor, rounded to bfloat16.
template <Element kFrom>
DEVICE u32x2 widen_and_round(u32 bytes, float factor) {
  const float4 values = to_floats<kFrom>(bytes) * factor;
  return {pack_fast<Element::kBfloat16>(values.lo), pack_fast<Element::kBfloat16>(values.hi)};
}
