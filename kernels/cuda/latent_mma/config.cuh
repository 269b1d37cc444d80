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
constexpr int kRowBytes = kRecordBytes + kWideShift;
constexpr int kPitch = kBareFp8 ? (kRowBytes + 127) / 128 * 128 : kRowBytes;
static_assert(kStep == 32 && kWarps == kParts && kStages >= 2 && kStages < kWarps);

constexpr int kRowGroups = kRows / 8;
static_assert(kRows == 8 || kRows == 16);

// A slice is two parts, and the first slices also have 32 bytes of the dims that only keys have.
constexpr int kSlices = 4, kSliceParts = kParts / kSlices, kTailDims = kBareFp8 ? 32 : 16;
constexpr int kTailSlices = (kKeyDims - kValueDims) / kTailDims;

// In the softmax, eight threads share a row, with four keys each.
constexpr int kRowThreads = kStep / 4;
constexpr int kScorePitch = kStep + 4, kWeightPitch = kStep + 8, kOutputPitch = kValueDims + 4;
// The threads that bring a row's query, and write its result.
constexpr int kRowWorkers = kThreads / kRows;
constexpr int kQueryPitch = 2 * kKeyDims + 32;

}  // namespace latent_mma
