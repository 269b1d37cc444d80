// What latent_mma/kernel.cu does at the end of each tile, where it folds.
#pragma once

#include "cuda/fold/arithmetic.cuh"
#include "cuda/latent_mma/output.cuh"

namespace latent_mma {

// A warp's part of the output of a split's tiles so far.
class FoldedOutput {
 public:
  DEVICE explicit FoldedOutput(StepMemory& shared) : parked_(shared.parked + threadIdx.x) {
    UNROLL for (int i = 0; i < 2 * kFours; ++i) four(i) = {};
  }

  DEVICE void add_half(int h, const Output& tile, const StepMemory& shared) {
    UNROLL for (int i = 0; i < kFours; ++i) {
      const int n = i % kRowGroups;
      const float2 kept = own_factors(shared.kept, n), added = own_factors(shared.added, n);
      const fold::OutputFold::Weights even = {kept.x, added.x}, odd = {kept.y, added.y};
      const float* own = tile.halves_[h].sums[i / kRowGroups][n];
      const float4 sum = four(h * kFours + i);
      four(h * kFours + i) = {even.apply(sum.x, own[0]), odd.apply(sum.y, own[1]),
                              even.apply(sum.z, own[2]), odd.apply(sum.w, own[3])};
    }
  }

  DEVICE void copy_to(Output& output) {
    UNROLL for (int i = 0; i < 2 * kFours; ++i) {
      float* to = output.halves_[i / kFours].sums[i % kFours / kRowGroups][i % kRowGroups];
      const float4 sum = four(i);
      to[0] = sum.x, to[1] = sum.y, to[2] = sum.z, to[3] = sum.w;
    }
  }

 private:
  static constexpr int kFours = kHalfDims / 16 * kRowGroups;  // of a half

  DEVICE float4& four(int i) { return i < kParkedFours ? parked_[i * kThreads] : held_[i]; }

  float4 *parked_, held_[2 * kFours];
};

}  // namespace latent_mma
