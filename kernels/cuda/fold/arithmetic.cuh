// How a folding kernel adds up a split: tile by tile, in order, each with a softmax of its own.
//
// The sum is either the split kernel's work, or that of a second kernel after many blocks have
// taken the tiles. Both use this arithmetic, so the bits are the same.
#pragma once

#include "cuda/ptx/sm80.cuh"

// For latent_mma/kernel.cu, whose tiles each yield an output.
struct OutputFold {
  struct Weights {
    float kept, added;

    DEVICE float apply(float folded, float tile) const { return fmaf(tile, added, folded * kept); }
  };

  float top = kLowest, sum = 0;

  DEVICE Weights add(float2 top_and_sum) {
    const float new_top = fmaxf(top, top_and_sum.x);
    const Weights weights = {fast_exp2(top - new_top), fast_exp2(top_and_sum.x - new_top)};
    top = new_top;
    sum = weights.apply(sum, top_and_sum.y);
    return weights;
  }
};

// For latent_wgmma/kernel.cu, which has no room for a second output. Its tiles yield weights, and
// the one output moves to the scale of each tile in turn.
class WeightFold {
 public:
  float top = kLowest, sum = 0;

  // A tile that lies far below an earlier one adds nothing, and its scale would overflow the sums.
  DEVICE bool counts(float tile_top) const {
    return tile_top != kLowest && highest_ - tile_top < kReach;
  }

  // Returns the rescale.
  DEVICE float move_to(float tile_top) {
    if (!counts(tile_top)) return 1;
    const float rescale = fast_exp2(top - tile_top);
    top = tile_top, highest_ = fmaxf(highest_, top), sum *= rescale;
    return rescale;
  }

 private:
  static constexpr float kReach = 40;

  float highest_ = kLowest;
};
