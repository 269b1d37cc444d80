// The constants of one variant of the `mma.sync` latent kernel, and how its warps divide a step.
#pragma once

#include <type_traits>

#include "cuda/shared/latent_config.cuh"

namespace latent_mma {

constexpr int kWarps = kThreads / 32;
constexpr int kStages = XSPLIT_STAGES;
constexpr bool kPacked = kFormat != Format::kPlain;
// A warp adds up one part of the value dims.
constexpr int kPartDims = 64, kParts = kValueDims / kPartDims;
// The dims that share a scale, and those that do at least. Weights take a power of two exactly,
// so only other scales must be applied before the weights are rounded.
constexpr int kGroupDims = kRecordOf<kFormat>.group_dims;
constexpr int kFp4GroupDims = kRecordOf<Format::kV41Fp4>.group_dims;
constexpr int kPartGroups = kFormat == Format::kV41 ? kPartDims / kFp4GroupDims : 1;
constexpr bool kRoundsLate = kFormat == Format::kV32;
// The 16-bit dims of "v4" move up to a multiple of 128 bytes.
constexpr int kWideShift = kFormat == Format::kV4 ? 64 : 0;
constexpr int kRowBytes = kRecordBytes + kWideShift;
constexpr int kPitch = kBareFp8                  ? (kRowBytes + 127) / 128 * 128
                       : kFormat == Format::kV41 ? kRowBytes + 16  // a stage must hold the queries
                                                 : kRowBytes;
static_assert(kStep == 32 && kWarps == kParts && kStages >= 2 && kStages < kWarps);

// Widening fp8, or many rows, leave no time to spare. So the warps that have no row in the softmax
// do the loading meanwhile, which also saves a barrier.
constexpr bool kLoadsAside = XSPLIT_LOADS_ASIDE;
constexpr int kFirstLoader = kLoadsAside ? kWarps / 2 : 0, kLoaders = kWarps - kFirstLoader;
static_assert(kStages <= kLoaders && (!kLoadsAside || kStages > 2));

constexpr int kRowGroups = kRows / 8;
static_assert(kRows == 8 || kRows == 16 || (kRows == 32 && !kFolds));

constexpr int kHalfDims = kPartDims / 2;  // a warp adds up its part in two halves
// A folding kernel has a second output. Of each thread's, this many fours lie in shared memory.
constexpr int kParkedFours = XSPLIT_PARKED_FOURS;

// A slice is two parts, and the first slices also have 32 bytes of the dims that only keys have.
constexpr int kSlices = 4, kSliceParts = kParts / kSlices, kTailDims = kBareFp8 ? 32 : 16;
constexpr int kSliceDims = kSliceParts * kPartDims;
constexpr int kTailSlices = (kKeyDims - kValueDims) / kTailDims;

// In the softmax, eight threads share a row, with four keys each. At most half of the warps take
// part, so a thread may have several rows, kRowsAtOnce apart.
constexpr int kRowThreads = kStep / 4;
constexpr int kRowsAtOnce = kRows < 16 ? kRows : 16, kOwnRows = kRows / kRowsAtOnce;
constexpr int kScorePitch = kStep + 4, kWeightPitch = kStep + 8, kOutputPitch = kValueDims + 4;
// The threads that bring a row's query, and write its result.
constexpr int kRowWorkers = kThreads / kRows;
constexpr int kQueryPitch = 2 * kKeyDims + 32;

// Keeps a thread's offset in a register. The assembler would work it out anew in every step.
DEVICE unsigned kept(unsigned offset) { return __shfl_sync(kAllLanes, offset, lane_id()); }

template <class T, class Base>
DEVICE auto& at(Base& base, unsigned bytes) {
  using Byte = std::conditional_t<std::is_const_v<Base>, const char, char>;
  using Own = std::conditional_t<std::is_const_v<Base>, const T, T>;
  return *reinterpret_cast<Own*>(reinterpret_cast<Byte*>(&base) + bytes);
}

}  // namespace latent_mma
