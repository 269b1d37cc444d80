// How a folding kernel adds up a split: tile by tile, in order, each with a softmax of its own.
//
// The sum is either the split kernel's work, or that of a second kernel after many blocks have
// taken the tiles. Both use this arithmetic, so the bits are the same.
#pragma once

#include "cuda/ptx/sm80.cuh"

namespace fold {

// For latent_mma/kernel.cu, whose tiles each yield an output.
struct OutputFold {
  struct Weights {
    float kept, added;

    DEVICE float apply(float folded, float tile) const { return fmaf(tile, added, folded * kept); }
  };

  float running_max = kLowest, sum = 0;

  DEVICE Weights add(float2 max_and_sum) {
    const float new_max = fmaxf(running_max, max_and_sum.x);
    const Weights weights = {fast_exp2(running_max - new_max), fast_exp2(max_and_sum.x - new_max)};
    running_max = new_max;
    sum = weights.apply(sum, max_and_sum.y);
    return weights;
  }
};

// For latent_wgmma/kernel.cu, which has no room for a second output. Its tiles yield weights, and
// the one output moves to the scale of each tile in turn.
class WeightFold {
 public:
  float running_max = kLowest, sum = 0;

  // A tile that lies far below an earlier one adds nothing, and its scale would overflow the sums.
  DEVICE bool counts(float tile_max) const {
    return tile_max != kLowest && highest_ - tile_max < kReach;
  }

  // Returns the rescale.
  DEVICE float move_to(float tile_max) {
    if (!counts(tile_max)) return 1;
    const float rescale = fast_exp2(running_max - tile_max);
    running_max = tile_max, highest_ = fmaxf(highest_, running_max), sum *= rescale;
    return rescale;
  }

 private:
  static constexpr float kReach = 40;

  float highest_ = kLowest;
};

}  // namespace fold
