// The warpgroup of latent_wide.cu that turns keys into weights. The queries stay in its registers.
#pragma once

#include "split_results.cuh"
#include "wide_ring.cuh"
#include "wide_softmax.cuh"

DEVICE void mask(const Args& args, const Shared& shared, int step, int stage, Scores& scores) {
  const auto& [rows, schedule, request, split] = shared.walk;
  const uint64_t present = *reinterpret_cast<const uint64_t*>(shared.present[stage]);
  const int first_key = (split.first_tile + step) * kStep;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    uint64_t visible = present;
    if constexpr (!kSparse) {
      const int count =
          visible_keys(args, request, rows.row(args, request, own_row(which))) - first_key;
      if (count < kStep) visible &= (uint64_t{1} << max(count, 0)) - 1;
    }
    visible >>= lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (!(visible >> (i / 2 * 8 + i % 2) & 1)) scores[i / 2 * 4 + 2 * which + i % 2] = -kInfinity;
    }
  }
}

class Queries {
 public:
  DEVICE Queries(Shared& shared, uint32_t stage) {
    const int row = group_thread() / 32 * 16 + lane_id() % 16;
    store_matrices(shared_address(shared.query_rest) + lane_id() / 16 * 1024 + row * 16,
                   load_matrices(stage + matrix_offset(kHeld)));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) steps_[i] = load_matrices(stage + matrix_offset(i));
    fence_for_wgmma();
    sync_threads<kScorerBarrier, kGroupThreads>();
  }

  DEVICE void start_scoring(const Shared& shared, uint32_t stage, Scores& scores) const {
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
DEVICE RowEnd end_row(const Args& args, const Walk<kSparse>& walk, int r, float2 top_and_sum) {
  const RowOutlet outlet(args, walk.split, walk.rows.row(args, walk.request, r), 0);
  const Normaliser normaliser(top_and_sum.x, top_and_sum.y);
  return {outlet.writer(args, walk.split, normaliser.lse2, true), normaliser.factor};
}

DEVICE void score_split(const Args& args, Shared& shared, Turn& turn) {
  const auto& [rows, schedule, request, split] = shared.walk;
  const int steps = steps_of(request, split);
  shared.filled[turn.stage()].wait(turn.phase());
  const Queries queries(shared, turn.address(shared));
  shared.weighed[turn.stage()].arrive();
  turn = turn.next();

  const bool speaks = lane_id() % 4 < 2;
  std::conditional_t<kFolds, FoldingSoftmax, RunningSoftmax> softmax;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, turn = turn.next()) {
    const uint32_t stage = turn.address(shared);
    shared.filled[turn.stage()].wait(turn.phase());
    Scores scores;
    pin(scores);
    fence_for_wgmma();
    queries.start_scoring(shared, stage, scores);
    // Only now, so that the last step's values keep the tensor cores busy during this softmax.
    // Where keys are widened, that work is the limit instead.
    if (!kWidens && step > 0) shared.weighed[turn.stage_before()].arrive();
    const uint64_t present = *reinterpret_cast<const uint64_t*>(shared.present[turn.stage()]);
    const int end_key = (split.first_tile + step + 1) * kStep;
    const bool masks =
        present != ~uint64_t{0} || (!kSparse && end_key > request.end - request.q_len + 1);
    finish_wgmma(scores);
#pragma unroll
    for (float& score : scores) score *= args.scale * kLog2e;
    if (masks) mask(args, shared, step, turn.stage(), scores);
    // Every warp has read the last panel, which the weights overwrite.
    sync_threads<kScorerBarrier, kGroupThreads>();
    const float2 rescales = softmax.weigh(scores, stage + kLastPanel, is_spread(shared),
                                          [&] { return spread_weights(args, shared, step); });
    if (speaks)
      shared.rescales[turn.stage()][own_row(lane_id() % 2)] =
          lane_id() % 2 ? rescales.y : rescales.x;
    if (kWidens || step == steps - 1) {
      fence_for_wgmma();
      shared.weighed[turn.stage()].arrive();
    }
  }

  if (is_spread(shared)) return;
  // While the last values are added.
  const float2 top_and_sum = softmax.finish();
  const int row = own_row(lane_id() % 2);
  if (speaks && row < rows.live_rows(args, request))
    shared.ends[row] = end_row(args, shared.walk, row, top_and_sum);
  sync_threads<kBlockBarrier, XSPLIT_THREADS>();
}
