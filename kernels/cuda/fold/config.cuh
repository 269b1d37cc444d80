// The constants of one variant of fold/outputs.cu. fold/weights.cu has those of latent_wgmma.
#pragma once

#include "cuda/fold/tile_output.cuh"

namespace fold {

constexpr bool kSparse = XSPLIT_SPARSE;
constexpr int kInFlight = XSPLIT_IN_FLIGHT;  // tiles whose outputs a thread has asked for
constexpr int kAtOnce = 4;                   // of those, with no branch between them
static_assert(4 * kThreads == TileOutput::kDims);

}  // namespace fold
