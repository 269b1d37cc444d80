// From a tile's products to its weights, for the two rows that a thread holds.
#pragma once

#include "cuda/decode_wgmma/rings.cuh"

namespace decode_wgmma {

constexpr int kScores = kTile / 2;
using Scores = float[kScores];
using Weights = uint4[kTile / 16];

// Entry i of an accumulator belongs to the thread's row which_row(i), and to column_of(i).
DEVICE constexpr int which_row(int i) { return i / 2 % 2; }
DEVICE int column_of(int i) { return i / 4 * 8 + i % 2 + lane_id() % 4 * 2; }

DEVICE void swap_if(bool swaps, float& a, float& b) {
  const float first = swaps ? b : a;
  b = swaps ? a : b, a = first;
}

// Applies the options of `decode` to a thread's scores.
class Scoring {
 public:
  DEVICE Scoring(const Args& args, const Request& request, const RowFacts& facts, int first_row,
                 float2 factors)
      : args_(args),
        request_(request),
        facts_(facts),
        first_row_(first_row),
        plain_(args, request),
        scales_{facts.scale * factors.x, facts.scale * factors.y},
        changes_every_tile_(args.softcap != 0 || args.alibi_slopes) {}

  // `present` has a bit for each key that was read.
  DEVICE void apply(Scores& scores, int first_key, TileBits present) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] *= which_row(i) ? scales_.y : scales_.x;
    const bool plain = plain_.hold(first_key);
    if (plain & !changes_every_tile_ & (present == ~TileBits{0})) return;
    if (changes_every_tile_ || args_.draft_mask || args_.bias_extent)
      change(scores, first_key, plain);
    hide(scores, first_key, present);
  }

 private:
  DEVICE void change(Scores& scores, int first_key, bool plain) const {
    if (args_.softcap != 0)
      for_each_score(scores, first_key, [&](auto&, int, float s) { return capped(args_, s); });
    if (args_.alibi_slopes) for_each_score(scores, first_key, with_alibi);
    if (!plain && (args_.draft_mask || args_.bias_extent)) {
      for_each_score(scores, first_key, [&](const RowOptions& row, int key, float s) {
        return masked_and_biased(args_, request_, row, key, s);
      });
    }
  }

  // Most splits end on such a tile, so this takes no branch for each score.
  DEVICE void hide(Scores& scores, int first_key, uint64_t present) const {
    const auto below = [&](int key) {
      return key <= first_key ? 0 : ~uint64_t{0} >> (64 - min(key - first_key, 64));
    };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const KeySpan span = facts_.spans[first_row_ + 8 * row];
      const uint64_t seen = (present & below(span.end) & ~below(span.begin)) >> column_of(0);
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        if (which_row(i) == row && !(seen >> (column_of(i) - column_of(0)) & 1))
          scores[i] = -kInfinity;
      }
    }
  }

  // A loop keeps the code short. Registers cannot be indexed, so the scores rotate through it.
  template <class Change>
  DEVICE void for_each_score(Scores& scores, int first_key, Change changed) const {
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int key = first_key; key != first_key + kTile; key += 2 * kAtOnce) {
      float done[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        done[i] =
            changed(facts_.options[first_row_ + 8 * which_row(i)], key + column_of(i), scores[i]);
#pragma unroll
      for (int i = 0; i < kScores; ++i)
        scores[i] = i + kAtOnce < kScores ? scores[(i + kAtOnce) % kScores] : done[i % kAtOnce];
    }
  }

  const Args& args_;
  const Request& request_;
  const RowFacts& facts_;
  int first_row_;
  PlainKeys plain_;
  float2 scales_;
  bool changes_every_tile_;
};

// The running softmax. Weights are exp2(score - origin), and a row's origin follows its running
// max only when a weight would grow too large, so the output is seldom rescaled. Each thread sums
// only its own keys until the end.
class Softmax {
 public:
  // Whether any row of the warp must move its origin. The others' bits do not depend on this.
  DEVICE bool overflows(const Scores& scores) {
#pragma unroll
    for (int row = 0; row < 2; ++row) highest_[row] = highest_of(scores + 2 * row);
    return __any_sync(kAllLanes, overflows(0) | overflows(1));
  }

  // Returns the factors that bring what was summed so far to the new origins.
  DEVICE float2 move_origins() { return {move_origin(0), move_origin(1)}; }

  // Turns scores into weights.
  DEVICE void weigh(Scores& scores) {
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      scores[i] = fast_exp2(scores[i] - origins_[which_row(i)]);
      scores[i + 1] = fast_exp2(scores[i + 1] - origins_[which_row(i)]);
      sums_[which_row(i)] += scores[i] + scores[i + 1];
    }
  }

  DEVICE void swap_rows(bool swaps) {
    swap_if(swaps, origins_[0], origins_[1]), swap_if(swaps, sums_[0], sums_[1]);
  }

  DEVICE float2 second_row() const { return {origins_[1], sums_[1]}; }

  // Takes in another thread's second_row(), and returns the factors of its own and the other's
  // sums.
  DEVICE float2 join_first_row(float2 other) {
    const float origin = fmaxf(origins_[0], other.x);
    const float2 factors = {fast_exp2(origins_[0] - origin), fast_exp2(other.x - origin)};
    origins_[0] = origin, sums_[0] = sums_[0] * factors.x + other.y * factors.y;
    return factors;
  }

  DEVICE Normaliser finish(int row) const {
    float sum = row ? sums_[1] : sums_[0];
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return {row ? origins_[1] : origins_[0], sum};
  }

 private:
  // As powers of two: the weight of the score that moves an origin, and the largest weight.
  // In float16 they lie at the top of its range, so that small weights do not underflow.
  static constexpr bool kNarrow = kProduct == Element::kFloat16;
  static constexpr float kHeadroom = kNarrow ? 15 : 0, kLimit = kNarrow ? 15.99f : 8;
  static_assert(!kNarrow || 1 << int(kHeadroom) == kFloat16WeightScale);

  // Pairwise, which keeps the chain of dependent instructions short.
  template <int kPairs = kScores / 4>
  DEVICE static float highest_of(const float* pairs) {
    if constexpr (kPairs == 1) {
      return fmaxf(pairs[0], pairs[1]);
    } else {
      return fmaxf(highest_of<kPairs / 2>(pairs), highest_of<kPairs / 2>(pairs + 2 * kPairs));
    }
  }

  DEVICE bool overflows(int row) const { return highest_[row] - origins_[row] > kLimit; }

  DEVICE float move_origin(int row) {
    float& highest = highest_[row];
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 1));
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, 2));
    // Rounded up, or a huge score's weight could still overflow.
    const float origin = overflows(row) ? __fadd_ru(highest, -kHeadroom) : origins_[row];
    const float factor = fast_exp2(origins_[row] - origin);
    origins_[row] = origin;
    sums_[row] *= factor;
    return factor;
  }

  float origins_[2] = {kLowest, kLowest}, sums_[2] = {};
  float highest_[2];  // of the thread's scores in this tile
};

// An accumulator's layout is that of wgmma's first operand, so weights stay in their thread.
DEVICE void round_weights(const Scores& exact, Weights& weights) {
  const auto pair = [&](int i) { return pack<kProduct>(exact[i], exact[i + 1]); };
#pragma unroll
  for (int i = 0; i < kScores; i += 8)
    weights[i / 8] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
}

}  // namespace decode_wgmma
