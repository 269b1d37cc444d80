// The options of `decode` that change a score or hide a key. Scores are in base 2.
#pragma once

#include "cuda/shared/schedule.cuh"

// What the options need to know about one row.
struct RowOptions {
  int position;
  float slope;
  const char* table;  // its row of rel_bias or of draft_mask, which exclude each other

  DEVICE static RowOptions load(const Args& args, const Request& request, const Row& row) {
    RowOptions options{request.position_of(row.token)};
    if (args.alibi_slopes) {
      options.slope = kLog2e * load_float(args, args.alibi_slopes, row.head, kAlibiSlopesFloat32);
    }
    if (args.draft_mask) {
      const int query = options.position - request.first_draft();
      options.table =
          args.draft_mask + request.index * args.mask_batch_stride + query * args.mask_row_stride;
    } else if (args.rel_bias) {
      const auto offset =
          row.offset(args.bias_batch_stride, args.bias_token_stride, args.bias_head_stride);
      options.table = args.rel_bias + offset * (args.flags & kRelBiasFloat32 ? 4 : 2);
    }
    return options;
  }
};

// Whether no query of a tree sees a key. It may then hold NaN, so it is never loaded.
DEVICE bool is_unused_draft(const Args& args, const Request& request, int key) {
  const int column = key - request.first_draft();
  if (column < 0 || key >= request.end) return false;
  const char* mask = args.draft_mask + request.index * args.mask_batch_stride + column;
#pragma unroll 1
  for (int query = 0; query < request.q_len; ++query) {
    if (mask[(request.earlier + query) * args.mask_row_stride]) return false;
  }
  return true;
}

DEVICE float capped(const Args& args, float score) {
  const float cap = args.softcap * kLog2e;
  return cap * tanhf(score * fast_reciprocal(cap));
}

DEVICE float with_alibi(const RowOptions& row, int key, float score) {
  return fmaf(-row.slope, abs(row.position - key), score);
}

DEVICE float masked_and_biased(const Args& args, const Request& request, const RowOptions& row,
                               int key, float score) {
  if (key < request.begin || key >= request.end) return -kInfinity;
  if (args.draft_mask) {
    const int column = key - request.first_draft();
    return column < 0 || row.table[column] ? score : -kInfinity;
  }
  const int distance = row.position - key;
  if (distance < 0) return args.flags & kCausal ? -kInfinity : score;
  if (args.window && distance >= args.window) return -kInfinity;
  if (distance >= args.bias_extent) return score;
  return fmaf(load_float(args, row.table, distance, kRelBiasFloat32), kLog2e, score);
}
