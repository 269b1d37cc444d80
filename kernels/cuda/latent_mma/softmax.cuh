// The softmax of latent_mma/kernel.cu.
#pragma once

#include "cuda/latent_mma/memory.cuh"

namespace latent_mma {

// The thread's n-th row.
DEVICE int softmax_row(int n = 0) { return threadIdx.x / kRowThreads + n * kRowsAtOnce; }

// The running softmax of the thread's rows. It sums only its own keys until the end.
class Softmax {
 public:
  DEVICE Softmax() { UNROLL for (int n = 0; n < kOwnRows; ++n) maxima_[n] = kLowest, sums_[n] = 0; }

  // Row n sees the tile's first `visible(n)` keys. No row stores before all have read, so that
  // their latencies overlap. It is false if no row of the warp needs a rescale.
  DEVICE bool weigh(StepMemory& shared, const Stage& stage, auto visible) {
    float scores[kOwnRows][4], highest[kOwnRows], rescales[kOwnRows];
    bool rises = false;
    UNROLL for (int n = 0; n < kOwnRows; ++n) {
      read_scores(shared, stage, softmax_row(n), visible(n), scores[n]);
      highest[n] = maxima_[n], rescales[n] = 1;
      UNROLL for (float score : scores[n]) highest[n] = fmaxf(highest[n], score);
      rises |= highest[n] - maxima_[n] > kSlack;
    }
    // Shuffles would queue behind the other warps' copies.
    rises = __any_sync(kAllLanes, rises);
    if (rises) raise_maxima(highest, rescales);
    UNROLL for (int n = 0; n < kOwnRows; ++n) {
      float (&s)[4] = scores[n];
      UNROLL for (float& score : s) score = weight_of(score, maxima_[n]);
      sums_[n] = fmaf(sums_[n], rescales[n], (s[0] + s[1]) + (s[2] + s[3]));
      Weight* weights = shared.weights + softmax_row(n) * kWeightPitch + first_key();
      if constexpr (kRoundsLate) {
        *reinterpret_cast<float4*>(weights) = {s[0], s[1], s[2], s[3]};
      } else {
        *reinterpret_cast<uint2*>(weights) = {pack<kWide>(s[0], s[1]), pack<kWide>(s[2], s[3])};
      }
      if (first_key() == 0) shared.rescales[softmax_row(n)] = rescales[n];
    }
    return rises;
  }

  // Returns a row's running max and sum, and begins it afresh.
  DEVICE float2 finish(int n = 0) {
    UNROLL for (int reach = 1; reach < kRowThreads; reach *= 2) {
      sums_[n] += __shfl_xor_sync(kAllLanes, sums_[n], reach);
    }
    const float2 end = {unit_score(maxima_[n]), sums_[n]};
    maxima_[n] = kLowest, sums_[n] = 0;
    return end;
  }

 private:
  DEVICE static int first_key() { return threadIdx.x % kRowThreads * 4; }

  // `highest` comes as the thread's own.
  DEVICE void raise_maxima(float (&highest)[kOwnRows], float (&rescales)[kOwnRows]) {
    UNROLL for (int reach = 1; reach < kRowThreads; reach *= 2) {
      UNROLL for (float& own : highest) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, reach));
    }
    UNROLL for (int n = 0; n < kOwnRows; ++n) {
      if (highest[n] - maxima_[n] > kSlack) {
        rescales[n] = fast_exp2(maxima_[n] - highest[n]);
        maxima_[n] = highest[n];
      }
    }
  }

  // Adds up the slices' shares.
  DEVICE static void read_scores(const StepMemory& shared, const Stage& stage, int r, int visible,
                                 float (&scores)[4]) {
    float4 total = *reinterpret_cast<const float4*>(stage.biases + first_key());
    const float4 own = *reinterpret_cast<const float4*>(shared.score_scales[r]);
    const float scales[kSlices] = {own.x, own.y, own.z, own.w};
    UNROLL for (int i = 0; i < kSlices; ++i) {
      add_scaled(total, at<float4>(shared.scores[i], 4 * (r * kScorePitch + first_key())),
                 scales[i]);
    }
    scores[0] = total.x, scores[1] = total.y, scores[2] = total.z, scores[3] = total.w;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (!kSparse && first_key() + i >= visible) scores[i] = -kInfinity;
    }
  }

  float maxima_[kOwnRows], sums_[kOwnRows];
};

}  // namespace latent_mma
