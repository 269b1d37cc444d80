// The scales of a step's keys, and the 4-bit codes of "v41_fp4".
//
// A thread copies the word with the scales of one part of one key, and unpacks it where it landed.
#pragma once

#include "cuda/latent_mma/config.cuh"
#include "cuda/shared/latent_keys.cuh"
#include "cuda/shared/tiles.cuh"

namespace latent_mma {

// 4-bit codes become e4m3fn bytes of this many times their value. Then a scale fits into the factor
// that widens a value, which is below 2^120.
constexpr float kFp4Excess = 64;

// Row `kParts * j + part` has the j-th scale of a part. The padding spreads a key's over the banks.
struct Scales {
  static constexpr int kCount = kPacked ? kParts * kPartGroups : 1;
  static constexpr int kPitch = sizeof(float) * (kStep + 4), kPairPitch = 2 * (kStep + 8);

  float floats[kCount][kPitch / 4];
  // In bfloat16, in the order of the weights: a lane reads those of its eight keys at once.
  uint4 pairs[kRoundsLate ? 1 : kCount][kPairPitch / 16];
};

// One thread's.
class ScaleSlot {
 public:
  DEVICE ScaleSlot(unsigned key, unsigned part)
      : float_(kept(part * Scales::kPitch + 4 * key)),
        pair_(kept(part * Scales::kPairPitch + key % 8 / 2 * 16 + key / 8 * 4 + key % 2 * 2)) {}

  // That of the key a multiple of eight later.
  DEVICE ScaleSlot down(unsigned keys) const {
    ScaleSlot later = *this;
    later.float_ += 4 * keys, later.pair_ += keys / 8 * 4;
    return later;
  }

  // Of its word among the key's scales.
  DEVICE static unsigned source(unsigned part, bool fp4) {
    return fp4 ? 4 * part : part / (kFormat == Format::kV4 ? 4 : 2) * 4;
  }

  DEVICE uint32_t landing(Scales& scales) const { return shared_address(scales.floats) + float_; }

  DEVICE void unpack(Scales& scales, unsigned part, bool fp4) const {
    if constexpr (!kRoundsLate) {
      const uint32_t word = at<uint32_t>(scales.floats, float_);
      if (fp4) {
        const uint32_t low = widen_to_float16<Element::kE4m3fn, false>(word),
                       high = widen_to_float16<Element::kE4m3fn, true>(word);
        UNROLL for (int j = 0; j < kPartGroups; ++j) {
          const float scale = float16_to_float((j < 2 ? low : high) >> j % 2 * 16) / kFp4Excess;
          store(scales, j, scale, scale * 0x1p120f);
        }
      } else {
        constexpr int kOwn = kFormat == Format::kV41 ? 2 : 1;
        UNROLL for (int j = 0; j < kOwn; ++j) {
          const float scale = power_of_two(__byte_perm(word, 0, 0x4440 + (kOwn * part + j) % 4));
          store(scales, j, scale, scale);
        }
      }
    }
  }

 private:
  DEVICE void store(Scales& scales, int j, float of_keys, float of_values) const {
    at<float>(scales.floats[kParts * j], float_) = of_keys;
    at<uint16_t>(scales.pairs[kParts * j], pair_) = __float_as_uint(of_values) >> 16;
  }

  unsigned float_, pair_;
};

// Eight 4-bit codes as e4m3fn, times kFp4Excess.
DEVICE uint2 codes_as_e4m3fn(uint32_t codes) {
  const auto four = [&](uint32_t magnitudes, uint32_t sign_places) {
    return __byte_perm(0x6c686000, 0x7c787470, magnitudes & 0x7777) |
           __byte_perm(codes << 4, codes, sign_places) & 0x80808080;
  };
  return {four(codes, 0x5140), four(codes >> 16, 0x7362)};
}

}  // namespace latent_mma
