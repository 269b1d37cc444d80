// How the rows of a wgmma block lie in its threads.
#pragma once

#include "cuda/latent_wgmma/config.cuh"
#include "cuda/shared/latent_keys.cuh"

namespace latent_wgmma {

DEVICE unsigned group_thread() { return threadIdx.x % kGroupThreads; }

// Each thread holds two rows, 8 apart.
DEVICE int own_row(int which, unsigned thread = group_thread()) {
  return thread / 32 * 16 + thread % 32 / 4 + 8 * which;
}

// A thread's address for ldmatrix or stmatrix, in the i-th 16 columns of its warp's 16 rows.
DEVICE uint32_t matrix_address(uint32_t panels, int i, unsigned thread) {
  const uint32_t first = panel_offset(thread / 32 * 16 + thread % 16, thread / 16 % 2);
  return ((panels + first) ^ i % 4 * 32) + i / 4 * kPanelBytes;
}

// Descriptors count 16-byte units: 16 dims further along a row, and 16 keys further down a panel.
DEVICE constexpr int dims_step(int i) { return (i / 4 * kPanelBytes + i % 4 * 32) / 16; }
DEVICE constexpr int keys_step(int i) { return i * 128; }

// A row's running max, or sum, is the business of the two lanes for which it is own_row(lane % 2).
// This joins a thread's values for its two rows with its neighbour's, and returns that row's.
template <class Join>
DEVICE float join_neighbours(float2 own, Join join) {
  const bool odd = lane_id() % 2;
  return join(odd ? own.y : own.x, __shfl_xor_sync(kAllLanes, odd ? own.x : own.y, 1));
}

DEVICE float sum_of_neighbours(float2 own) {
  return join_neighbours(own, [](float a, float b) { return a + b; });
}

DEVICE float sum_of_row(float neighbours) {
  return neighbours + __shfl_xor_sync(kAllLanes, neighbours, 2);
}

}  // namespace latent_wgmma
