// How the rows of a wgmma block lie in its threads, and in scratch where tiles are spread.
#pragma once

#include "hopper_ptx.cuh"
#include "latent_keys.cuh"

constexpr int kGroupThreads = 128;
static_assert(kRows == 64 && kStep == 64 && kTileSteps == 1);

DEVICE unsigned group_thread() { return threadIdx.x % kGroupThreads; }

// Each thread holds two rows, 8 apart.
DEVICE int own_row(int which) { return group_thread() / 32 * 16 + lane_id() / 4 + 8 * which; }

// The lane's address for ldmatrix or stmatrix, in the i-th 16 columns of its warp's 16 rows.
DEVICE uint32_t matrix_offset(int i) {
  const uint32_t first = panel_offset(group_thread() / 32 * 16 + lane_id() % 16, lane_id() / 16);
  return (first ^ i % 4 * 32) + i / 4 * kPanelBytes;
}

// Descriptors count 16-byte units: 16 dims further along a row, and 16 keys further down a panel.
DEVICE constexpr int dims_step(int i) { return (i / 4 * kPanelBytes + i % 4 * 32) / 16; }
DEVICE constexpr int keys_step(int i) { return i * 128; }

// The top and sum of own_row(lane % 2), from the tops of the thread's rows and its share of their
// sums.
DEVICE float2 own_top_and_sum(float2 tops, float2 sums) {
#pragma unroll
  for (int reach = 1; reach < 4; reach *= 2) {
    sums.x += __shfl_xor_sync(kAllLanes, sums.x, reach);
    sums.y += __shfl_xor_sync(kAllLanes, sums.y, reach);
  }
  return lane_id() % 2 ? float2{tops.y, sums.y} : float2{tops.x, sums.x};
}

// What a spread tile leaves for one row tile.
struct TileWeights {
  char panel[kPanelBytes];
  float4 tops_and_sums[kGroupThreads];  // the tops of a thread's two rows, then its sums

  DEVICE static TileWeights* of(const Args& args, int place, int row_tile) {
    return reinterpret_cast<TileWeights*>(args.scratch + args.tile_result_offset) +
           place * args.row_tiles + row_tile;
  }
};
static_assert(!kFolds || sizeof(TileWeights) == XSPLIT_SPREAD_BYTES);
