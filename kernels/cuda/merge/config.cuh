// The constants of the merges.
#pragma once

#include "cuda/shared/results.cuh"

namespace merge {

constexpr int kBatch = 8;  // splits that a thread has in flight
constexpr int kWarpBits = 2, kWarps = 1 << kWarpBits;
constexpr int kMostGroupBits = 3;  // of the ways that share a warp
static_assert(kThreads == kLanes * kWarps);

}  // namespace merge
