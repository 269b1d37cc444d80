// Reads the small tensors of a call, whose dtypes and strides are run-time values.
#pragma once

#include "args.h"
#include "cuda/ptx/sm80.cuh"

template <class T>
DEVICE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

DEVICE int ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

DEVICE int page_of(int position, unsigned magic, int shift) {
  return (uint64_t{magic} * static_cast<unsigned>(position)) >> shift;
}

constexpr int kSmall = 1 << 21;

// Exact for n < kSmall, at a third of the latency of an integer division.
DEVICE int divide_small(int n, int d) { return (n + 0.5f) * fast_reciprocal(d); }

DEVICE uint64_t divide(uint64_t n, uint64_t d) {
  return (n | d) < kSmall ? divide_small(n, d) : n / d;
}

DEVICE const char* index_address(const char* tensor, unsigned i, bool int64) {
  return tensor + uint64_t{i} * (int64 ? 8u : 4u);
}

// The low word of an int32 or int64. Every valid length, bound and page id fits in it.
DEVICE int load_index(const char* tensor, unsigned i, bool int64) {
  return *reinterpret_cast<const int*>(index_address(tensor, i, int64));
}

DEVICE int load_clamped(const char* tensor, unsigned i, bool int64, int most) {
  return clamp(load_index(tensor, i, int64), 0, most);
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

DEVICE float query_to_float(const Args& args, uint16_t bits) {
  return args.flags & kQBfloat16 ? __uint_as_float(bits << 16) : float16_to_float(bits);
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

// One head of one query token.
struct Row {
  int token, head;
  int batch_index, token_index;  // how q, out and rel_bias address the token

  DEVICE long long offset(long long batch, long long tokens, long long heads) const {
    return batch_index * batch + token_index * tokens + head * heads;
  }

  DEVICE const char* query(const Args& args) const {
    return args.q + 2 * offset(args.q_batch_stride, args.q_token_stride, args.q_head_stride);
  }
};
