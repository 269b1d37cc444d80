// The arithmetic of the merge: a running softmax over the splits of four dims of one head.
#pragma once

#include "cuda/shared/results.cuh"

// Splits that a thread has in flight.
constexpr int kBatch = 8;
constexpr int kWarpBits = 2, kWarps = 1 << kWarpBits;
static_assert(XSPLIT_THREADS == 32 * kWarps);

// The splits that a thread reads at once. Entries that are not `live` hold anything.
template <int kCount>
struct Batch {
  float lses[kCount];
  float4 outs[kCount];
};

struct State {
  float top = kLowest, sum = 0;
  float4 out = {};

  // An empty split changes no bit.
  template <int kCount, class IsLive>
  DEVICE void add(const Batch<kCount>& batch, IsLive is_live) {
    float lses[kCount], new_top = top;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      lses[i] = is_live(i) ? batch.lses[i] : -kInfinity;
      new_top = fmaxf(new_top, lses[i]);
    }
    rebase(new_top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2(lses[i] - top);
      sum += weight;
      if (is_live(i)) add_scaled(out, batch.outs[i], weight);
    }
  }

  // Joins the lanes that lie `columns` apart.
  DEVICE void join_lanes(int columns) {
    if (columns == 32) return;
    float new_top = top;
#pragma unroll
    for (int reach = 16; reach >= 4 && reach >= columns; reach /= 2) {
      new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, reach));
    }
    rebase(new_top);
#pragma unroll
    for (int reach = 16; reach >= 4 && reach >= columns; reach /= 2) {
      const auto add = [=](float& x) { x += __shfl_xor_sync(kAllLanes, x, reach); };
      add(sum), add(out.x), add(out.y), add(out.z), add(out.w);
    }
  }

  // Joins each lane with the same lane of the other warps.
  DEVICE void join_warps() {
    __shared__ float4 outs[kWarps][32];
    __shared__ float2 tops_and_sums[kWarps][32];
    outs[threadIdx.x / 32][lane_id()] = out;
    tops_and_sums[threadIdx.x / 32][lane_id()] = {top, sum};
    __syncthreads();
    sum = 0, out = {};
#pragma unroll
    for (const auto& warp : tops_and_sums) top = fmaxf(top, warp[lane_id()].x);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float weight = fast_exp2(tops_and_sums[w][lane_id()].x - top);
      sum = fmaf(tops_and_sums[w][lane_id()].y, weight, sum);
      add_scaled(out, outs[w][lane_id()], weight);
    }
  }

 private:
  DEVICE void rebase(float new_top) {
    const float factor = fast_exp2(top - new_top);
    top = new_top;
    sum *= factor;
    out = scaled(out, factor);
  }
};
