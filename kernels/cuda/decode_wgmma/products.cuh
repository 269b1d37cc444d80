// The two products of a warpgroup's 64 rows: queries with keys, and weights with values.
#pragma once

#include "cuda/decode_wgmma/softmax.cuh"

namespace decode_wgmma {

// Makes the two warpgroups of rows take turns, where `is_shared`. The first begins.
class Baton {
 public:
  DEVICE Baton(int group, bool is_shared) : group_(group), is_shared_(is_shared) {}

  // Once, before the block's first split.
  DEVICE void deal() const {
    if (group_ == 1) pass();
  }

  DEVICE void take() const {
    if (is_shared_) sync_threads(kBatonBarrier + group_, 2 * kGroupThreads);
  }

  DEVICE void pass() const {
    if (is_shared_) pass_barrier(kBatonBarrier + 1 - group_, 2 * kGroupThreads);
  }

 private:
  int group_;
  bool is_shared_;
};

class Queries {
 public:
  // Of the block's rows from 16 * warp on.
  DEVICE Queries(Shared& shared, QueryRing::Turn& turn, int warp) {
    const QueryPanels& panels = shared.queries.take(turn);
    const auto start = panels.at(16 * warp + lane_id() % 16, lane_id() / 16);
    if constexpr (kHoldsQueries || kFp8) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 m = load_matrices(panels.along(start, 32 * i));
        rows_[0].steps[i] = {m.x, m.z}, rows_[1].steps[i] = {m.y, m.w};
      }
    }
    if constexpr (kHoldsQueries) shared.queries.release(turn);
    start_ = start;
    descriptor_ = panels.descriptor(warp / kGroupWarps * kGroupRows);
  }

  // Brings the rows into the products' type, and returns the factors that undo any scaling.
  DEVICE float2 convert(const Args& args, int group) {
    if constexpr (!kFp8) return {1, 1};
    const float2 factors = {rows_[0].rescale_to_float16(args), rows_[1].rescale_to_float16(args)};
    if constexpr (!kHoldsQueries) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) store_matrices(QueryPanels::along(start_, 32 * i), step(i));
      fence_for_wgmma();
      sync_threads(kQueryBarrier + group, kGroupThreads);
    }
    return factors;
  }

  DEVICE void start_scoring(const KeyPanels& panels, Scores& scores) const {
    const auto operand = [&](int i) {
      if constexpr (kHoldsQueries) {
        return step(i);
      } else {
        return descriptor_ + QueryPanels::dims_step(i);
      }
    };
    const uint64_t keys = panels.descriptor();
    pin(scores);
    start_wgmma([&] {
      wgmma_by_rows<kProduct, false>(scores, operand(0), keys);
#pragma unroll
      for (int i = 1; i < kSteps; ++i)
        wgmma_by_rows<kProduct, true>(scores, operand(i), keys + KeyPanels::dims_step(i));
    });
  }

  // Once the split's last tile is scored.
  DEVICE void release(Shared& shared, QueryRing::Turn turn) const {
    if constexpr (!kHoldsQueries) shared.queries.release(turn);
  }

 private:
  static constexpr int kSteps = kKeyDims / 16;

  DEVICE uint4 step(int i) const {
    return {rows_[0].steps[i].x, rows_[1].steps[i].x, rows_[0].steps[i].y, rows_[1].steps[i].y};
  }

  QueryTile<kKeyDims> rows_[2];
  TileAddress<QueryPanels::kPitch> start_;
  uint64_t descriptor_;
};

// The unnormalised output of the thread's two rows.
class Output {
 public:
  DEVICE void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < kValueDims / 2; ++i) sums_[i] *= which_row(i) ? factors.y : factors.x;
    pin(sums_);
  }

  DEVICE void start_adding(const Weights& weights, const ValuePanels& panels) {
    const uint64_t values = panels.descriptor();
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < kTile / 16; ++i)
        wgmma_by_columns<kProduct>(sums_, weights[i], values + ValuePanels::rows_step(i));
    });
  }

  DEVICE void finish_adding() { finish_wgmma(sums_); }

  // Makes the second row the first.
  DEVICE void swap_rows(bool swaps) {
#pragma unroll
    for (int i = 0; i < kValueDims / 2; ++i) {
      if (which_row(i) == 0) swap_if(swaps, sums_[i], sums_[i + 2]);
    }
  }

  DEVICE void give_second_row(Handover& to, int thread) const {
#pragma unroll
    for (int i = 0; i < kValueDims / 16; ++i) {
      const float* own = sums_ + 8 * i + 2;
      to.outputs[i][thread] = {own[0], own[1], own[4], own[5]};
    }
  }

  // `factors` are those of the thread's own sums and of the other's.
  DEVICE void join_first_row(const Handover& from, int thread, float2 factors) {
    const auto join = [=](float& own, float other) { own = own * factors.x + other * factors.y; };
#pragma unroll
    for (int i = 0; i < kValueDims / 16; ++i) {
      float* own = sums_ + 8 * i;
      const float4 other = from.outputs[i][thread];
      join(own[0], other.x), join(own[1], other.y), join(own[4], other.z), join(own[5], other.w);
    }
  }

  // The whole warp calls it, for its first or second eight rows.
  DEVICE void write(const Args& args, const Split& split, const RowOutlet& outlet, int row,
                    Normaliser normaliser, bool is_live) const {
    // Neighbouring lanes swap pairs of dims, so that each has four in a row to store.
    const bool odd = lane_id() % 2;
    float4 fours[kValueDims / 16];
#pragma unroll
    for (int i = 0; i < kValueDims / 16; ++i) {
      const auto own = [&](int j) { return row ? sums_[8 * i + j + 2] : sums_[8 * i + j]; };
      const float low[2] = {own(0), own(1)}, high[2] = {own(4), own(5)};
      const float x = __shfl_xor_sync(kAllLanes, odd ? low[0] : high[0], 1);
      const float y = __shfl_xor_sync(kAllLanes, odd ? low[1] : high[1], 1);
      fours[i] = odd ? float4{x, y, high[0], high[1]} : float4{low[0], low[1], x, y};
    }
    if (!is_live) return;
    const int first_dim = lane_id() % 2 * 8 + lane_id() / 2 % 2 * 4;
    outlet.writer(args, split, normaliser.lse2, first_dim == 0).write([&](auto store) {
#pragma unroll
      for (int i = 0; i < kValueDims / 16; ++i)
        store(first_dim + 16 * i, scaled(fours[i], normaliser.factor));
    });
  }

 private:
  float sums_[kValueDims / 2] = {};
};

}  // namespace decode_wgmma
