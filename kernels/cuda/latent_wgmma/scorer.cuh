// The warpgroup of latent_wgmma/kernel.cu that turns keys into weights. The queries stay in its
// registers.
#pragma once

#include "cuda/fold/step_softmax.cuh"
#include "cuda/latent_wgmma/ring.cuh"
#include "cuda/latent_wgmma/softmax.cuh"
#include "cuda/shared/split_results.cuh"

namespace latent_wgmma {

// Causality needs no division: query i sees draft j if j <= i, so row r does if j * group <= r.
DEVICE void mask(const Args& args, const RingMemory& shared, int step, int stage, unsigned thread,
                 Scores& scores) {
  const auto& [rows, schedule, request, split] = shared.walk;
  const bool causal = !kSparse && args.flags & kCausal;
  const int first_draft = (split.first_tile + step) * kStep - request.position;
  const int column = thread % 4 * 2;
  const int room =
      rows.first_row + own_row(0, thread) - (max(first_draft, -kStep) + column) * args.group;
#pragma unroll
  for (int j = 0; j < kStep / 8; ++j) {
    const unsigned present = shared.present[stage][j] >> column;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const bool is_later = causal && (8 * j + c % 2) * args.group > room + c / 2 * 8;
      if (is_later || !(present >> c % 2 & 1)) scores[4 * j + c] = -kInfinity;
    }
  }
}

class Queries {
 public:
  DEVICE Queries(RingMemory& shared, uint32_t stage, unsigned thread) {
    const unsigned row = thread / 32 * 16 + thread % 16;
    store_matrices(shared_address(shared.query_rest) + thread / 16 % 2 * 1024 + row * 16,
                   load_matrices(matrix_address(stage, kHeld, thread)));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) steps_[i] = load_matrices(matrix_address(stage, i, thread));
    fence_for_wgmma();
    sync_threads<kScorerBarrier, kGroupThreads>();
  }

  DEVICE void start_scoring(const RingMemory& shared, uint32_t stage, Scores& scores) const {
    const uint64_t keys = describe_panels(stage);
    const uint64_t rest = describe_strip(shared_address(shared.query_rest));
    const uint64_t tail = describe_panels(shared_address(shared.query_tail));
    start_wgmma([&] {
      wgmma_by_rows<kWide, false>(scores, rest, keys + dims_step(kHeld));
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        wgmma_by_rows<kWide, true>(scores, steps_[i], keys + dims_step(i));
#pragma unroll
      for (int i = kValueDims / 16; i < kKeyDims / 16; ++i)
        wgmma_by_rows<kWide, true>(scores, tail + dims_step(i % 4), keys + dims_step(i));
    });
  }

 private:
  static constexpr int kHeld = kValueDims / 16 - 1;

  uint4 steps_[kHeld];
};

// Writes the row's lse.
DEVICE RowEnd end_row(const Args& args, const Walk<kSparse>& walk, int r, float2 max_and_sum) {
  const Row row = walk.rows.row(args, walk.request, r);
  const RowPlace place = RowOutlet::place_of(args, walk.split, row);
  const Normaliser normaliser(unit_score(max_and_sum.x), max_and_sum.y);
  if (!walk.split.whole()) {
    store_global(place.lse, normaliser.lse2);
    return {place.out, normaliser.factor, 1};
  }
  const FinalRow final(args, RowExtras(args, row.head, 0), normaliser.lse2);
  if (place.lse) store_global(place.lse, final.lse);
  return {place.out, normaliser.factor, final.factor};
}

DEVICE void score_split(const Args& args, RingMemory& shared, Turn& turn) {
  const auto& [rows, schedule, request, split] = shared.walk;
  const int steps = steps_of(request, split);
  const unsigned thread = shared.thread();
  shared.filled[turn.stage()].wait(turn.phase());
  const Queries queries(shared, turn.address(shared), thread);
  shared.weighed[turn.stage()].arrive();
  turn = turn.next();

  const int row = own_row(thread % 2, thread);
  const bool speaks = thread % 4 < 2;
  std::conditional_t<kFolds, FoldingSoftmax, RunningSoftmax> softmax;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, turn = turn.next()) {
    const uint32_t stage = turn.address(shared);
    shared.filled[turn.stage()].wait(turn.phase());
    Scores scores;
    pin(scores);
    fence_for_wgmma();
    queries.start_scoring(shared, stage, scores);
    // The last step's weights go only now, so that their product keeps the tensor cores busy during
    // this softmax. Where keys are widened, that work is the limit instead.
    if (!kWidens && step > 0) shared.weighed[turn.stage_before()].arrive();
    const uint64_t present = *reinterpret_cast<const uint64_t*>(shared.present[turn.stage()]);
    const int end_key = (split.first_tile + step + 1) * kStep;
    const bool masks = present != ~uint64_t{0} || (!kSparse && end_key > request.position + 1);
    finish_wgmma(scores);
#pragma unroll
    for (float& score : scores) score *= args.scale * kLog2e;
    if (masks) mask(args, shared, step, turn.stage(), thread, scores);
    const float rescale = softmax.move_maxima(scores, is_spread(shared));
    if (speaks) shared.rescales[turn.stage()][row] = rescale;
    // Every warp has read the last panel, which the weights overwrite.
    sync_threads<kScorerBarrier, kGroupThreads>();
    softmax.weigh(scores, stage + kLastPanel, thread, [&](float2 max_and_sum) {
      if (!is_spread(shared)) return;
      float2* to = spread_weights(args, shared, step)->maxima_and_sums + thread;
      store_global(reinterpret_cast<char*>(to), max_and_sum);
    });
    if (kWidens || step == steps - 1) {
      fence_for_wgmma();
      shared.weighed[turn.stage()].arrive();
    }
  }

  if (is_spread(shared)) return;
  // The rows end while the last values are added.
  const float2 max_and_sum = softmax.max_and_sum();
  if (speaks && row < rows.live_rows(args, request))
    shared.ends[row] = end_row(args, shared.walk, row, max_and_sum);
  shared.ended.arrive();
}

}  // namespace latent_wgmma
