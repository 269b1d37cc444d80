// Multiplies each split's weights with its values, where latent_wgmma/kernel.cu has spread the
// tiles over its blocks. The sum must run through the tiles in order, so blocks divide its dims
// instead.
//
// A block holds 64 rows and 64 dims. Two warpgroups bring the values, each warp half of
// a tile's, and one more warp the weights. One warpgroup turns the tiles' maxima into rescales, and
// two more multiply, with half of the dims each.
#include "cuda/fold/arithmetic.cuh"
#include "cuda/fold/spread.cuh"
#include "cuda/fold/tile_weights.cuh"
#include "cuda/fold/values.cuh"
#include "cuda/shared/form.cuh"

namespace fold {

constexpr int kAdderThreads = 2 * kGroupThreads;
constexpr int kRingStages = 3, kStageTiles = 4;
constexpr int kFillerThreads = kStep * kStageTiles;
constexpr int kBlockDims = XSPLIT_BLOCK_DIMS;
constexpr int kGroupDims = kBlockDims / 2, kSlices = kValueDims / kBlockDims;
static_assert(kThreads == kAdderThreads + kGroupThreads + kFillerThreads + kLanes);

using Sums = float[kGroupDims / 2];

struct Tile {
  char values[kPanelBytes];
  TileWeights weights;
};

// A row's rescale for each tile of a stage.
struct alignas(16) Rescales {
  float of_tile[kStageTiles];
};

struct FinisherMemory {
  Tile stages[kRingStages][kStageTiles];
  Rescales rescales[kRingStages][kRows];
  float2 maxima_and_sums[kRingStages][kRows];  // so far
  PhaseBarrier filled[kRingStages], scaled[kRingStages], emptied[kRingStages];

  DEVICE void init(int stage) {
    filled[stage].init(kFillerThreads + kLanes);
    scaled[stage].init(kGroupThreads);
    emptied[stage].init(kAdderThreads);
  }
};

DEVICE int row_tile() { return blockIdx.x / kSlices; }
DEVICE int slice() { return blockIdx.x % kSlices; }
DEVICE int first_dim() { return slice() * kBlockDims; }

// `turn` counts the stages that the block has been through.
DEVICE void fill_values(const Args& args, const SpreadSplit& spread, FinisherMemory& shared,
                        int warp, unsigned turn) {
  const LatentKeys keys(args, spread.request, spread.split);
  const int own_tile = warp / 2, half = warp % 2, key = 32 * half + lane_id();
  const int tiles = spread.split.tiles();
  const auto own_values = [&](unsigned stage) {
    return shared_address(shared.stages[stage][own_tile].values) + half * kPanelBytes / 2;
  };
  const auto widen = [&](int tile, unsigned stage) {
    if (tile < tiles) {
      keys.is_fnuz(tile) ? widen_values<Element::kE4m3fnuz>(own_values(stage), slice())
                         : widen_values<Element::kE4m3fn>(own_values(stage), slice());
    }
    shared.filled[stage].arrive();
  };
  WideIndex found = keys.look_up(own_tile, key);
  int tile = own_tile;
  NO_UNROLL for (; tile - own_tile < tiles; tile += kStageTiles, ++turn) {
    const LatentKey located = keys.locate(tile, key, found);
    found = keys.look_up(tile + kStageTiles, key);
    const unsigned stage = turn % kRingStages;
    shared.emptied[stage].wait((turn / kRingStages + 1) % 2);
    if (tile < tiles) copy_values(args, own_values(stage), located, slice());
    if (!is_coded(slice())) {
      shared.filled[stage].await_copies();
      shared.filled[stage].arrive();
      continue;
    }
    // Codes are widened one stage late, so that the next are on their way meanwhile.
    commit_copies();
    if (tile > own_tile) wait_for_copies<1>(), widen(tile - kStageTiles, (turn - 1) % kRingStages);
  }
  if (is_coded(slice()) && tiles > 0)
    wait_for_copies<0>(), widen(tile - kStageTiles, (turn - 1) % kRingStages);
}

// Each of the first lanes brings a tile's. Spare rows keep what the stage held.
DEVICE void fill_weights(const Args& args, const SpreadSplit& spread, int live_rows,
                         FinisherMemory& shared, unsigned turn) {
  const int tiles = spread.split.tiles(), panel_bytes = live_rows * (kPanelBytes / kRows);
  NO_UNROLL for (int first = 0; first < tiles; first += kStageTiles, ++turn) {
    const unsigned stage = turn % kRingStages;
    const int tile = first + lane_id();
    PhaseBarrier& filled = shared.filled[stage];
    shared.emptied[stage].wait((turn / kRingStages + 1) % 2);
    if (lane_id() < kStageTiles && tile < tiles) {
      const TileWeights& from = *TileWeights::of(args, spread.place_of(tile), row_tile());
      TileWeights& to = shared.stages[stage][lane_id()].weights;
      filled.copy_in_bulk(to.panel, from.panel, panel_bytes);
      filled.copy_in_bulk(to.maxima_and_sums, from.maxima_and_sums, sizeof to.maxima_and_sums);
    }
    filled.arrive();
  }
}

// As the split kernel does where a tile does not count. Two lanes share the row.
DEVICE void clear_row(TileWeights& weights, int row) {
  constexpr int kBytes = kPanelBytes / kRows / 2;
  const uint32_t own = shared_address(weights.panel) + (2 * row + lane_id() / 2 % 2) * kBytes;
  NO_UNROLL for (int byte = 0; byte < kBytes; byte += 16) store_shared(own + byte, uint4{});
}

DEVICE void scale(const SpreadSplit& spread, FinisherMemory& shared, unsigned turn) {
  const int row = own_row(lane_id() % 2);
  WeightFold folded;
#pragma unroll 1
  for (int left = spread.split.tiles(); left > 0; left -= kStageTiles, ++turn) {
    const unsigned stage = turn % kRingStages;
    shared.filled[stage].wait(turn / kRingStages % 2);
    Rescales rescales;
#pragma unroll
    for (int i = 0; i < kStageTiles; ++i) {
      TileWeights& tile = shared.stages[stage][i].weights;
      const auto [tile_max, sum] =
          i < left ? tile.maxima_and_sums[group_thread()] : float2{kLowest, 0};
      const bool counts = folded.counts(tile_max);
      const float rescale = folded.move_to(tile_max);
      folded.sum += sum * counts;  // a product, so that NaN counts anyway
      rescales.of_tile[i] = rescale;
      if (i < left && !counts) clear_row(tile, row);
    }
    const float2 max_and_sum = {folded.running_max, sum_of_row(folded.sum)};
    if (lane_id() % 4 < 2)
      shared.rescales[stage][row] = rescales, shared.maxima_and_sums[stage][row] = max_and_sum;
    fence_for_wgmma();
    shared.scaled[stage].arrive();
  }
}

DEVICE void add_tile(const Tile& tile, int group, float2 rescales, Sums& sums) {
  const uint64_t weights = describe_panels(shared_address(tile.weights.panel));
  const uint64_t values = describe_panels(shared_address(tile.values) + group * 2 * kGroupDims);
  UNROLL for (int i = 0; i < kGroupDims / 2; ++i) sums[i] *= i % 4 < 2 ? rescales.x : rescales.y;
  pin(sums);
  start_wgmma([&] {
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i)
      wgmma_by_columns<kWide>(sums, weights + dims_step(i), values + keys_step(i));
  });
  finish_wgmma(sums);
}

// `end` is the running max and sum of own_row(lane % 2).
DEVICE void write_rows(const Args& args, const SpreadSplit& spread, const RowTile& rows, float2 end,
                       const Sums& sums) {
  // Neighbouring lanes trade a pair, so that each has four dims of own_row(lane % 2).
  const bool odd = lane_id() % 2;
  float4 fours[kGroupDims / 8];
#pragma unroll
  for (int j = 0; j < kGroupDims / 8; ++j) {
    const float* own = sums + 4 * j;
    const float x = __shfl_xor_sync(kAllLanes, odd ? own[0] : own[2], 1);
    const float y = __shfl_xor_sync(kAllLanes, odd ? own[1] : own[3], 1);
    fours[j] = odd ? float4{x, y, own[2], own[3]} : float4{own[0], own[1], x, y};
  }
  if (own_row(odd) >= rows.live_rows(args, spread.request)) return;
  const int dim = first_dim() + threadIdx.x / kGroupThreads * kGroupDims + lane_id() % 4 / 2 * 4;
  const Normaliser normaliser(unit_score(end.x), end.y);
  RowOutlet(args, spread.split, rows.row(args, spread.request, own_row(odd)), 0)
      .writer(args, spread.split, normaliser.lse2, dim == 0)
      .write([&](auto store) {
#pragma unroll
        for (int j = 0; j < kGroupDims / 8; ++j)
          store(dim + 8 * j, scaled(fours[j], normaliser.factor));
      });
}

DEVICE void add_up(const Args& args, const SpreadSplit& spread, const RowTile& rows,
                   FinisherMemory& shared, int group, unsigned turn) {
  float2 end = {kLowest, 0};
  Sums sums = {};
#pragma unroll 1
  for (int left = spread.split.tiles(); left > 0; left -= kStageTiles, ++turn) {
    // Through a shuffle, so that wgmma's descriptors are worked out once for the warp.
    const unsigned stage = __shfl_sync(kAllLanes, turn % kRingStages, 0);
    shared.scaled[stage].wait(turn / kRingStages % 2);
    const Rescales upper = shared.rescales[stage][own_row(0)],
                   lower = shared.rescales[stage][own_row(1)];
    end = shared.maxima_and_sums[stage][own_row(lane_id() % 2)];
    UNROLL for (int i = 0; i < kStageTiles; ++i) {
      if (__any_sync(kAllLanes, i < left))
        add_tile(shared.stages[stage][i], group, {upper.of_tile[i], lower.of_tile[i]}, sums);
    }
    shared.emptied[stage].arrive();
  }
  write_rows(args, spread, rows, end, sums);
}

}  // namespace fold

DECLARE_SHARED(fold::FinisherMemory);

KERNEL(given) {
  using namespace fold;
  const Args& args = in_form(given);
  FinisherMemory& shared = *reinterpret_cast<FinisherMemory*>(dynamic_shared);
  if (threadIdx.x < kRingStages) shared.init(threadIdx.x);
  fence_for_wgmma();
  if (kSparse) __threadfence();  // L1 may hold the lists and scales of an earlier call
  __syncthreads();
  const int warp = warp_id();
  const RowTile rows(0, row_tile() * kRows);
  unsigned turn = 0;
  for_each_spread_split<kSparse>(args, [&](const SpreadSplit& spread) {
    // Values are inputs, for which the split kernel has waited before it let this one launch.
    const bool brings_values = warp >= 12 && warp < 20;
    if (kSparse && !brings_values) wait_for_predecessor();
    if (!brings_values) let_successor_launch();
    const int live_rows = rows.live_rows(args, spread.request);
    if (live_rows <= 0) return;
    if (warp < 8) {
      add_up(args, spread, rows, shared, warp / 4, turn);
    } else if (warp < 12) {
      scale(spread, shared, turn);
    } else if (brings_values) {
      fill_values(args, spread, shared, warp - 12, turn);
    } else {
      fill_weights(args, spread, live_rows, shared, turn);
    }
    turn += ceil_div(spread.split.tiles(), kStageTiles);
  });
  // Copies must not outlive their thread.
  commit_copies();
  wait_for_copies<0>();
}
