// The shared memory of latent_mma/kernel.cu.
#pragma once

#include "cuda/latent_mma/ring.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/split_results.cuh"

namespace latent_mma {

static_assert(kRows * kQueryPitch <= sizeof Stage::records);

struct StepMemory {
  union {
    Ring ring;
    float outputs[kRows * kOutputPitch];
  };
  float scores[kSlices][kRows * kScorePitch];
  float weights[kRows * kWeightPitch];
  float rescales[kRows];
  float kept[kFolds ? kRows : 2], added[kFolds ? kRows : 2];    // OutputFold::Weights
  float query_factors[kParts + kBareFp8 * kTailSlices][kRows];  // undo the scaling to float16
  uint2 tail_queries[kSlices][kRowGroups][32];                  // no registers are left for them
  float2 maxima_and_sums[kRows];
  RowOutlet outlets[kRows];
  Walk<kSparse> walks[kWarps];
};

DEVICE bool holds_fp8(int part) { return part * kPartDims < kFp8Dims; }

}  // namespace latent_mma
