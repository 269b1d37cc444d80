// The product of latent_mma/kernel.cu's weights with its values.
#pragma once

#include "cuda/latent_mma/memory.cuh"

namespace latent_mma {

// A warp's part of a step's values, and their weights.
class Values {
 public:
  using Weights = uint2[kStep / 16][kRowGroups];  // as the B operand

  DEVICE explicit Values(unsigned part)
      : values_(kept(values_in<kPitch>(0).along(row_offset(part * kPartDims)).bits)),
        weights_(kept(kRoundsLate ? 4 * (lane_id() / 4 * kWeightPitch + lane_id() % 4 * 2)
                                  : 2 * (lane_id() % 8 * kWeightPitch + lane_id() / 8 * 8))),
        scales_(kept(kRoundsLate ? part * Scales::kPitch + lane_id() % 4 * 8
                                 : part * Scales::kPairPitch + lane_id() % 4 * 16)) {}

  DEVICE TileAddress<kPitch> in(const Stage& stage) const {
    return {shared_address(stage.records) + values_};
  }

  // The part's j-th scale of the lane's four pairs of keys.
  DEVICE uint4 scales(const Stage& stage, int j) const {
    return at<uint4>(stage.scales.pairs[kParts * j], scales_);
  }

  DEVICE void load(const StepMemory& shared, const Stage& stage, Weights& weights) const {
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      const Weight& rows = shared.weights[8 * n * kWeightPitch];
      const auto scaled_pair = [&](int key) {
        const float2 p = at<float2>(rows, weights_ + 4 * key);
        const float2 by = at<float2>(stage.scales.floats, scales_ + 4 * key);
        return pack<kWide>(p.x * by.x, p.y * by.y);
      };
      const uint4 m = kRoundsLate
                          ? uint4{scaled_pair(0), scaled_pair(8), scaled_pair(16), scaled_pair(24)}
                          : load_matrices(shared_address(&rows) + weights_);
      weights[0][n] = {m.x, m.y}, weights[1][n] = {m.z, m.w};
    }
  }

 private:
  unsigned values_, weights_, scales_;  // the lane's offsets
};

// The factors of the lane's two rows in row group n.
DEVICE float2 own_factors(const float* of_rows, int n) {
  return *reinterpret_cast<const float2*>(of_rows + 8 * n + lane_id() % 4 * 2);
}

enum class Stored { kWide, kFp8, kFp4 };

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
  template <Stored kStored, class Done>
  DEVICE void add_values(const StepMemory& shared, const Stage& stage, const Values& own, bool fnuz,
                         Done done) {
    Values::Weights plain, weights;
    own.load(shared, stage, plain);
    UNROLL for (int h = 0; h < 2; ++h) {
      if (kStored != Stored::kFp8 || !kPacked || kRoundsLate) {
        memcpy(weights, plain, sizeof plain);
      } else if (h == 0 || kGroupDims == kHalfDims) {
        scale(plain, own.scales(stage, h), weights);
      }
      UNROLL for (int i = 0; i < kStep / 16; ++i) {
        const int bytes = h * kHalfDims * (kStored == Stored::kWide ? 2 : 1);
        const auto values = own.in(stage).along(bytes).down(16 * i);
        if constexpr (kStored == Stored::kWide) {
          halves_[h].add<kWide>(values, weights[i]);
        } else if constexpr (kBareFp8) {
          halves_[h].add_fp8<kWide>(values, weights[i], ValuesAsFloat16<Element::kE4m3fn>{});
        } else {
          halves_[h].add_fp8<kWide>(values, weights[i], [&](uint32_t word, int matrix) {
            if (kStored == Stored::kFp8)
              return values_as_bfloat16(word, fnuz ? 0x7b007b00 : 0x7b807b80);
            const uint4 by = own.scales(stage, 2 * h + matrix % 2);
            return values_as_bfloat16(word, matrix < 2 ? (i ? by.z : by.x) : (i ? by.w : by.y));
          });
        }
      }
      done(h);
    }
  }

  DEVICE void clear(int h) { halves_[h] = {}; }

  template <int kRowPitch>
  DEVICE void store(int h, float* rows, bool from_fp8, int live_rows = kRows) const {
    halves_[h].store<kRowPitch>(rows + h * kHalfDims, from_fp8, live_rows);
  }

 private:
  friend class FoldedOutput;
  using Half = OutputTile<kHalfDims, kRowGroups>;

  DEVICE static void scale(const Values::Weights& from, uint4 by, Values::Weights& to) {
    const auto times = multiply_pairs<kWide>;
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      to[0][n] = {times(from[0][n].x, by.x), times(from[0][n].y, by.y)};
      to[1][n] = {times(from[1][n].x, by.z), times(from[1][n].y, by.w)};
    }
  }

  Half halves_[2];
};

}  // namespace latent_mma
