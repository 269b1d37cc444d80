// The split kernel of `mla_decode` and `sparse_decode` for 64 rows a block, on wgmma.
//
// With this many rows arithmetic is the limit. One warpgroup holds the queries and takes the scores
// and the softmax. Two more each hold half of the 64 x 512 output, and load and widen the keys.
#include "cuda/latent_wgmma/loader.cuh"
#include "cuda/latent_wgmma/output.cuh"
#include "cuda/latent_wgmma/scorer.cuh"

namespace {

// What the block starts with, dealt out again. wgmma cannot use the first 24 of either.
constexpr int kScorerRegisters = 184, kValueRegisters = 160;
static_assert(kScorerRegisters + 2 * kValueRegisters == 3 * 168);

DEVICE void add_step(Shared& shared, Feed& feed, int step, Turn turn, int half, Output& output) {
  const unsigned stage = turn.stage(), next = turn.next().stage();
  feed.widen<0, 1>(step + 1, next);
  const uint32_t address = turn.address(shared);
  shared.weighed[stage].wait(turn.phase());
  output.rescale({shared.rescales[stage][own_row(0)], shared.rescales[stage][own_row(1)]});
  output.start_adding(address, half);
  feed.widen<1, 1>(step + 1, next);
  output.finish_adding();
  // Both halves read the weights, and each warp all keys.
  sync_threads<kValueBarrier, kValueThreads>();
  feed.copy(step + kStages, stage);
}

// Leaves a step's weights to fold/weights.cu.
DEVICE void spread_step(const Args& args, Shared& shared, Feed& feed, int step, Turn turn) {
  shared.weighed[turn.stage()].wait(turn.phase());
  const auto* from = reinterpret_cast<const uint4*>(shared.stages[turn.stage()] + kLastPanel);
  char* to = spread_weights(args, shared, step)->panel;
#pragma unroll
  for (int i = 0; i < kPanelBytes / 16; i += kValueThreads) {
    const int own = i + threadIdx.x - kGroupThreads;
    store_global(to + 16 * own, from[own]);
  }
  sync_threads<kValueBarrier, kValueThreads>();
  feed.copy(step + kStages, turn.stage());
}

DEVICE void add_split(const Args& args, int half, Shared& shared, Turn& turn) {
  Feed feed(args, shared, turn);
  turn = turn.next();
  feed.widen<0, 2>(0, turn.stage());
  feed.widen<1, 2>(0, turn.stage());

  if (is_spread(shared)) {
#pragma unroll 1
    for (int step = 0; step < feed.steps(); ++step, turn = turn.next())
      spread_step(args, shared, feed, step, turn);
    return;
  }
  Output output;
#pragma unroll 1
  for (int step = 0; step < feed.steps(); ++step, turn = turn.next())
    add_step(shared, feed, step, turn, half, output);
  sync_block();  // for the rows' ends
  output.write(shared, half, shared.walk.rows.live_rows(args, shared.walk.request));
}

// Once every thread has finished with a split, one writes what follows it.
template <class Write>
DEVICE void hand_over(Shared& shared, Write write) {
  const uint64_t phase = shared.finished.arrive_in_phase();
  if (threadIdx.x == 0) shared.finished.wait_for_phase(phase), write();
  __syncwarp();
  shared.begun.wait_for_phase(shared.begun.arrive_in_phase());
}

// Returns whether there is another split.
DEVICE bool take_over(Shared& shared) {
  shared.finished.arrive();
  shared.begun.wait_for_phase(shared.begun.arrive_in_phase());
  return !shared.done;
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  const int warp = warp_id();
  Turn turn;

  if (warp < 4) {
    grow_registers<kScorerRegisters>();
    for_each_split<kSparse>(
        args,
        [&](auto& schedule, auto& request, auto& split, auto&) {
          if (warp == 0) record_splits(args, schedule, request, split);
          score_split(args, shared, turn);
        },
        [&](const Walk<kSparse>& walk) -> auto& {
          hand_over(shared, [&] { shared.walk = walk, shared.done = false; });
          return shared.walk;
        });
    hand_over(shared, [&] { shared.done = true; });
  } else {
    shrink_registers<kValueRegisters>();
    wait_for_predecessor();
    while (take_over(shared)) add_split(args, warp / 4 - 1, shared, turn);
  }
}
