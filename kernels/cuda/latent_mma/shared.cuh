// The shared memory of latent_mma/kernel.cu, and how its warps divide a step.
#pragma once

#include "cuda/latent_mma/ring.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/split_results.cuh"

constexpr int kRowGroups = kRows / 8;
static_assert(kRows == 8 || kRows == 16);
static_assert(!kFolds || kRows * sizeof(TileOutput) == XSPLIT_SPREAD_BYTES);

// A slice is two parts, and 16 of the dims that only keys have.
constexpr int kSlices = 4, kSliceParts = kParts / kSlices, kTailDims = 16;
constexpr bool kHasTail = kKeyDims > kValueDims;

// In the softmax, eight threads share a row, with four keys each.
constexpr int kRowThreads = kStep / 4;
constexpr int kScorePitch = kStep + 4, kWeightPitch = kStep + 8, kOutputPitch = kValueDims + 4;
// The threads that bring a row's query, and write its result.
constexpr int kRowWorkers = XSPLIT_THREADS / kRows;
constexpr int kQueryPitch = 2 * kKeyDims + 32;
static_assert(kRows * kQueryPitch <= sizeof Stage::records);

struct Shared {
  union {
    Ring ring;
    float outputs[kRows * kOutputPitch];
  };
  float scores[kSlices][kRows * kScorePitch];
  float weights[kRows * kWeightPitch];
  float rescales[kRows];
  float kept[kFolds ? kRows : 2], added[kFolds ? kRows : 2];  // OutputFold::Weights
  float query_factors[kParts][kRows];                         // undo the scaling to float16
  uint2 tail_queries[kSlices][kRowGroups][32];                // no registers are left for them
  float2 tops_and_sums[kRows];
  RowOutlet outlets[kRows];
  Walk<kSparse> walks[kWarps];
};

DEVICE bool holds_fp8(int part) { return part * kPartDims < kFp8Dims; }
