// A wave's tile of keys in LDS, and its two matrix products.
//
// Keys are the rows of both products' A operand, and query rows the columns of B, so nothing is
// padded beyond 16 query rows. The scores come out as the B operand of the product with the values.
#pragma once

#include "hip/shared/schedule.h"

constexpr int kKeyGroups = kTile / 16, kRowGroups = kRows / 16;
static_assert((kTile == 16 || kTile == 32) && kRows % 16 == 0);

// In a product, a lane holds one query row of each row group, and four keys of each key group.
DEVICE int own_row(int row_group) { return 16 * row_group + lane_id() % 16; }
DEVICE int quarter() { return lane_id() / 16; }

// In a load, four neighbouring lanes fetch 64 adjacent bytes of one key of each key group.
constexpr int kLoadBytes = 64;
DEVICE int loaded_key(int key_group) { return 16 * key_group + lane_id() / 4; }
DEVICE int loaded_part() { return lane_id() % 4; }

// Those four lanes share the work of finding their keys. Each finds one plane of one of them: the
// key itself, or else its value or its scales.
DEVICE int sought_key() { return loaded_key(loaded_part() / 2 % kKeyGroups); }
DEVICE int sought_plane() { return lane_id() % 2; }
DEVICE const char* shared_find(const char* found, int key_group, int plane) {
  return from_quad(found, 2 * key_group + plane);
}

// Of some row groups.
template <int kGroups>
using Scores = float4[kGroups][kKeyGroups];
template <int kGroups>
using Weights = u32x2[kGroups][kKeyGroups];

// Which keys of a tile are present, as the votes of the lanes that sought them.
struct Presence {
  u64 votes;

  DEVICE bool all() const { return votes == ~u64{0}; }
  DEVICE bool of_own_key(int key_group, int i) const {
    return static_cast<u32>(votes >> 16 * quarter()) >> (4 * i + 2 * key_group) & 1;
  }
};

// The keys or the values of a tile, always as 16-bit values. Only one wave uses it.
template <int kDims>
struct Stage {
  static constexpr int kPitch = 2 * kDims + 16;  // the padding spreads the keys over the banks
  alignas(16) char bytes[kTile * kPitch];

  template <class T>
  DEVICE T& at(int key, int dim) {
    return *reinterpret_cast<T*>(bytes + key * kPitch + 2 * dim);
  }

  // The lane's part of load number `load` of a key, from a 16-bit cache.
  DEVICE void put(int key_group, int load, u32x4 values) {
    at<u32x4>(loaded_key(key_group), 32 * load + 8 * loaded_part()) = values;
  }

  // The same from an fp8 cache. `widen` converts four bytes.
  DEVICE void put(int key_group, int load, u32x4 bytes, auto widen) {
    u32x4* to = &at<u32x4>(loaded_key(key_group), 64 * load + 16 * loaded_part());
    to[0] = joined(widen(bytes.x), widen(bytes.y));
    to[1] = joined(widen(bytes.z), widen(bytes.w));
  }
};

// kDims dims of the block's query rows: whole runs of 32, and at most one of 16 after them.
template <Element kType, int kDims>
class QueryTile {
 public:
  DEVICE void load(int row_group, const char* runs, const char* tail = nullptr) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      runs_[row_group][run] = ::load<u32x4>(runs + 64 * run + 16 * quarter());
    }
    if constexpr (kHasTail) tails_[row_group] = ::load<u32x2>(tail + 8 * quarter());
  }

  DEVICE void multiply_keys(Stage<kDims>& stage, Scores<kRowGroups>& scores) const {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) {
        const auto keys = stage.template at<u32x4>(own_row(k), 32 * run + 8 * quarter());
        UNROLL for (int n = 0; n < kRowGroups; ++n) {
          scores[n][k] = multiply_add<kType>(keys, runs_[n][run], run ? scores[n][k] : 0);
        }
      }
    }
    UNROLL for (int k = 0; kHasTail && k < kKeyGroups; ++k) {
      const auto keys = stage.template at<u32x2>(own_row(k), 32 * kRuns + 4 * quarter());
      UNROLL for (int n = 0; n < kRowGroups; ++n) {
        scores[n][k] = multiply_add<kType>(keys, tails_[n], scores[n][k]);
      }
    }
  }

 private:
  static constexpr int kRuns = kDims / 32;
  static constexpr bool kHasTail = kDims % 32;
  u32x4 runs_[kRowGroups][kRuns];
  u32x2 tails_[kRowGroups];
};

// The weighted sums of kDims dims of the values, in spans of 64 dims. A lane holds four columns of
// each span, a column being four adjacent dims.
template <Element kType, int kDims>
class OutputTile {
 public:
  static constexpr int kSpans = kDims / 64;

  DEVICE void rescale(int row_group, float factor) {
    UNROLL for (auto& span : sums_[row_group]) { UNROLL for (float4& sums : span) sums *= factor; }
  }

  DEVICE void keep_in_accumulators(int row_group) {
    UNROLL for (auto& span : sums_[row_group]) {
      UNROLL for (float4& sums : span)::keep_in_accumulators(sums);
    }
  }

  DEVICE void add(auto& stage, const Weights<kRowGroups>& weights) {
    UNROLL for (int span = 0; span < kSpans; ++span) {
      u32x2 values[kKeyGroups][4];
      UNROLL for (int k = 0; k < kKeyGroups; ++k) read_values(stage, k, span, values[k]);
      UNROLL for (int n = 0; n < kRowGroups; ++n) {
        UNROLL for (int i = 0; i < 4; ++i) {
          float4& sums = sums_[n][span][i];
          if constexpr (kKeyGroups == 1) {
            sums = multiply_add<kType>(values[0][i], weights[n][0], sums);
          } else {
            sums = multiply_add<kType>(joined(values[0][i], values[kKeyGroups - 1][i]),
                                       joined(weights[n][0], weights[n][kKeyGroups - 1]), sums);
          }
        }
      }
    }
  }

  DEVICE float4 column(int row_group, int span, int i) const {
    const auto& sums = sums_[row_group][span];
    return kGfx950 ? sums[i] : float4{sums[0][i], sums[1][i], sums[2][i], sums[3][i]};
  }

  // Where column `i` lies in its span.
  DEVICE static int column_dim(int i) {
    return kGfx950 ? 16 * i + 4 * quarter() : 16 * quarter() + 4 * i;
  }

 private:
  // Four A operands, each one dim of the lane's four keys.
  DEVICE static void read_values(auto& stage, int key_group, int span, u32x2 (&values)[4]) {
    const int first_key = 16 * key_group + 4 * quarter(), lane = lane_id() % 16;
#if defined(__gfx950__)
    UNROLL for (int i = 0; i < 4; ++i) {
      const int dim = 64 * span + 16 * i + lane % 4 * 4;
      values[i] = read_transposed(&stage.template at<char>(first_key + lane / 4, dim));
    }
#else
    // Any dim may be any row of A, so a lane transposes four dims of its own keys in registers.
    u32x2 keys[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      keys[i] = stage.template at<u32x2>(first_key + i, 64 * span + 4 * lane);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      values[2 * i] = {low_halves(keys[0][i], keys[1][i]), low_halves(keys[2][i], keys[3][i])};
      values[2 * i + 1] = {high_halves(keys[0][i], keys[1][i]),
                           high_halves(keys[2][i], keys[3][i])};
    }
#endif
  }

  float4 sums_[kRowGroups][kSpans][4] = {};
};
