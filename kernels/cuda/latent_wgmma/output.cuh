// The output of latent_wgmma/kernel.cu: half of it in the registers of each of two warpgroups.
#pragma once

#include "cuda/latent_wgmma/ring.cuh"

namespace latent_wgmma {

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

  // Rows pass through the idle ring, so that they leave in whole lines. kFinal ones have q's type.
  template <bool kFinal>
  DEVICE void write(RingMemory& shared, int live_rows) const {
    constexpr int kBytes = kFinal ? 2 : 4, kRowBytes = kHalfDims * kBytes;
    constexpr int kRowPitch = kRowBytes + 8 * kBytes;  // the padding spreads rows over the banks
    const unsigned thread = shared.thread(), half = thread / kGroupThreads - 1;
    const uint32_t rows = shared_address(shared.stages) + half * kRows * kRowPitch;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int r = own_row(which, thread % kGroupThreads);
      if (!__any_sync(kAllLanes, r < live_rows)) break;
      const RowEnd end = shared.ends[r];
#pragma unroll
      for (int j = 0; j < kHalfDims / 8; ++j) {
        const uint32_t to = rows + r * kRowPitch + (8 * j + thread % 4 * 2) * kBytes;
        const float* sums = sums_ + 4 * j + 2 * which;
        const float2 pair = {sums[0] * end.normaliser, sums[1] * end.normaliser};
        if constexpr (kFinal) {
          store_shared(to, pack<kWide>(pair.x * end.final_factor, pair.y * end.final_factor));
        } else {
          store_shared(to, pair);
        }
      }
    }
    __syncwarp();
    const int first_row = thread % kGroupThreads / 32 * 16, own_byte = thread % 32 * 16;
#pragma unroll 4
    for (int r = first_row; r < min(first_row + 16, live_rows); ++r) {
      char* to = shared.ends[r].out + half * kRowBytes + own_byte;
      const uint32_t from = rows + r * kRowPitch + own_byte;
      const float4 first = load_shared_four(from);
      if constexpr (!kFinal) store_global(to + 512, load_shared_four(from + 512));
      store_global(to, first);
    }
    __syncwarp();
  }

 private:
  float sums_[kHalfDims / 2] = {};
};

}  // namespace latent_wgmma
