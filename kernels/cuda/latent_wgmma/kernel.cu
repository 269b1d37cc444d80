// The split kernel of `mla_decode` and `sparse_decode` for 64 rows a block, on wgmma.
//
// With this many rows arithmetic is the limit. One warpgroup holds the queries and takes the scores
// and the softmax. Two more each hold half of the 64 x 512 output, and load and widen the keys.
#include "cuda/latent_wgmma/loader.cuh"
#include "cuda/latent_wgmma/output.cuh"
#include "cuda/latent_wgmma/scorer.cuh"

namespace latent_wgmma {

// The block's 168 registers a thread, dealt out again. wgmma cannot use the first 24 of either.
constexpr int kScorerRegisters = 184, kValueRegisters = 160;
static_assert(kScorerRegisters + 2 * kValueRegisters == 3 * 168);

DEVICE void add_step(RingMemory& shared, Feed& feed, int step, Turn turn, int half,
                     Output& output) {
  const unsigned stage = turn.stage(), next = turn.next().stage();
  feed.widen<0>(step + 1, next);
  const uint32_t address = turn.address(shared);
  shared.weighed[stage].wait(turn.phase());
  output.rescale({shared.rescales[stage][own_row(0)], shared.rescales[stage][own_row(1)]});
  output.start_adding(address, half);
  feed.widen<1>(step + 1, next);
  output.finish_adding();
  // Both halves read the weights, and each warp all keys.
  sync_threads<kValueBarrier, kValueThreads>();
  feed.copy(step + kStages, stage);
}

// Leaves a step's weights to fold/weights.cu.
DEVICE void spread_step(const Args& args, RingMemory& shared, Feed& feed, int step, Turn turn) {
  feed.widen_both(step + 1, turn.next().stage());
  shared.weighed[turn.stage()].wait(turn.phase());
  const auto* from = reinterpret_cast<const uint4*>(shared.stages[turn.stage()] + kLastPanel);
  char* to = spread_weights(args, shared, step)->panel;
#pragma unroll
  for (int i = 0; i < kPanelBytes / 16; i += kValueThreads) {
    const int own = i + shared.thread() - kGroupThreads;
    store_global(to + 16 * own, from[own]);
  }
  sync_threads<kValueBarrier, kValueThreads>();
  feed.copy(step + kStages, turn.stage());
}

DEVICE void take_split(const Args& args, int half, RingMemory& shared, Turn& turn) {
  Feed feed(args, shared, turn);
  turn = turn.next();
  if (kFolds && __any_sync(kAllLanes, is_spread(shared))) {
    NO_UNROLL for (int step = 0; step < feed.steps(); ++step, turn = turn.next()) {
      spread_step(args, shared, feed, step, turn);
    }
    return;
  }
  Output output;
#pragma unroll 1
  for (int step = 0; step < feed.steps(); ++step, turn = turn.next())
    add_step(shared, feed, step, turn, half, output);
  shared.ended.wait_for_phase(shared.ended.arrive_in_phase());
  const int live_rows = shared.walk.rows.live_rows(args, shared.walk.request);
  output.write(shared, live_rows, shared.walk.split.whole());
}

// Once every thread has finished with a split, one writes what follows it.
template <class Write>
DEVICE void hand_over(RingMemory& shared, Write write) {
  const uint64_t phase = shared.finished.arrive_in_phase();
  if (threadIdx.x == 0) shared.finished.wait_for_phase(phase), write();
  __syncwarp();
  shared.begun.wait_for_phase(shared.begun.arrive_in_phase());
}

// Returns whether there is another split.
DEVICE bool take_over(RingMemory& shared) {
  shared.finished.arrive();
  shared.begun.wait_for_phase(shared.begun.arrive_in_phase());
  return shared.busy;
}

DEVICE void score(const Args& given, RingMemory& shared) {
  grow_registers<kScorerRegisters>();
  Turn turn;
  for_each_split<kSparse>(
      given,
      [&](const Args& args, auto& schedule, auto& request, auto& split, auto&) {
        if (shared.thread() < kLanes) record_splits(args, schedule, request, split);
        score_split(args, shared, turn);
      },
      [&](const Walk<kSparse>& walk) -> auto& {
        hand_over(shared, [&] { shared.walk = walk, shared.busy = true; });
        return shared.walk;
      });
  hand_over(shared, [&] { shared.busy = false; });
}

DEVICE void add(const Args& given, int half, RingMemory& shared) {
  shrink_registers<kValueRegisters>();
  wait_for_inputs(in_form(given));
  for (Turn turn; take_over(shared);) take_split(in_form(read_anew(given)), half, shared, turn);
}

}  // namespace latent_wgmma

DECLARE_SHARED(latent_wgmma::RingMemory);

KERNEL(given) {
  using namespace latent_wgmma;
  RingMemory& shared = *reinterpret_cast<RingMemory*>(dynamic_shared);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  const int warp = warp_id();
  // The code of the second branch comes first. That should be the scorer's, so that a launch brings
  // all of it (see forms.py), but a kernel that folds and widens would then spill.
  if constexpr (kFolds && kWidens) {
    warp < 4 ? score(given, shared) : add(given, warp / 4 - 1, shared);
  } else {
    warp >= 4 ? add(given, warp / 4 - 1, shared) : score(given, shared);
  }
}
