// The scores of latent_mma/kernel.cu.
#pragma once

#include "cuda/latent_mma/memory.cuh"

namespace latent_mma {

// A warp's share of the scores.
class Scorer {
 public:
  DEVICE Scorer(const Args& args, unsigned warp, const char* queries, StepMemory& shared)
      : slice_(warp % kSlices) {
    const unsigned first_key = warp / kSlices * 16, own_key = first_key + lane_id() / 4;
    keys_ = kept(keys_in<kPitch>(first_key * kPitch).along(row_offset(slice_ * kSliceDims)).bits);
    scales_ = kept(slice_ * kSliceParts * Scales::kPitch + 4 * own_key);
    shares_ = kept(4 * ((slice_ * kRows + lane_id() % 4 * 2) * kScorePitch + own_key));
    const float scale = args.scale * (kBareFp8 ? load_scale(args.k_scales, 0) : 1) * kLog2e;
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      const char* row = queries + (8 * n + lane_id() / 4) * kQueryPitch;
      QueryTile<kTailDims> tail = {};
      if (has_tail()) tail.load(row, tail_dim(), kBareFp8);
      UNROLL for (int i = 0; i < kSliceParts; ++i) {
        parts_[i][n].load(row, slice_ * kSliceDims + i * kPartDims, is_fp8(i));
      }
      const float undo = kFp8Dims ? fit(args, n, tail) : 1;
      if (first_key) continue;
      if (lane_id() % 4 == 0) shared.score_scales[8 * n + lane_id() / 4][slice_] = scale * undo;
      if (!has_tail()) continue;
      UNROLL for (int i = 0; i < kTailSteps; ++i) {
        shared.tail_queries[kTailSteps * slice_ + i][n][lane_id()] = tail.steps[i];
      }
    }
  }

  DEVICE void score(const Stage& stage, bool fnuz, bool fp4, StepMemory& shared) const {
    const TileAddress<kPitch> keys = {shared_address(stage.records) + keys_};
    Scores scores = {};
    if (has_tail()) {
      const auto queries = [&](int n, int i) {
        return shared.tail_queries[kTailSteps * slice_ + i][n][lane_id()];
      };
      const TileAddress<kPitch> row = {keys.bits - row_offset(slice_ * kSliceDims)};
      constexpr Element kTail = kBareFp8 ? Element::kE4m3fn : kWide;
      multiply_keys<kTail, kTailDims>(scores, row.along(row_offset(tail_dim())), queries);
    }
    if constexpr (kFormat == Format::kV41) {
      if (fp4) add_fp8<Element::kE4m3fn, kFp4GroupDims>(scores, stage, keys);
    }
    if constexpr (kFp8Dims > 0) {
      if (!fp4) {
        kPacked&& fnuz ? add_fp8<Element::kE4m3fnuz, kGroupDims>(scores, stage, keys)
                       : add_fp8<Element::kE4m3fn, kGroupDims>(scores, stage, keys);
      }
    }
    UNROLL for (int i = 0; i < kSliceParts; ++i) {
      if (is_fp8(i)) continue;
      const int offset =
          kFp8Dims ? row_offset(kFp8Dims) - (kFp8Dims - kPartDims) : 2 * kPartDims * i;
      multiply_keys<kWide, kPartDims>(scores, keys.along(offset),
                                      [&](int n, int step) { return parts_[i][n].steps[step]; });
    }
    float* shares = &at<float>(shared.scores, shares_);
    UNROLL for (int i = 0; i < 4 * kRowGroups; ++i) {
      shares[(i / 4 * 8 + i % 2) * kScorePitch + i / 2 % 2 * 8] = scores[i / 4][i % 4];
    }
  }

 private:
  using Scores = float[kRowGroups][4];

  static constexpr int kTailSteps = kTailDims / 16, kPartSteps = kPartDims / 16;

  DEVICE bool has_tail() const {
    return kTailSlices == kSlices || (kTailSlices && slice_ < kTailSlices);
  }
  DEVICE int tail_dim() const { return kValueDims + slice_ * kTailDims; }
  // Only the very last part of "v4" differs from the rest.
  DEVICE bool is_fp8(int i) const {
    return kFp8Dims && (holds_fp8(kParts - kSliceParts + i) || slice_ < kSlices - 1);
  }

  // All the slice's dims of a row take one factor, so that their products can share one sum.
  DEVICE float fit(const Args& args, int n, QueryTile<kTailDims>& tail) {
    const QueryFit own(args, parts_[0][n].magnitudes(parts_[1][n].magnitudes(tail.magnitudes())));
    tail.rescale<kWide>(args, own);
    UNROLL for (int i = 0; i < kSliceParts; ++i) {
      is_fp8(i) ? parts_[i][n].rescale<Element::kFloat16>(args, own)
                : parts_[i][n].rescale<kWide>(args, own);
    }
    return own.inverse();
  }

  // The slice's fp8 dims, of which each kDims have a scale, unless that is 0.
  template <Element kFp8, int kDims>
  DEVICE void add_fp8(Scores& scores, const Stage& stage, TileAddress<kPitch> keys) const {
    Scores raw = {};
    uint4 m;
    UNROLL for (int step = 0; step < kSliceDims / 16; ++step) {
      const int i = step / kPartSteps, dims = 16 * (step + 1);
      if (!is_fp8(i)) break;
      if (step % 2 == 0) m = load_matrices(keys.along(16 * step).bits);
      const uint32_t upper = step % 2 ? m.z : m.x, lower = step % 2 ? m.w : m.y;
      const uint4 tile = {widen_to_float16<kFp8, false>(upper),
                          widen_to_float16<kFp8, false>(lower), widen_to_float16<kFp8, true>(upper),
                          widen_to_float16<kFp8, true>(lower)};
      UNROLL for (int n = 0; n < kRowGroups; ++n) {
        mma<Element::kFloat16>(kDims ? raw[n] : scores[n], tile,
                               parts_[i][n].steps[step % kPartSteps]);
      }
      if constexpr (kDims > 0) {
        if (dims % kDims) continue;
        const int row = (dims - 1) % kPartDims / kDims * kParts + i;
        const float* scales = &at<float>(stage.scales.floats[row], scales_);
        UNROLL for (int c = 0; c < 4 * kRowGroups; ++c) {
          float& own = raw[c / 4][c % 4];
          scores[c / 4][c % 4] = fmaf(own, scales[c / 2 % 2 * 8], scores[c / 4][c % 4]), own = 0;
        }
      }
    }
  }

  unsigned slice_;
  unsigned keys_, scales_, shares_;  // the lane's offsets within `records`, `floats` and `scores`
  QueryTile<kPartDims> parts_[kSliceParts][kRowGroups];
};

}  // namespace latent_mma
