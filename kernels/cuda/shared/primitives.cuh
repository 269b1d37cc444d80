// What kernels/common needs of CUDA. The small tensors' dtypes and strides are run-time values.
#pragma once

#include "args.h"
#include "cuda/ptx/sm90.cuh"

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr int kLanes = 32;

DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }

DEVICE int count_lanes(bool vote) { return __popc(__ballot_sync(kAllLanes, vote)); }
DEVICE int first_lane(bool vote) { return (__ffs(__ballot_sync(kAllLanes, vote)) - 1) & 31; }
DEVICE u32 from_lane(u32 value, int lane) { return __shfl_sync(kAllLanes, value, lane); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(kAllLanes, value); }
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(kAllLanes, value); }

// The sum over this lane and those below it. It is exact in the first `lanes`.
DEVICE u32 prefix_sum(u32 value, int lanes) {
  NO_UNROLL for (int reach = 1; reach < min(kLanes, lanes); reach *= 2) {
    const u32 below = __shfl_up_sync(kAllLanes, value, reach);
    if (lane_id() >= reach) value += below;
  }
  return value;
}

DEVICE int floor_log2(u32 value) { return 31 - __clz(value); }

DEVICE int page_of(int position, unsigned magic, int shift) {
  return (uint64_t{magic} * static_cast<unsigned>(position)) >> shift;
}

constexpr int kSmall = 1 << 21;

// Exact for n < kSmall, at a third of the latency of an integer division.
DEVICE int divide_small(int n, int d) { return (n + 0.5f) * fast_reciprocal(d); }

DEVICE u64 divide(u64 n, u64 d) { return (n | d) < kSmall ? divide_small(n, d) : n / d; }

DEVICE const char* index_address(const char* tensor, unsigned i, bool int64) {
  return tensor + uint64_t{i} * (int64 ? 8u : 4u);
}

// The low word of an int32 or int64. Every valid length, bound and page id fits in it.
DEVICE int load_index(const char* tensor, unsigned i, bool int64) {
  return *reinterpret_cast<const int*>(index_address(tensor, i, int64));
}

DEVICE i64 load_whole_index(const char* tensor, unsigned i, bool int64) {
  return int64 ? reinterpret_cast<const i64*>(tensor)[i] : load_index(tensor, i, false);
}

// A whole int32 or int64, for values that mean something however large they are.
// Nothing waits for the load until it is read.
struct WideIndex {
  int low = -1, high = -1;

  DEVICE static WideIndex load(const char* tensor, long long i, bool int64) {
    const int* words = reinterpret_cast<const int*>(tensor) + (i << int64);
    return {words[0], int64 ? words[1] : 0};
  }

  DEVICE bool is_below(unsigned limit) const {
    return high == 0 && static_cast<unsigned>(low) < limit;
  }
};

DEVICE bool queries_are_bfloat16(const Args& args) {
  return kQueryType == QueryType::kEither ? args.flags & kQBfloat16
                                          : kQueryType == QueryType::kBfloat16;
}

DEVICE float query_to_float(const Args& args, uint16_t bits) {
  return queries_are_bfloat16(args) ? __uint_as_float(bits << 16) : float16_to_float(bits);
}

// From a tensor that is float32, or else has q's dtype.
DEVICE float load_float(const Args& args, const char* tensor, long long i, int float32_flag) {
  if (args.flags & float32_flag) return reinterpret_cast<const float*>(tensor)[i];
  return query_to_float(args, reinterpret_cast<const uint16_t*>(tensor)[i]);
}

DEVICE float load_scale(const char* scales, int i) {
  return scales ? reinterpret_cast<const float*>(scales)[i] : 1.0f;
}

// Where a key's bytes lie. One that is not present is never read, and counts as zeros.
struct Source {
  const char* bytes;
  bool present;
};
