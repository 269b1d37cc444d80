// Integer helpers, and the addressing of rows.
//
// All of kernels/common stands on one header of each vendor's. That gives the integer types, the
// loads of small tensors, divisions, fast float functions and the operations across a warp.
#pragma once

#ifdef __CUDACC__
#include "cuda/shared/primitives.cuh"
#else
#include "hip/shared/primitives.h"
#endif

template <class T>
DEVICE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

DEVICE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

DEVICE int load_clamped(const char* tensor, u32 i, bool int64, int most) {
  return clamp(load_index(tensor, i, int64), 0, most);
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

// The tokens of a ragged call that belong to some request.
struct OwnedTokens {
  int begin, end;

  DEVICE explicit OwnedTokens(const Args& args) : begin(0), end(args.tokens) {
    if (!args.cu_seqlens_q) return;
    begin = load_index(args.cu_seqlens_q, 0, args.flags & kCuSeqlensQInt64);
    end = load_index(args.cu_seqlens_q, args.batch, args.flags & kCuSeqlensQInt64);
  }

  DEVICE bool hold(int token) const { return token >= begin && token < end; }
};
