// How a row's softmax ends. Logs are in base 2 until the lse is written.
#pragma once

#include "common/operands.h"

// Weights are at most 1, and float16 has few powers of two below that. Times this they use its
// whole range, so that keys far below an attention sink still count.
constexpr float kFloat16WeightScale = 32768;

// The end of a softmax whose weights were exp2(score - running_max).
struct Normaliser {
  float factor, lse2;

  DEVICE Normaliser(float running_max, float sum)
      : factor(sum == 0 ? 0 : fast_reciprocal(sum)), lse2(running_max + fast_log2(sum)) {}
};

// What counts once for a row, however it was split. Load it early: it is a trip to memory.
struct RowExtras {
  float sink, v_scale;

  DEVICE RowExtras(const Args& args, int head, int kv_head)
      : sink(args.sinks ? load_float(args, args.sinks, head, kSinksFloat32) : -kInfinity),
        v_scale(load_scale(args.v_scales, kv_head * args.v_scale_stride)) {}
};

// The split kernels and the merge both end here, so one split gives the same bits either way.
struct FinalRow {
  float factor;  // of the normalised output
  float lse;

  DEVICE FinalRow(const Args& args, RowExtras extras, float lse2)
      : factor(args.v_scale * extras.v_scale), lse(lse2 * kLn2) {
    if (extras.sink == -kInfinity) return;
    const float excess = __builtin_fmaf(extras.sink, kLog2e, -lse2);
    factor *= fast_reciprocal(1 + fast_exp2(excess));
    lse = __builtin_fmaf(fast_log2(1 + fast_exp2(-__builtin_fabsf(excess))), kLn2,
                         max(lse, extras.sink));
  }
};

// Which of the partial results in scratch is that of one split of one row.
DEVICE i64 partial_index(const Args& args, const Row& row, u32 split) {
  const u64 slot = u64{u32(row.token)} * u32(args.token_slots) + u64{split} * u32(args.split_slots);
  return slot * u32(args.q_heads) + row.head;
}
