// The constants of the merge of many latent rows.
#pragma once

#include "cuda/merge/state.cuh"

namespace latent_merge {

constexpr int kHeads = merge::kWarps;  // of a block
constexpr int kRunDims = 4 * kLanes;   // that a warp reads at once
constexpr int kRuns = 4;               // of a row
constexpr int kMostLoads = 12;         // that a thread's registers have room for
static_assert(kHeads == kRuns);

}  // namespace latent_merge
