// The shared memory of latent_wgmma/kernel.cu: a ring of stages, each 64 rows in panels of 64 dims.
//
// A split's queries pass through a stage first, and then its steps of 64 keys. A stage's last panel
// holds the dims that only keys have, if any, and once those are scored the step's weights.
#pragma once

#include "cuda/fold/tile_weights.cuh"
#include "cuda/latent_wgmma/layout.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/results.cuh"

namespace latent_wgmma {

static_assert(kThreads == kGroupThreads + kValueThreads);

// What becomes of a row's sums at the end of a split.
struct RowEnd {
  char* out;
  float normaliser, final_factor;
};

struct RingMemory {
  char stages[kStages][kStageBytes];
  // What the scorer's registers do not hold of the queries: the dims that only keys have, and the
  // last 16 of the others.
  union {
    char query_tail[kPanelBytes];
    RowEnd ends[kRows];  // once the split's last step is scored
  };
  char query_rest[kRows * 32];
  float rescales[kStages][kRows];
  alignas(8) uint8_t present[kStages][8];  // a bit for each key
  PhaseBarrier filled[kStages], weighed[kStages], ended, finished, begun;
  // The scorer walks the schedule for the whole block.
  Walk<kSparse> walk;
  bool busy;  // with the split of `walk`

  uint8_t zero;

  // threadIdx.x, read anew. The assembler would keep all that is made of that number in registers
  // across the splits, and none are free.
  DEVICE unsigned thread() const { return threadIdx.x + zero; }

  DEVICE void init() {
    busy = false, zero = 0;
    ended.init(kThreads), finished.init(kThreads), begun.init(kThreads);
#pragma unroll
    for (int i = 0; i < kStages; ++i) filled[i].init(kValueThreads), weighed[i].init(kGroupThreads);
  }
};

// How far a block has come round the ring, across splits.
struct Turn {
  unsigned count = 0;  // modulo 2 * kStages

  DEVICE unsigned stage() const { return count - phase() * kStages; }
  // The stage's address passes a shuffle, so that wgmma's descriptors are worked out once for the
  // warp.
  DEVICE uint32_t address(const RingMemory& shared) const {
    return __shfl_sync(kAllLanes, shared_address(shared.stages[stage()]), 0);
  }
  DEVICE unsigned phase() const { return count >= kStages; }
  DEVICE Turn next() const { return {count == 2 * kStages - 1 ? 0 : count + 1}; }
  DEVICE unsigned stage_before() const { return stage() == 0 ? kStages - 1 : stage() - 1; }
};

DEVICE bool is_spread(const RingMemory& shared) { return kFolds && shared.walk.split.spread; }

DEVICE fold::TileWeights* spread_weights(const Args& args, const RingMemory& shared, int step) {
  return fold::TileWeights::of(args, shared.walk.split.number + step, blockIdx.x);
}

}  // namespace latent_wgmma
