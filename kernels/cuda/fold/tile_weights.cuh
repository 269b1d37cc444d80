// What latent_wgmma/kernel.cu leaves in scratch for fold/weights.cu.
#pragma once

#include "cuda/latent_wgmma/layout.cuh"

namespace fold {

// One row tile of one spread tile.
struct TileWeights {
  char panel[kPanelBytes];
  float2 maxima_and_sums[latent_wgmma::kGroupThreads];  // of own_row(lane % 2); each sum is of two
                                                        // lanes

  DEVICE static TileWeights* of(const Args& args, int place, int row_tile) {
    return reinterpret_cast<TileWeights*>(args.scratch + args.tile_result_offset) +
           place * args.row_tiles + row_tile;
  }
};
static_assert(!kFolds || sizeof(TileWeights) == kSpreadBytes);

}  // namespace fold
