// The output of latent_wgmma/kernel.cu: half of it in the registers of each of two warpgroups.
#pragma once

#include "cuda/latent_wgmma/ring.cuh"

constexpr int kHalfDims = kValueDims / 2;

class Output {
 public:
  // The factors are those of the thread's two rows.
  DEVICE void rescale(float2 factors) {
    if (!__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) return;
#pragma unroll
    for (int i = 0; i < kHalfDims / 2; ++i) sums_[i] *= i % 4 < 2 ? factors.x : factors.y;
  }

  DEVICE void start_adding(uint32_t stage, int half) {
    const uint64_t weights = describe_panels(stage + kLastPanel);
    const uint64_t values = describe_panels(stage + half * (kLastPanel / 2));
    pin(sums_);
    start_wgmma([&] {
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i)
        wgmma_by_columns<kWide>(sums_, weights + dims_step(i), values + keys_step(i));
    });
  }

  DEVICE void finish_adding() { finish_wgmma(sums_); }

  // Through the idle ring, so that each row leaves in whole lines.
  DEVICE void write(Shared& shared, int half, int live_rows) const {
    const uint32_t room =
        shared_address(shared.stages) + (threadIdx.x - kGroupThreads) / 32 * 16 * kRowPitch;
    const uint32_t own = room + lane_id() / 4 * kRowPitch + lane_id() % 4 * 8;
#pragma unroll
    for (int i = 0; i < kHalfDims / 4; ++i)
      store_shared(own + i % 2 * 8 * kRowPitch + i / 2 * 32,
                   float2{sums_[2 * i], sums_[2 * i + 1]});
    __syncwarp();
    const int first_row = group_thread() / 32 * 16;
#pragma unroll 2
    for (int r = 0; r < min(16, live_rows - first_row); ++r) {
      const RowEnd end = shared.ends[first_row + r];
      const uint32_t from = room + r * kRowPitch + 16 * lane_id();
      const float4 sums[2] = {load_shared_four(from), load_shared_four(from + 512)};
      end.writer.write([&](auto store) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          store(half * kHalfDims + 128 * i + 4 * lane_id(), scaled(sums[i], end.normaliser));
      });
    }
  }

 private:
  static constexpr int kRowPitch = 4 * kHalfDims + 32;

  float sums_[kHalfDims / 2] = {};
};
