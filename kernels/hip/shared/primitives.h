// What kernels/common needs of HIP. The small tensors' dtypes and strides are run-time values.
#pragma once

#include "common/config.h"
#include "hip/isa/gcn.h"

DEVICE int count_lanes(bool vote) { return __builtin_popcountll(ballot(vote)); }
DEVICE int first_lane(bool vote) { return __builtin_ctzll(ballot(vote) | u64{1} << (kLanes - 1)); }
DEVICE u32 from_lane(u32 value, int lane) { return from_lane(int(value), lane); }
DEVICE u32 prefix_sum(u32 value, int) { return prefix_sum(int(value)); }
DEVICE u32 warp_sum(u32 value) { return from_lane(prefix_sum(int(value)), kLanes - 1); }

DEVICE u32 warp_max(u32 value) {
  UNROLL for (int reach = 1; reach < kLanes; reach *= 2) {
    value = max(value, bit_cast<u32>(shuffle_xor(bit_cast<float>(value), reach)));
  }
  return from_lane(value, 0);
}

DEVICE int floor_log2(u32 value) { return 31 - __builtin_clz(value); }

constexpr int kSmall = __INT_MAX__;

DEVICE int divide_small(u32 n, u32 d) { return n / d; }

// The compiler's own 64-bit division is some 150 instructions at every use.
DEVICE u64 divide(u64 n, u64 d) {
  if ((n | d) >> 32 == 0) return static_cast<u32>(n) / static_cast<u32>(d);
  u64 quotient = 0;
  NO_UNROLL for (int bit = 63; bit >= 0; --bit) {
    if (n >> bit >= d) n -= d << bit, quotient |= u64{1} << bit;
  }
  return quotient;
}

DEVICE const char* index_address(const char* tensor, u64 i, bool int64) {
  return tensor + (i << (int64 ? 3 : 2));
}

// The low word of an int32 or int64. Every valid length, bound and page id fits in it.
DEVICE int load_index(const char* tensor, u32 i, bool int64) {
  return load_constant<int>(index_address(tensor, i, int64));
}

DEVICE i64 load_whole_index(const char* tensor, u32 i, bool int64) {
  return int64 ? load_constant<i64>(tensor + 8ll * i) : load_index(tensor, i, false);
}

DEVICE float query_to_float(const Args& args, u16 bits) {
  return args.flags & kQBfloat16 ? bit_cast<float>(u32{bits} << 16) : bit_cast<_Float16>(bits);
}

// From a tensor that is float32, or else has q's dtype.
DEVICE float load_float(const Args& args, const char* tensor, int i, int float32_flag) {
  if (args.flags & float32_flag) return load<float>(tensor + 4ll * i);
  return query_to_float(args, load<u16>(tensor + 2ll * i));
}

DEVICE float load_scale(const char* scales, int i) {
  return scales ? load_constant<float>(scales + 4ll * i) : 1.0f;
}
