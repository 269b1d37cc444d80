// From a packed record's fp8 dims to the values that the products take.
#pragma once

#include "cuda/latent_wgmma/layout.cuh"
#include "cuda/shared/tiles.cuh"

namespace latent_wgmma {

constexpr int kFp8Panels = kFp8Dims / 64;

// Where the word with a panel's scale lies among a key's scales.
DEVICE constexpr int scale_offset(int panel) {
  return panel / (kFormat == Format::kV4 ? 4 : 2) * 4;
}

DEVICE float scale_of(uint32_t word, int panel) {
  return kFormat == Format::kV4 ? power_of_two(word >> panel % 4 * 8 & 0xff)
                                : __uint_as_float(word);
}

template <Element kType>
DEVICE uint4 widen_eight(uint2 codes, float scale) {
  const auto scaled_pair = [=](uint32_t pair) {
    return pack<kWide>(float16_to_float(pair) * scale, float16_to_float(pair >> 16) * scale);
  };
  return {scaled_pair(widen_to_float16<kType, false>(codes.x)),
          scaled_pair(widen_to_float16<kType, true>(codes.x)),
          scaled_pair(widen_to_float16<kType, false>(codes.y)),
          scaled_pair(widen_to_float16<kType, true>(codes.y))};
}

}  // namespace latent_wgmma
