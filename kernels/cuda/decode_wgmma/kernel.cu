// The split kernel of `decode` for 64 or 128 rows a block, on wgmma.
//
// Each warp has one task, and rings in shared memory join them. Four warps find the splits and load
// their queries, keys and values; for an fp8 cache, four more widen those. Each further warpgroup
// holds 64 rows and takes them through every tile, so a row's bits do not depend on the block's
// height; only a pair (see config.cuh) divides the tiles. The loaders run ahead into the next split
// while the rows of the last are written.
#include "cuda/decode_wgmma/loaders.cuh"
#include "cuda/decode_wgmma/products.cuh"

namespace decode_wgmma {

// Where a warp that holds rows stands in each ring.
struct RowTurns {
  QueryRing::Turn queries;
  FactRing::Turn facts;
  OutletRing::Turn outlets;
  ReadyTiles::Turn tiles;
  PageRing::Turn present;
  HandoverRing::Turn given, taken;
};

// Takes a warpgroup's rows through its tiles of a split. The tensor cores work during the softmax:
// on the values of the tile before, or on the other warpgroup's tile.
DEVICE void sweep_tiles(Shared& shared, const Job& job, RowTurns& turns, int group,
                        const Queries& queries, const Scoring& scoring, Softmax& softmax,
                        Output& output) {
  ReadyTiles& tiles = shared.tiles.ready();
  // Left alone, the warpgroups of 128 rows keep in step, and both wait for the same unit.
  const Baton tensor_cores(group, kRows > kGroupRows && job.live_rows > kGroupRows);
  const Baton relay(group, kRelays);
  Weights weights = {};
  ReadyTiles::Turn weighed;  // the tile that `weights` belong to
  const auto start_adding = [&] { output.start_adding(weights, tiles[weighed].values); };
  const auto add_now = [&] { start_adding(), output.finish_adding(), tiles.release(weighed); };
  const auto skip_tile = [&] { turns.tiles.advance(), turns.present.advance(); };
  // A pair divides tiles by their place in the request, so that a window's start moves no bit.
  const auto is_others = [&](int tile) { return kPaired && (tile & 1) != group; };
  const int first_tile = job.split.first_tile, end_tile = first_tile + job.split.main_tiles;
  const int first_own = first_tile + is_others(first_tile);
  relay.take();
#pragma unroll 1
  for (int tile = first_own; tile < end_tile; tile += kPaired ? 2 : 1) {
    const bool has_weights = tile > first_own;
    if (kPaired && tile > first_tile) skip_tile();

    // Score the keys.
    const KeyPanels& keys = tiles.take(turns.tiles).keys;
    if constexpr (!kFp8) fence_for_wgmma();  // widened tiles were fenced by their writers
    Scores scores;
    tensor_cores.take();
    queries.start_scoring(keys, scores);
    if constexpr (kAddsLate) has_weights ? start_adding() : start_wgmma([] {});
    tensor_cores.pass();
    turns.present.advance();
    const TileBits present = shared.present[turns.present.slot].of_tile;
    finish_wgmma<kAddsLate>(scores);

    // Weigh them.
    scoring.apply(scores, tile * kTile, present);
    const bool moves = softmax.overflows(scores);
    float2 rescales;
    if (moves) rescales = softmax.move_origins();
    if (!kAddsLate && moves) output.rescale(rescales);
    softmax.weigh(scores);
    if constexpr (kAddsLate) {
      pin(scores);
      // This branch also keeps the assembler from moving the wait to before the exponentials.
      if (moves && has_weights) output.finish_adding(), output.rescale(rescales);
      output.finish_adding();
      if (has_weights) tiles.release(weighed);
    }
    round_weights(scores, weights);
    weighed = turns.tiles;
    if constexpr (!kAddsLate) add_now();
  }
  relay.pass();
  queries.release(shared, turns.queries);
  if (kAddsLate && end_tile > first_own) add_now();
  if (end_tile > first_tile && is_others(end_tile - 1)) skip_tile();
}

// The warpgroups of a pair each give the other one row of every thread, and are left with the
// whole of their own as the first. No sum is fused, so a row's bits do not depend on who joins it.
DEVICE void join_pair(Shared& shared, RowTurns& turns, int group, Softmax& softmax,
                      Output& output) {
  const int thread = threadIdx.x % kGroupThreads;
  softmax.swap_rows(group), output.swap_rows(group);
  Handover& given = shared.handovers[group].reserve(turns.given);
  given.origin_and_sum[thread] = softmax.second_row();
  output.give_second_row(given, thread);
  shared.handovers[group].publish(turns.given);

  const Handover& taken = shared.handovers[1 - group].take(turns.taken);
  output.join_first_row(taken, thread, softmax.join_first_row(taken.origin_and_sum[thread]));
  shared.handovers[1 - group].release(turns.taken);
}

// One split. `warp` counts the block's warps that hold rows.
DEVICE void attend(const Args& args, Shared& shared, const Job& job, RowTurns& turns, int warp) {
  const int group = warp / kGroupWarps, warp_row = 16 * (warp % kTileWarps);

  // Take the queries.
  Queries queries(shared, turns.queries, warp % kTileWarps);
  const float2 factors = queries.convert(args, group);
  const Scoring scoring(args, job.request, shared.facts.take(turns.facts), warp_row + lane_id() / 4,
                        factors);

  // Attend.
  Softmax softmax;
  Output output;
  sweep_tiles(shared, job, turns, group, queries, scoring, softmax, output);
  shared.facts.release(turns.facts);
  if constexpr (kPaired) join_pair(shared, turns, group, softmax, output);

  // Write the rows, eight of the warp's at a time.
  const RowOutlet* outlets = shared.outlets.take(turns.outlets);
#pragma unroll(kHoldsQueries ? 1 : 2)  // the widest output leaves no registers for a loop
  for (int row = 0; row < (kPaired ? 1 : 2); ++row) {
    const int first = warp_row + 8 * (kPaired ? group : row), r = first + lane_id() / 4;
    if (first >= job.live_rows) break;
    output.write(args, job.split, outlets[r], row, softmax.finish(row), r < job.live_rows);
  }
  shared.outlets.release(turns.outlets);
}

// A warpgroup with no row in a split only lets its items pass.
DEVICE void stand_by(Shared& shared, const Job& job, RowTurns& turns) {
  const auto pass = [](auto& ring, auto& turn) { ring.take(turn), ring.release(turn); };
  pass(shared.queries, turns.queries), pass(shared.facts, turns.facts);
#pragma unroll 1
  for (int left = job.split.main_tiles; left > 0; --left)
    pass(shared.tiles.ready(), turns.tiles), turns.present.advance();
  pass(shared.outlets, turns.outlets);
}

// The other warpgroup of a relay has this split.
DEVICE void skip_split(const Job& job, RowTurns& turns) {
  turns.queries.advance(), turns.facts.advance(), turns.outlets.advance();
  turns.tiles.skip(job.split.main_tiles), turns.present.skip(job.split.main_tiles);
}

DEVICE void hold_rows(const Args& args, Shared& shared, int warp) {
  const int group = warp / kGroupWarps;
  Baton(group, kRows > kGroupRows || kRelays).deal();
  RowTurns turns;
  int runner = 1;  // of a relay
  for_each_job(shared, [&](const Job& job) {
    if (kRelays && (runner ^= 1) != group) {
      skip_split(job, turns);
    } else if (kRows > kGroupRows && group * kGroupRows >= job.live_rows) {
      stand_by(shared, job, turns);
    } else {
      attend(args, shared, job, turns, warp);
    }
  });
}

DEVICE void run(const Args& args, Shared& shared) {
  const int warp = warp_id();
  // The first warp starts on the schedule while the others set up the rings.
  if (warp > 0) {
    if (lane_id() == 0) shared.init(warp);
    __syncwarp();
    pass_barrier(kRingsReadyForFinder, kThreads);
    sync_threads(kRingsReady, kThreads - kLanes);
  }

  if (warp < kGroupWarps) {
    if constexpr (kDealsRegisters) shrink_registers<kLoaderRegisters>();
    // In this order, the code that a launch does not bring is the least urgent: see forms.py.
    if (warp > 0) {
      warp == 1 ? load_rows(args, shared) : copy_tiles(args, shared, warp - 2);
    } else {
      find_splits(args, shared);
    }
    commit_copies(), wait_for_copies<0>();
  } else if (warp < kFirstRowGroup * kGroupWarps) {
    if constexpr (kFp8) shrink_registers<kWidenerRegisters>();
    widen_tiles(shared, shared.tiles);
  } else {
    if constexpr (kDealsRegisters) grow_registers<kRowRegisters>();
    hold_rows(args, shared, warp - kFirstRowGroup * kGroupWarps);
  }
}

}  // namespace decode_wgmma

DECLARE_SHARED(decode_wgmma::Shared);

KERNEL(given) {
  decode_wgmma::run(in_form(given), *reinterpret_cast<decode_wgmma::Shared*>(dynamic_shared));
}
