// The arithmetic of the merge: a running softmax over the splits of four dims of one head.
#pragma once

#include "cuda/merge/config.cuh"

namespace merge {

// The splits that a token has.
struct Splits {
  int first, end;

  // Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
  DEVICE static Splits of(const Args& args, int2 record, bool owned) {
    const int first = clamp(record.x, 0, args.split_limit);
    return {first, owned ? clamp(record.y, first, args.split_limit) : first};
  }

  DEVICE static Splits of(const Args& args, const OwnedTokens& owned, int token) {
    return of(args, Scratch::records(args)[token], owned.hold(token));
  }

  // Where the first `stride` of them begins. Fixed splits keep their place in the sum when a
  // window drops earlier ones.
  DEVICE int base(const Args& args, int stride) const {
    return args.mode == kBalanced ? first : first & -stride;
  }
};

// The splits that a thread reads at once. Entries that are not `live` hold anything.
template <int kCount>
struct Batch {
  float lses[kCount];
  float4 outs[kCount];
};

struct State {
  float running_max = kLowest, sum = 0;
  float4 out = {};

  // An empty split changes no bit.
  template <int kCount, class IsLive>
  DEVICE void add(const Batch<kCount>& batch, IsLive is_live) {
    float lses[kCount], new_max = running_max;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      lses[i] = is_live(i) ? batch.lses[i] : -kInfinity;
      new_max = fmaxf(new_max, lses[i]);
    }
    rebase(new_max);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = fast_exp2(lses[i] - running_max);
      sum += weight;
      if (is_live(i)) add_scaled(out, batch.outs[i], weight);
    }
  }

  // Joins each run of `ways` lanes that lie `columns` apart.
  DEVICE void join_lanes(int columns, int ways) {
    if (ways == 1) return;
    const auto for_each_reach = [=](auto visit) {
      UNROLL for (int reach = 16; reach >= 4; reach /= 2) {
        if (reach >= columns && reach < columns * ways) visit(reach);
      }
    };
    float new_max = running_max;
    for_each_reach(
        [&](int reach) { new_max = fmaxf(new_max, __shfl_xor_sync(kAllLanes, new_max, reach)); });
    rebase(new_max);
    for_each_reach([&](int reach) {
      const auto add = [=](float& x) { x += __shfl_xor_sync(kAllLanes, x, reach); };
      add(sum), add(out.x), add(out.y), add(out.z), add(out.w);
    });
  }

  // Joins each lane with the same lane of the other warps.
  DEVICE void join_warps() {
    __shared__ float4 outs[kWarps][32];
    __shared__ float2 maxima_and_sums[kWarps][32];
    outs[threadIdx.x / 32][lane_id()] = out;
    maxima_and_sums[threadIdx.x / 32][lane_id()] = {running_max, sum};
    __syncthreads();
    sum = 0, out = {};
#pragma unroll
    for (const auto& warp : maxima_and_sums) running_max = fmaxf(running_max, warp[lane_id()].x);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const float weight = fast_exp2(maxima_and_sums[w][lane_id()].x - running_max);
      sum = fmaf(maxima_and_sums[w][lane_id()].y, weight, sum);
      add_scaled(out, outs[w][lane_id()], weight);
    }
  }

 private:
  DEVICE void rebase(float new_max) {
    const float factor = fast_exp2(running_max - new_max);
    running_max = new_max;
    sum *= factor;
    out = scaled(out, factor);
  }
};

}  // namespace merge
