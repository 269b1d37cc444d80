// The online softmax of a lane's rows, in base 2. A tile with no visible key changes no bit of it.
#pragma once

#include "common/softmax.h"
#include "hip/shared/tiles.h"

// What weights are multiplied by before they are rounded to `kType`. The weighted sums of the
// values are too large by as much.
template <Element kType>
constexpr float kWeightScale = kType == Element::kFloat16 ? kFloat16WeightScale : 1;

template <Element kType, int kGroups>
class Softmax {
 public:
  DEVICE Softmax() { UNROLL for (float& running_max : maxes_) running_max = kLowest; }

  // Turns scores into the B operand of the product with the values. Where a running max moves,
  // `rescale(row_group, factor)` must multiply the weighted sums so far.
  DEVICE void weigh(const Scores<kGroups>& scores, Weights<kGroups>& weights, auto rescale) {
    u64 outgrown = 0;
    UNROLL for (int n = 0; n < kGroups; ++n) {
      UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) {
        outgrown |= ballot(outgrows(n, scores[n][i / 4][i % 4]));
      }
    }
    // Rare after the first tile, and skipping it changes no bit.
    if (__builtin_expect(outgrown != 0, false)) raise_maxes(scores, rescale);
    UNROLL for (int n = 0; n < kGroups; ++n) {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) {
        float4 p = scores[n][k] - maxes_[n];
        UNROLL for (int i = 0; i < 4; ++i) p[i] = fast_exp2(p[i]);
        sums_[n] += (p.x + p.z) + (p.y + p.w);
        p *= kWeightScale<kType>;
        weights[n][k] = {pack_fast<kType>(p.lo), pack_fast<kType>(p.hi)};
      }
    }
  }

  DEVICE float running_max(int row_group) const { return maxes_[row_group]; }

  // Until here, each lane has summed only its own keys.
  DEVICE float sum(int row_group) const {
    const float half = sums_[row_group] + shuffle_xor(sums_[row_group], 16);
    return half + shuffle_xor(half, 32);
  }

 private:
  // A running max stays until a score passes it by more than this, so rescaling is rare. The scale
  // leaves float16 less than one doubling of room.
  static constexpr float kThreshold = kType == Element::kFloat16 ? 15.0f / 16 : 4;

  DEVICE bool outgrows(int n, float score) const { return score - maxes_[n] > kThreshold; }

  // Each row decides for itself, so that its bits do not depend on the others.
  DEVICE void raise_maxes(const Scores<kGroups>& scores, auto rescale) {
    UNROLL for (int n = 0; n < kGroups; ++n) {
      float largest = maxes_[n];
      UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) largest =
          max(largest, scores[n][i / 4][i % 4]);
      largest = max(largest, shuffle_xor(largest, 16));
      largest = max(largest, shuffle_xor(largest, 32));
      const float new_max = outgrows(n, largest) ? largest : maxes_[n];
      const float factor = fast_exp2(maxes_[n] - new_max);
      maxes_[n] = new_max;
      sums_[n] *= factor;
      rescale(n, factor);
    }
  }

  float maxes_[kGroups], sums_[kGroups] = {};
};
