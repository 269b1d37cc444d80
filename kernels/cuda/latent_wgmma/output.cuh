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

  // Rows pass through the idle ring, so that they leave in whole lines. Final ones have q's type.
  DEVICE void write(RingMemory& shared, int live_rows, bool is_final) const {
    constexpr int kRowPitch = 4 * (kHalfDims + 8);  // the padding spreads rows over the banks
    const unsigned thread = shared.thread(), half = thread / kGroupThreads - 1;
    const uint32_t rows = shared_address(shared.stages) + half * kRows * kRowPitch;
    const int first_row = thread % kGroupThreads / 32 * 16, first_dim = thread % 32 * 4;
    // A vote tells the assembler that the warp stays together, which frees registers.
    if (__all_sync(kAllLanes, first_row >= live_rows)) return;
    const uint32_t own = rows + own_row(0, thread % kGroupThreads) * kRowPitch + thread % 4 * 8;
    UNROLL for (int i = 0; i < kHalfDims / 2; i += 2) {
      store_shared(own + i / 2 % 2 * 8 * kRowPitch + i / 4 * 32, float2{sums_[i], sums_[i + 1]});
    }
    __syncwarp();
#pragma unroll 2
    for (int r = first_row; r < min(first_row + 16, live_rows); ++r) {
      const RowEnd end = shared.ends[r];
      float4 fours[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        fours[i] = scaled(load_shared_four(rows + r * kRowPitch + 4 * (first_dim + 128 * i)),
                          end.normaliser);
      }
      UNROLL for (int i = 0; i < 2; ++i) {
        const int dim = half * kHalfDims + first_dim + 128 * i;
        const float4 v = scaled(fours[i], end.final_factor);
        is_final
            ? store_global(end.out + 2 * dim, uint2{pack<kWide>(v.x, v.y), pack<kWide>(v.z, v.w)})
            : store_global(end.out + 4 * dim, v);
      }
    }
    __syncwarp();
  }

 private:
  float sums_[kHalfDims / 2] = {};
};

}  // namespace latent_wgmma
