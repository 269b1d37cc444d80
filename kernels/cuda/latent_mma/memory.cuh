// The shared memory of latent_mma/kernel.cu.
#pragma once

#include "cuda/latent_mma/ring.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/split_results.cuh"

namespace latent_mma {

using Weight = std::conditional_t<kRoundsLate, float, uint16_t>;

struct StepMemory {
  union {
    Ring ring;
    float outputs[kRows * kOutputPitch];
  };
  float scores[kSlices][kRows * kScorePitch];
  alignas(16) Weight weights[kRows * kWeightPitch];
  float rescales[kRows];
  float kept[kFolds ? kRows : 2], added[kFolds ? kRows : 2];  // OutputFold::Weights
  alignas(16) float score_scales[kRows][kSlices];  // each undoes its slice's QueryFit too
  uint2 tail_queries[kTailSlices ? kSlices : 1][kRowGroups][32];  // no registers are left for them
  float2 maxima_and_sums[kRows];
  float4 parked[kParkedFours ? kParkedFours * kThreads : 1];
  RowOutlet outlets[kRows];
  Walk<kSparse> walks[kWarps];
};

DEVICE bool holds_fp8(int part) { return part * kPartDims < kFp8Dims; }

}  // namespace latent_mma
