// The softmax of latent_wgmma/kernel.cu, for the thread's two rows.
#pragma once

#include "cuda/latent_wgmma/layout.cuh"

namespace latent_wgmma {

using Scores = float[32];

// The two rows' maxima over the thread's own keys.
DEVICE float2 own_maxima(const Scores& scores) {
  const auto max_of = [&](int which) {
    const auto pair = [&](int j) {
      return fmaxf(scores[4 * j + 2 * which], scores[4 * j + 2 * which + 1]);
    };
    const auto four = [&](int j) {
      return fmaxf(fmaxf(pair(j), pair(j + 1)), fmaxf(pair(j + 2), pair(j + 3)));
    };
    return fmaxf(four(0), four(4));
  };
  return {max_of(0), max_of(1)};
}

// The maximum of own_row(lane % 2) over all keys of the step.
DEVICE float max_of_row(float2 own) {
  const float highest =
      join_neighbours(own, [](float a, float b) { return fmaxf(fmaxf(a, b), kLowest); });
  return fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
}

// The values of both rows, from each lane's value for own_row(lane % 2).
DEVICE float2 of_both_rows(float own) {
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  return lane_id() % 2 ? float2{other, own} : float2{own, other};
}

// Returns the sums of the thread's weights, for each row.
DEVICE float2 store_weights(const Scores& scores, float2 maxima, uint32_t panel, unsigned thread) {
  float sums[2] = {};
  const auto pair = [&](int i) {
    const float running_max = i % 2 ? maxima.y : maxima.x;
    const float low = weight_of(scores[2 * i], running_max),
                high = weight_of(scores[2 * i + 1], running_max);
    sums[i % 2] = i < 2 ? low + high : sums[i % 2] + (low + high);
    return pack<kWide>(low, high);
  };
#pragma unroll
  for (int i = 0; i < kStep / 4; i += 4)
    store_matrices(matrix_address(panel, i / 4, thread),
                   {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
  return {sums[0], sums[1]};
}

// A softmax takes a step in two calls. move_maxima() returns the rescale of own_row(lane % 2),
// and weigh() stores the weights.

class RunningSoftmax {
 public:
  DEVICE float move_maxima(const Scores& scores, bool) {
    const float2 own = own_maxima(scores);
    if (!__any_sync(kAllLanes, fmaxf(own.x - maxima_.x, own.y - maxima_.y) > kSlack)) return 1;
    const float before = running_max(), highest = max_of_row(own);
    const float after = highest - before > kSlack ? highest : before;
    // Nothing has been added under the lowest running max, so nothing needs rescaling.
    const float rescale = before == kLowest ? 1 : fast_exp2(before - after);
    const float2 rescales = of_both_rows(rescale);
    maxima_ = of_both_rows(after);
    sums_.x *= rescales.x, sums_.y *= rescales.y;
    return rescale;
  }

  DEVICE void weigh(const Scores& scores, uint32_t panel, unsigned thread, auto) {
    const float2 added = store_weights(scores, maxima_, panel, thread);
    sums_.x += added.x, sums_.y += added.y;
  }

  DEVICE float2 max_and_sum() const {
    return {running_max(), sum_of_row(sum_of_neighbours(sums_))};
  }

 private:
  DEVICE float running_max() const { return lane_id() % 2 ? maxima_.y : maxima_.x; }

  float2 maxima_ = {kLowest, kLowest}, sums_ = {};
};

}  // namespace latent_wgmma
