// What latent_mma/kernel.cu leaves in scratch for fold/outputs.cu.
#pragma once

#include "cuda/shared/results.cuh"

namespace fold {

// One row of one spread tile.
struct alignas(32) TileOutput {
  static constexpr int kDims = 512;
  float sums[kDims];
  float2 max_and_sum;

  DEVICE static unsigned rows(const Args& args) { return args.most_q_len * args.q_heads; }
  DEVICE static TileOutput* of(const Args& args, int place, int row) {
    return reinterpret_cast<TileOutput*>(args.scratch + args.tile_result_offset) +
           (place * rows(args) + row);
  }
};

}  // namespace fold
