// The softmax of latent_wide.cu, for the thread's two rows. It sums only its own keys until the
// end.
#pragma once

#include "folding.cuh"
#include "wide_layout.cuh"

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

DEVICE float top_of_row(float own) {
  own = fmaxf(own, kLowest);
  own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, 1));
  return fmaxf(own, __shfl_xor_sync(kAllLanes, own, 2));
}

// Returns their sums.
DEVICE float2 store_weights(const Scores& scores, float2 tops, uint32_t panel) {
  float sums[2] = {};
  const auto pair = [&](int i) {
    const float top = i % 2 ? tops.y : tops.x;
    const float low = fast_exp2(scores[2 * i] - top), high = fast_exp2(scores[2 * i + 1] - top);
    sums[i % 2] = i < 2 ? low + high : sums[i % 2] + (low + high);
    return pack<kWide>(low, high);
  };
#pragma unroll
  for (int i = 0; i < kStep / 4; i += 4)
    store_matrices(panel + matrix_offset(i / 4), {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
  return {sums[0], sums[1]};
}

// A row's top moves only when a score exceeds it by kSlack, so the output is seldom rescaled.
class RunningSoftmax {
 public:
  // Stores a step's weights in a panel, and returns the rescales.
  DEVICE float2 weigh(const Scores& scores, uint32_t panel, bool, auto) {
    const float2 own = own_tops(scores);
    float2 rescales = {1, 1};
    if (__any_sync(kAllLanes, fmaxf(own.x - tops_.x, own.y - tops_.y) > kSlack))
      rescales = {raise(tops_.x, top_of_row(own.x)), raise(tops_.y, top_of_row(own.y))};
    const float2 added = store_weights(scores, tops_, panel);
    sums_ = {fmaf(sums_.x, rescales.x, added.x), fmaf(sums_.y, rescales.y, added.y)};
    return rescales;
  }

  DEVICE float2 finish() const { return own_top_and_sum(tops_, sums_); }

 private:
  static constexpr int kSlack = 6;

  DEVICE static float raise(float& top, float highest) {
    if (!(highest - top > kSlack)) return 1;
    // Nothing has been added under the lowest top, so nothing needs rescaling.
    const float rescale = top == kLowest ? 1 : fast_exp2(top - highest);
    top = highest;
    return rescale;
  }

  float2 tops_ = {kLowest, kLowest}, sums_ = {};
};

// Each step has a top of its own, so its weights do not depend on those before it.
class FoldingSoftmax {
 public:
  DEVICE float2 weigh(const Scores& scores, uint32_t panel, bool spread, auto spread_to) {
    const float2 own = own_tops(scores);
    float2 tops = {top_of_row(own.x), top_of_row(own.y)};
    const bool upper = folds_[0].counts(tops.x), lower = folds_[1].counts(tops.y);
    const float2 rescales = {folds_[0].move_to(tops.x), folds_[1].move_to(tops.y)};
    if (!spread) tops = {upper ? tops.x : kInfinity, lower ? tops.y : kInfinity};
    const float2 added = store_weights(scores, tops, panel);
    folds_[0].sum += added.x, folds_[1].sum += added.y;
    if (spread)
      store_global(reinterpret_cast<char*>(spread_to()->tops_and_sums + group_thread()),
                   float4{tops.x, tops.y, added.x, added.y});
    return rescales;
  }

  DEVICE float2 finish() const {
    return own_top_and_sum({folds_[0].top, folds_[1].top}, {folds_[0].sum, folds_[1].sum});
  }

 private:
  WeightFold folds_[2];
};
