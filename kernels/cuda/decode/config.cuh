// The constants of one variant of the `mma.sync` decode kernel.
#pragma once

#include "cuda/shared/tiles.cuh"

namespace decode {

constexpr Element kCache = Element::XSPLIT_CACHE;
constexpr int kDims = XSPLIT_DIMS;
constexpr int kStages = XSPLIT_STAGES;
constexpr int kSharedBudget = XSPLIT_SHARED_BUDGET;  // bytes, for one block

constexpr bool kFp8 = is_fp8(kCache);
constexpr Element kProduct = kFp8 ? Element::kFloat16 : kCache;  // what the tensor cores take
constexpr int kElementBytes = kFp8 ? 1 : 2;

constexpr int kWarps = kThreads / kLanes;
constexpr int kWarpKeys = 16;
constexpr int kRowGroups = kRows / 8;
constexpr int kPitch = kDims * kElementBytes;
constexpr int kStageBytes = 2 * kWarpKeys * kPitch;  // keys, then values
constexpr int kOutputPitch = kDims + 4;

static_assert(kTile == kWarps * kWarpKeys);
static_assert(kRows % 8 == 0 && kRowGroups <= kWarps, "each row group's queries have a warp");
static_assert(kStages >= 2);

}  // namespace decode
