// The constants of one variant of the `mma.sync` decode kernel.
#pragma once

#include "cuda/shared/tiles.cuh"

namespace decode {

constexpr Element kCache = Element::XSPLIT_CACHE;
constexpr int kKeyDims = XSPLIT_KEY_DIMS, kValueDims = XSPLIT_VALUE_DIMS;
constexpr int kStages = XSPLIT_STAGES;
constexpr int kSharedBudget = XSPLIT_SHARED_BUDGET;  // bytes, for one block

constexpr bool kWidens = kBitsOf<kCache> < 16;
constexpr Element kProduct = kWidens ? Element::kFloat16 : kCache;  // what the tensor cores take

constexpr int kWarps = kThreads / kLanes;
constexpr int kWarpKeys = kTile / kWarps;
constexpr int kRunKeys = 16, kKeyRuns = kWarpKeys / kRunKeys;  // a run is one product's keys
constexpr int kRowGroups = kRows / 8;
constexpr int kOutputPitch = kValueDims + 4;

using Scores = float[kRowGroups][4];
using StepScores = Scores[kKeyRuns];
using Weights = uint2[kRowGroups];
using Output = OutputTile<kValueDims, kRowGroups>;

static_assert(kRows % 8 == 0 && kRowGroups <= kWarps, "each row group's queries have a warp");
static_assert(kStages >= 2);

}  // namespace decode
