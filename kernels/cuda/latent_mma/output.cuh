// The product of latent_mma/kernel.cu's weights with its values.
#pragma once

#include "cuda/latent_mma/memory.cuh"

namespace latent_mma {

// The weights of 16 keys, as the B operand.
template <bool kScaled>
DEVICE void load_weights(const StepMemory& shared, const Stage& stage, int part, int first_key,
                         uint2 (&weights)[kRowGroups]) {
  const auto pair_of = [&](int n, int key) {
    const float* row = shared.weights + (8 * n + lane_id() / 4) * kWeightPitch;
    float2 p = *reinterpret_cast<const float2*>(row + key);
    if constexpr (kScaled) {
      const float2 scales = *reinterpret_cast<const float2*>(stage.scales[part] + key);
      p = {p.x * scales.x, p.y * scales.y};
    }
    return pack<kWide>(p.x, p.y);
  };
  const int key = first_key + lane_id() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) weights[n] = {pair_of(n, key), pair_of(n, key + 8)};
}

// The factors of the lane's two rows in row group n.
DEVICE float2 own_factors(const float* of_rows, int n) {
  return *reinterpret_cast<const float2*>(of_rows + 8 * n + lane_id() % 4 * 2);
}

// A warp's part of the output.
class Output {
 public:
  DEVICE void rescale(const float* factors_of_rows) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const float2 factors = own_factors(factors_of_rows, n);
      if (!__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) continue;
#pragma unroll
      for (Half& half : halves_) half.rescale(n, factors);
    }
  }

  // Adds a step's values, and calls `done(h)` as soon as half h has them.
  template <bool kFp8, class Done>
  DEVICE void add_values(const StepMemory& shared, const Stage& stage, int part, bool fnuz,
                         Done done) {
    const auto values =
        values_in<kPitch>(shared_address(stage.records)).along(row_offset(part * kPartDims));
    uint2 weights[kStep / 16][kRowGroups];
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i)
      load_weights<kFp8 && kPacked>(shared, stage, part, 16 * i, weights[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i) {
        if constexpr (kBareFp8) {
          halves_[h].add_fp8<kWide>(values.along(h * kHalfDims).down(16 * i), weights[i],
                                    ValuesAsFloat16<Element::kE4m3fn>{});
        } else if constexpr (kFp8) {
          halves_[h].add_fp8<kWide>(values.along(h * kHalfDims).down(16 * i), weights[i],
                                    ValuesAsBfloat16{fnuz});
        } else {
          halves_[h].add<kWide>(values.along(2 * h * kHalfDims).down(16 * i), weights[i]);
        }
      }
      done(h);
    }
  }

  // Adds half h of a tile's output to this one, which has been rescaled.
  DEVICE void fold(const Output& tile, int h, const StepMemory& shared) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const float2 added = own_factors(shared.added, n);
#pragma unroll
      for (int i = 0; i < kHalfDims / 4; ++i) {
        float& sum = halves_[h].sums[i / 4][n][i % 4];
        sum = fmaf(tile.halves_[h].sums[i / 4][n][i % 4], i % 2 ? added.y : added.x, sum);
      }
    }
  }

  DEVICE void clear(int h) { halves_[h] = {}; }

  template <int kRowPitch>
  DEVICE void store(int h, float* rows, bool from_fp8, int live_rows = kRows) const {
    halves_[h].store<kRowPitch>(rows + h * kHalfDims, from_fp8, live_rows);
  }

 private:
  static constexpr int kHalfDims = kPartDims / 2;
  using Half = OutputTile<kHalfDims, kRowGroups>;

  Half halves_[2];
};

}  // namespace latent_mma
