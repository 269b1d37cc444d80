// The running softmax of a lane's rows, in base 2. A tile with no visible key changes no bit of it.
#pragma once

#include "hip/shared/tiles.h"

class Softmax {
 public:
  DEVICE Softmax() { UNROLL for (float& top : tops_) top = kLowest; }

  // Turns scores into the B operand of the product with the values.
  DEVICE void weigh(const Scores& scores, auto& output, Weights& weights) {
    u64 rises = 0;
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) {
        rises |= ballot(scores[n][i / 4][i % 4] > tops_[n]);
      }
    }
    // Rare after the first tiles, and skipping it changes no bit.
    if (__builtin_expect(rises != 0, false)) raise_tops(scores, output);
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) {
        float4 p = scores[n][k] - tops_[n];
        UNROLL for (int i = 0; i < 4; ++i) p[i] = fast_exp2(p[i]);
        sums_[n] += (p.x + p.z) + (p.y + p.w);
        weights[n][k] = {pack_fast<kQuery>(p.lo), pack_fast<kQuery>(p.hi)};
      }
    }
  }

  DEVICE float top(int row_group) const { return tops_[row_group]; }

  // Until here, each lane has summed only its own keys.
  DEVICE float sum(int row_group) const {
    const float half = sums_[row_group] + shuffle_xor(sums_[row_group], 16);
    return half + shuffle_xor(half, 32);
  }

 private:
  DEVICE void raise_tops(const Scores& scores, auto& output) {
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      float top = tops_[n];
      UNROLL for (int i = 0; i < 4 * kKeyGroups; ++i) top = max(top, scores[n][i / 4][i % 4]);
      top = max(top, shuffle_xor(top, 16));
      top = max(top, shuffle_xor(top, 32));
      const float factor = fast_exp2(tops_[n] - top);
      tops_[n] = top;
      sums_[n] *= factor;
      output.rescale(n, factor);
    }
  }

  float tops_[kRowGroups], sums_[kRowGroups] = {};
};
