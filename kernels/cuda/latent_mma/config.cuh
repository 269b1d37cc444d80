// The constants of one variant of the `mma.sync` latent kernel, and how its warps divide a step.
#pragma once

#include "cuda/shared/latent_config.cuh"

namespace latent_mma {

constexpr int kWarps = kThreads / 32;
constexpr int kStages = XSPLIT_STAGES;
constexpr bool kPacked = kFormat != Format::kPlain;
// The value dims come in parts, each with one scale or none.
constexpr int kPartDims = 64, kParts = kValueDims / kPartDims;
// The 16-bit dims of "v4" move up to a multiple of 128 bytes.
constexpr int kWideShift = kFormat == Format::kV4 ? 64 : 0;
constexpr int kPitch = kRecordBytes + kWideShift;
static_assert(kStep == 32 && kWarps == kParts && kStages >= 2 && kStages < kWarps);

constexpr int kRowGroups = kRows / 8;
static_assert(kRows == 8 || kRows == 16);

// A slice is two parts, and 16 of the dims that only keys have.
constexpr int kSlices = 4, kSliceParts = kParts / kSlices, kTailDims = 16;
constexpr bool kHasTail = kKeyDims > kValueDims;

// In the softmax, eight threads share a row, with four keys each.
constexpr int kRowThreads = kStep / 4;
constexpr int kScorePitch = kStep + 4, kWeightPitch = kStep + 8, kOutputPitch = kValueDims + 4;
// The threads that bring a row's query, and write its result.
constexpr int kRowWorkers = kThreads / kRows;
constexpr int kQueryPitch = 2 * kKeyDims + 32;

}  // namespace latent_mma
