// The split kernel of `decode` for 64 or 128 rows a block, on wgmma.
//
// Each warp has one job, and rings in shared memory join them. Four warps find the splits and load
// their queries, keys and values; for an fp8 cache, four more widen those. Each further warpgroup
// holds 64 rows and takes them through every tile, so a row's bits do not depend on the block's
// height. The loaders run ahead into the next split while the rows of the last are written.
#include "cuda/decode_wgmma/loaders.cuh"
#include "cuda/decode_wgmma/products.cuh"

namespace decode_wgmma {

// Where a warp that holds rows stands in each ring.
struct RowTurns {
  QueryRing::Turn queries;
  FactRing::Turn facts;
  ReadyTiles::Turn tiles;
  PageRing::Turn present;
};

// One split, for the warpgroup of `warp`, which counts the block's warps of 16 rows.
DEVICE void attend(const Args& args, Shared& shared, const Job& job, RowTurns& turns, int warp) {
  ReadyTiles& tiles = shared.tiles.ready();
  const int first_row = 16 * warp + lane_id() / 4;

  // Take the queries.
  Queries queries(shared, turns.queries, warp);
  const float2 factors = queries.convert(args, warp);
  const RowFacts& facts = shared.facts.take(turns.facts);
  const Scoring scoring(args, job.request, facts, first_row, factors);

  // Attend. Values are added one tile late, so that the tensor cores work during the softmax.
  const Baton baton(warp, job.live_rows);
  Softmax softmax;
  Output output;
  Weights weights = {};
  const int first_tile = job.split.first_tile, end_tile = first_tile + job.split.main_tiles;
#pragma unroll 1
  for (int tile = first_tile; tile < end_tile; ++tile) {
    const auto late = turns.tiles;
    const bool adds = tile > first_tile;
    const KeyPanels& keys = tiles.take(turns.tiles).keys;
    if constexpr (!kFp8) fence_for_wgmma();  // widened tiles were fenced by their writers
    Scores scores;
    baton.take();
    queries.start_scoring(keys, scores);
    adds ? output.start_adding(weights, tiles[late].values) : start_wgmma([] {});
    baton.pass();
    turns.present.advance();
    const TileBits present = shared.present[turns.present.slot].of_tile;
    finish_wgmma<1>(scores);

    scoring.apply(scores, tile * kTile, present);
    const bool moves = softmax.overflows(scores);
    float2 rescales;
    if (moves) rescales = softmax.move_origins();
    softmax.weigh(scores);
    pin(scores);
    // This branch also keeps the assembler from moving the wait to before the exponentials.
    if (moves && adds) output.finish_adding(), output.rescale(rescales);
    output.finish_adding();
    if (adds) tiles.release(late);
    round_weights(scores, weights);
  }
  queries.release(shared, turns.queries);
  if (end_tile > first_tile) {
    output.start_adding(weights, tiles[turns.tiles].values);
    output.finish_adding();
    tiles.release(turns.tiles);
  }

  // Write the rows.
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int r = first_row + 8 * row;
    output.write(args, job.split, facts.outlets[r], row, softmax.finish(row), r < job.live_rows);
  }
  shared.facts.release(turns.facts);
}

// A warpgroup with no row in a split only lets its items pass.
DEVICE void stand_by(Shared& shared, const Job& job, RowTurns& turns) {
  const auto pass = [](auto& ring, auto& turn) { ring.take(turn), ring.release(turn); };
  pass(shared.queries, turns.queries), pass(shared.facts, turns.facts);
#pragma unroll 1
  for (int left = job.split.main_tiles; left > 0; --left)
    pass(shared.tiles.ready(), turns.tiles), turns.present.advance();
}

DEVICE void run(const Args& args, Shared& shared) {
  const int warp = warp_id();
  if (lane_id() == 0) shared.init(warp);
  __syncthreads();

  if (warp < kGroupWarps) {
    if constexpr (kDealsRegisters) shrink_registers<kLoaderRegisters>();
    specialised<true>(args, [&](const Args& args) {
      if (warp == 0) {
        find_splits(args, shared);
      } else if (warp == 1) {
        load_rows(args, shared);
      } else {
        copy_tiles(args, shared, warp - 2);
      }
    });
    commit_copies(), wait_for_copies<0>();
  } else if (warp < kFirstRowGroup * kGroupWarps) {
    if constexpr (kFp8) shrink_registers<kWidenerRegisters>();
    widen_tiles(shared, shared.tiles);
  } else {
    if constexpr (kDealsRegisters) grow_registers<kRowRegisters>();
    const int row_warp = warp - kFirstRowGroup * kGroupWarps;
    Baton::deal(row_warp);
    RowTurns turns;
    for_each_job(shared, [&](const Job& job) {
      if (kRowGroups == 1 || row_warp / kGroupWarps * kGroupRows < job.live_rows) {
        attend(args, shared, job, turns, row_warp);
      } else {
        stand_by(shared, job, turns);
      }
    });
  }
}

}  // namespace decode_wgmma

DECLARE_SHARED(decode_wgmma::Shared);

KERNEL { decode_wgmma::run(args, *reinterpret_cast<decode_wgmma::Shared*>(dynamic_shared)); }
