// The scores and the softmax of latent_mma/kernel.cu.
#pragma once

#include "cuda/latent_mma/memory.cuh"

namespace latent_mma {

// A warp's share of the scores.
class Scorer {
 public:
  DEVICE Scorer(const Args& args, unsigned warp, const char* queries, StepMemory& shared)
      : slice_(warp % kSlices), first_key_(warp / kSlices * 16) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const char* row = queries + (8 * n + lane_id() / 4) * kQueryPitch;
      const auto fit = [&](auto& tile, int part) {
        const float factor = tile.rescale_to_float16(args);
        if (first_key_ == 0 && lane_id() % 4 == 0)
          shared.query_factors[part][8 * n + lane_id() / 4] = factor;
      };
      if (has_tail() && first_key_ == 0) {
        QueryTile<kTailDims> tail;
        tail.load(row, tail_dim(), kBareFp8);
        if constexpr (kBareFp8) fit(tail, kParts + slice_);
        UNROLL for (int i = 0; i < kTailSteps; ++i) {
          shared.tail_queries[kTailSteps * slice_ + i][n][lane_id()] = tail.steps[i];
        }
      }
#pragma unroll
      for (int i = 0; i < kSliceParts; ++i) {
        parts_[i][n].load(row, part(i) * kPartDims, is_fp8(i));
        if (is_fp8(i)) fit(parts_[i][n], part(i));
      }
    }
  }

  DEVICE void score(const Stage& stage, bool fnuz, StepMemory& shared) const {
    const auto keys = keys_in<kPitch>(shared_address(stage.records) + first_key_ * kPitch);
    Scores scores = {};
    if (has_tail()) {
      const auto queries = [&](int n, int i) {
        return shared.tail_queries[kTailSteps * slice_ + i][n][lane_id()];
      };
      constexpr Element kTail = kBareFp8 ? Element::kE4m3fn : kWide;
      multiply_keys<kTail, kTailDims>(scores, keys.along(row_offset(tail_dim())), queries);
      UNROLL for (int i = 0; kBareFp8 && i < 4 * kRowGroups; ++i) {
        scores[i / 4][i % 4] *= query_factor(shared, kParts + slice_, i / 4, i % 4);
      }
    }
#pragma unroll
    for (int i = 0; i < kSliceParts; ++i) {
      if (!is_fp8(i)) {
        multiply_keys<kWide>(scores, keys.along(row_offset(part(i) * kPartDims)), parts_[i]);
      } else if (kPacked && fnuz) {
        add_fp8<Element::kE4m3fnuz>(scores, shared, stage, keys, i);
      } else {
        add_fp8<Element::kE4m3fn>(scores, shared, stage, keys, i);
      }
    }
    float* shares = shared.scores[slice_] + lane_id() % 4 * 2 * kScorePitch + own_key();
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) {
      shares[(i / 4 * 8 + i % 2) * kScorePitch + i / 2 % 2 * 8] = scores[i / 4][i % 4];
    }
  }

 private:
  using Scores = float[kRowGroups][4];

  static constexpr int kTailSteps = kTailDims / 16;

  // For entry c of row group n's scores.
  DEVICE static float query_factor(const StepMemory& shared, int part, int n, int c) {
    return shared.query_factors[part][8 * n + lane_id() % 4 * 2 + c % 2];
  }

  DEVICE bool has_tail() const {
    return kTailSlices == kSlices || (kTailSlices && slice_ < kTailSlices);
  }
  DEVICE int part(int i) const { return slice_ * kSliceParts + i; }
  DEVICE int tail_dim() const { return kValueDims + slice_ * kTailDims; }
  DEVICE int own_key() const { return first_key_ + lane_id() / 4; }
  // Only the very last part of "v4" differs from the rest.
  DEVICE bool is_fp8(int i) const {
    return kFp8Dims && (holds_fp8(kParts - kSliceParts + i) || slice_ < kSlices - 1);
  }

  template <Element kFp8>
  DEVICE void add_fp8(Scores& scores, const StepMemory& shared, const Stage& stage,
                      TileAddress<kPitch> keys, int i) const {
    Scores raw = {};
    multiply_keys<kFp8>(raw, keys.along(part(i) * kPartDims), parts_[i]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float scale = kPacked ? stage.scales[part(i)][own_key() + c / 2 * 8] : 1;
#pragma unroll
      for (int n = 0; n < kRowGroups; ++n) {
        const float factor = query_factor(shared, part(i), n, c);
        scores[n][c] = kPacked ? fmaf(raw[n][c] * factor, scale, scores[n][c])
                               : fmaf(raw[n][c], factor, scores[n][c]);
      }
    }
  }

  unsigned slice_, first_key_;
  QueryTile<kPartDims> parts_[kSliceParts][kRowGroups];
};

// The running softmax of the thread's row. It sums only its own keys until the end.
struct Softmax {
  float running_max = kLowest, sum = 0;

  // The row sees the tile's first `visible` keys.
  DEVICE void weigh(StepMemory& shared, const Stage& stage, float scale, int visible) {
    const int r = threadIdx.x / kRowThreads, first = threadIdx.x % kRowThreads * 4;
    float4 total = *reinterpret_cast<const float4*>(stage.biases + first);
#pragma unroll
    for (const auto& shares : shared.scores) {
      add_scaled(total, *reinterpret_cast<const float4*>(shares + r * kScorePitch + first), scale);
    }
    float s[4] = {total.x, total.y, total.z, total.w}, new_max = running_max;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!kSparse && first + i >= visible) s[i] = -kInfinity;
      new_max = fmaxf(new_max, s[i]);
    }
#pragma unroll
    for (int reach = 1; reach < kRowThreads; reach *= 2) {
      new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, reach));
    }
    const float rescale = fast_exp2(running_max - new_max);
    running_max = new_max;
#pragma unroll
    for (float& score : s) score = weight_of(score, running_max);
    sum = fmaf(sum, rescale, (s[0] + s[1]) + (s[2] + s[3]));
    *reinterpret_cast<float4*>(shared.weights + r * kWeightPitch + first) = {s[0], s[1], s[2],
                                                                             s[3]};
    if (first == 0) shared.rescales[r] = rescale;
  }

  // Returns the row's running max and sum, and begins afresh.
  DEVICE float2 finish() {
#pragma unroll
    for (int reach = 1; reach < kRowThreads; reach *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, reach);
    }
    const float2 end = {unit_score(running_max), sum};
    *this = {};
    return end;
  }
};

}  // namespace latent_mma
