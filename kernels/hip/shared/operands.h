// Reads the small tensors of a call, whose dtypes and strides are run-time values.
#pragma once

#include "hip/isa/gcn.h"

DEVICE int clamp(int value, int low, int high) { return min(max(value, low), high); }

DEVICE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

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

DEVICE int load_clamped(const char* tensor, u32 i, bool int64, int most) {
  return clamp(load_index(tensor, i, int64), 0, most);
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

// One head of one query token.
struct Row {
  int token, head;
  int batch_index, token_index;  // how q, out and rel_bias address the token

  DEVICE i64 offset(i64 batch, i64 tokens, i64 heads) const {
    return u32(batch_index) * batch + u32(token_index) * tokens + u32(head) * heads;
  }

  DEVICE const char* query(const Args& args) const {
    return args.q + 2 * offset(args.q_batch_stride, args.q_token_stride, args.q_head_stride);
  }
};
