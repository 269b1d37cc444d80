// The softmax of latent_wgmma/kernel.cu, for the thread's two rows.
#pragma once

#include "cuda/fold/arithmetic.cuh"
#include "cuda/latent_wgmma/layout.cuh"

using Scores = float[32];

// Of the thread's own keys.
DEVICE float2 own_tops(const Scores& scores) {
  const auto top_of = [&](int which) {
    const auto pair = [&](int j) {
      return fmaxf(scores[4 * j + 2 * which], scores[4 * j + 2 * which + 1]);
    };
    const auto four = [&](int j) {
      return fmaxf(fmaxf(pair(j), pair(j + 1)), fmaxf(pair(j + 2), pair(j + 3)));
    };
    return fmaxf(four(0), four(4));
  };
  return {top_of(0), top_of(1)};
}

// Of own_row(lane % 2).
DEVICE float top_of_row(float2 own) {
  const float top =
      join_neighbours(own, [](float a, float b) { return fmaxf(fmaxf(a, b), kLowest); });
  return fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
}

// From a value of own_row(lane % 2).
DEVICE float2 of_both_rows(float own) {
  const float other = __shfl_xor_sync(kAllLanes, own, 1);
  return lane_id() % 2 ? float2{other, own} : float2{own, other};
}

// Returns their sums.
DEVICE float2 store_weights(const Scores& scores, float2 tops, uint32_t panel, unsigned thread) {
  float sums[2] = {};
  const auto pair = [&](int i) {
    const float top = i % 2 ? tops.y : tops.x;
    const float low = weight_of(scores[2 * i], top), high = weight_of(scores[2 * i + 1], top);
    sums[i % 2] = i < 2 ? low + high : sums[i % 2] + (low + high);
    return pack<kWide>(low, high);
  };
#pragma unroll
  for (int i = 0; i < kStep / 4; i += 4)
    store_matrices(matrix_address(panel, i / 4, thread),
                   {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
  return {sums[0], sums[1]};
}

// Both softmaxes take a step in two calls. move_tops() returns the rescale of own_row(lane % 2),
// and weigh() stores the weights.

// A row's top moves only when a score exceeds it by kSlack, so the output is seldom rescaled.
class RunningSoftmax {
 public:
  DEVICE float move_tops(const Scores& scores, bool) {
    const float2 own = own_tops(scores);
    if (!__any_sync(kAllLanes, fmaxf(own.x - tops_.x, own.y - tops_.y) > kSlack)) return 1;
    const float before = top(), highest = top_of_row(own);
    const float after = highest - before > kSlack ? highest : before;
    // Nothing has been added under the lowest top, so nothing needs rescaling.
    const float rescale = before == kLowest ? 1 : fast_exp2(before - after);
    const float2 rescales = of_both_rows(rescale);
    tops_ = of_both_rows(after);
    sums_.x *= rescales.x, sums_.y *= rescales.y;
    return rescale;
  }

  DEVICE void weigh(const Scores& scores, uint32_t panel, unsigned thread, auto) {
    const float2 added = store_weights(scores, tops_, panel, thread);
    sums_.x += added.x, sums_.y += added.y;
  }

  DEVICE float2 top_and_sum() const { return {top(), sum_of_row(sum_of_neighbours(sums_))}; }

 private:
  // float16 has less than one power of two left above 2^kWeightExponent.
  static constexpr float kSlack = kWide == Element::kFloat16 ? 0.875f : 6;

  DEVICE float top() const { return lane_id() % 2 ? tops_.y : tops_.x; }

  float2 tops_ = {kLowest, kLowest}, sums_ = {};
};

// Each step has a top of its own, so its weights do not depend on the steps before it.
class FoldingSoftmax {
 public:
  // A spread step cannot know whether it counts, so it keeps its weights.
  DEVICE float move_tops(const Scores& scores, bool spread) {
    const float top = top_of_row(own_tops(scores));
    step_top_ = spread || fold_.counts(top) ? top : kInfinity;
    return fold_.move_to(top);
  }

  // Passes the step's top and sum to `report`.
  DEVICE void weigh(const Scores& scores, uint32_t panel, unsigned thread, auto report) {
    const float added =
        sum_of_neighbours(store_weights(scores, of_both_rows(step_top_), panel, thread));
    fold_.sum += added;
    report(float2{step_top_, added});
  }

  DEVICE float2 top_and_sum() const { return {fold_.top, sum_of_row(fold_.sum)}; }

 private:
  WeightFold fold_;  // of own_row(lane % 2)
  float step_top_;
};
