// Multiplies each split's weights with its values, where latent_wide.cu has spread the tiles over
// its blocks. The sum must run through the tiles in order, so blocks divide its dims instead.
//
// A block holds 64 rows and 64 dims. Two warpgroups multiply, with half of the dims each. The third
// fills the stages, each of its warps with one tile.
#include "folding.cuh"
#include "spread.cuh"
#include "tiles.cuh"
#include "wide_layout.cuh"

namespace {

constexpr int kAdderThreads = 2 * kGroupThreads;
constexpr int kStages = 3, kStageTiles = 4;
constexpr int kBlockDims = 64, kGroupDims = kBlockDims / 2, kSlices = kValueDims / kBlockDims;
static_assert(!kSparse && XSPLIT_THREADS == kAdderThreads + 32 * kStageTiles);

using Sums = float[kGroupDims / 2];

struct Tile {
  char values[kPanelBytes];
  TileWeights weights;
};

struct Shared {
  Tile stages[kStages][kStageTiles];
  PhaseBarrier filled[kStages], emptied[kStages];
};

DEVICE int row_tile() { return blockIdx.x / kSlices; }
DEVICE int first_dim() { return blockIdx.x % kSlices * kBlockDims; }

// `turn` counts the stages that the block has been through.
DEVICE void fill(const Args& args, const SpreadSplit& spread, Shared& shared, int warp,
                 unsigned turn) {
  const LatentKeys keys(args, spread.request, spread.split);
  WideIndex next[2] = {keys.look_up(warp, lane_id()), keys.look_up(warp, lane_id() + 32)};
#pragma unroll 1
  for (int tile = warp; tile - warp < spread.split.tiles(); tile += kStageTiles, ++turn) {
    Source values[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      values[half] = keys.locate(tile, lane_id() + 32 * half, next[half]).record;
      values[half].bytes += 2 * first_dim();
      next[half] = keys.look_up(tile + kStageTiles, lane_id() + 32 * half);
    }
    const unsigned stage = turn % kStages;
    shared.emptied[stage].wait((turn / kStages + 1) % 2);
    if (tile < spread.split.tiles()) {
      const uint32_t to = shared_address(shared.stages[stage] + warp);
      const char* weights =
          TileWeights::of(args, spread.place + spread.split.first_tile + tile, row_tile())->panel;
#pragma unroll
      for (int byte = 0; byte < sizeof(TileWeights); byte += 16 * 32)
        copy_async<16>(to + kPanelBytes + byte + 16 * lane_id(), weights + byte + 16 * lane_id(),
                       true);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        copy_rows<128>(to + half * kPanelBytes / 2, values[half], args.flags & kUnaligned);
    }
    shared.filled[stage].await_copies();
    shared.filled[stage].arrive();
  }
}

// What a tile's tops mean for the thread's two rows.
struct Scales {
  float2 rescales;
  bool upper_counts, lower_counts;
};

DEVICE Scales fold_in(float4 tops_and_sums, WeightFold (&folds)[2]) {
  const bool upper = folds[0].counts(tops_and_sums.x), lower = folds[1].counts(tops_and_sums.y);
  const float2 rescales = {folds[0].move_to(tops_and_sums.x), folds[1].move_to(tops_and_sums.y)};
  // A product, so that NaN counts anyway.
  folds[0].sum += tops_and_sums.z * upper, folds[1].sum += tops_and_sums.w * lower;
  return {rescales, upper, lower};
}

// The product runs for all rows, so those for which the tile does not count are put back.
template <bool kAllCount>
DEVICE void add_tile(const Tile& tile, int group, Scales scales, Sums& sums) {
  const uint64_t weights = describe_panels(shared_address(tile.weights.panel));
  const uint64_t values = describe_panels(shared_address(tile.values) + group * 2 * kGroupDims);
  Sums before;
#pragma unroll
  for (int i = 0; i < kGroupDims / 2; ++i)
    before[i] = sums[i] *= i % 4 < 2 ? scales.rescales.x : scales.rescales.y;
  pin(sums);
  start_wgmma([&] {
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i)
      wgmma_by_columns<kWide>(sums, weights + dims_step(i), values + keys_step(i));
  });
  finish_wgmma(sums);
#pragma unroll
  for (int i = 0; i < kGroupDims / 2; ++i) {
    if (!kAllCount && !(i % 4 < 2 ? scales.upper_counts : scales.lower_counts)) sums[i] = before[i];
  }
}

DEVICE void write_rows(const Args& args, const SpreadSplit& spread, const RowTile& rows,
                       const WeightFold (&folds)[2], const Sums& sums) {
  const float2 end = own_top_and_sum({folds[0].top, folds[1].top}, {folds[0].sum, folds[1].sum});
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
  const Normaliser normaliser(end.x, end.y);
  RowOutlet(args, spread.split, rows.row(args, spread.request, own_row(odd)), 0)
      .writer(args, spread.split, normaliser.lse2, dim == 0)
      .write([&](auto store) {
#pragma unroll
        for (int j = 0; j < kGroupDims / 8; ++j)
          store(dim + 8 * j, scaled(fours[j], normaliser.factor));
      });
}

DEVICE void add_up(const Args& args, const SpreadSplit& spread, const RowTile& rows, Shared& shared,
                   int group, unsigned turn) {
  WeightFold folds[2];
  Sums sums = {};
#pragma unroll 1
  for (int left = spread.split.tiles(); left > 0; left -= kStageTiles, ++turn) {
    // Through a shuffle, so that wgmma's descriptors are worked out once for the warp.
    const auto& tiles = shared.stages[__shfl_sync(kAllLanes, turn % kStages, 0)];
    shared.filled[turn % kStages].wait(turn / kStages % 2);
    Scales scales[kStageTiles];
    bool all_count = true;
#pragma unroll
    for (int i = 0; i < kStageTiles; ++i) {
      const float4 absent = {kLowest, kLowest};
      scales[i] =
          fold_in(i < left ? tiles[i].weights.tops_and_sums[group_thread()] : absent, folds);
      all_count &= scales[i].upper_counts && scales[i].lower_counts;
    }
    fence_for_wgmma();
    const auto add_tiles = [&](auto all) {
#pragma unroll
      for (int i = 0; i < kStageTiles; ++i) add_tile<all>(tiles[i], group, scales[i], sums);
    };
    // All warps of a warpgroup must run the same wgmma.
    all_of_group(1 + group, all_count) ? add_tiles(Constant<true>{}) : add_tiles(Constant<false>{});
    shared.emptied[turn % kStages].arrive();
  }
  write_rows(args, spread, rows, folds, sums);
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x < kStages)
    shared.filled[threadIdx.x].init(32 * kStageTiles),
        shared.emptied[threadIdx.x].init(kAdderThreads);
  __syncthreads();
  const int warp = warp_id();
  const RowTile rows(0, row_tile() * kRows);
  unsigned turn = 0;
  for_each_spread_split<false>(args, [&](const SpreadSplit& spread) {
    let_successor_launch();
    if (rows.live_rows(args, spread.request) <= 0) return;
    constexpr int kAdders = kAdderThreads / 32;
    warp < kAdders ? add_up(args, spread, rows, shared, warp / 4, turn)
                   : fill(args, spread, shared, warp - kAdders, turn);
    turn += ceil_div(spread.split.tiles(), kStageTiles);
  });
  // Copies must not outlive their thread.
  commit_copies();
  wait_for_copies<0>();
}
