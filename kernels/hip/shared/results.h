// Writes a row's result: to out and lse, or to scratch for the merge.
#pragma once

#include "common/softmax.h"

DEVICE char* record_address(const Args& args, int token) { return args.scratch + 8ll * token; }

// Where one split of one row lies in scratch.
struct Partial {
  char *lse, *out;

  DEVICE Partial(const Args& args, const Row& row, u32 split)
      : Partial(args, partial_index(args, row, split)) {}

  DEVICE Partial(const Args& args, u64 index) {
    lse = args.scratch + args.partial_lse_offset + 4 * index;
    out = args.scratch + args.partial_out_offset + 4 * index * u32(args.value_dim);
  }
};

DEVICE float4 add_scaled(float4 sum, float4 v, float factor) {
  return __builtin_elementwise_fma(v, float4(factor), sum);
}

class RowWriter {
 public:
  // `leads` is true in one of the threads that share the row.
  DEVICE static RowWriter final(const Args& args, const Row& row, RowExtras extras, float lse2,
                                bool leads) {
    const FinalRow end(args, extras, lse2);
    if (leads && args.lse)
      store(args.lse + 4 * (i64{row.token} * args.q_heads + row.head), end.lse);
    const i64 offset =
        row.offset(args.out_batch_stride, args.out_token_stride, args.out_head_stride);
    return {args.out + 2 * offset, end.factor};
  }

  DEVICE static RowWriter partial(const Args& args, const Row& row, int split, float lse2,
                                  bool leads) {
    const Partial partial(args, row, split);
    if (leads) store(partial.lse, lse2);
    return {partial.out, 1};
  }

  // Both take four dims of the normalised output.
  DEVICE void store_partial(int dim, float4 v) const { store(row_ + 4 * dim, v); }

  template <Element kTo>
  DEVICE void store_final(int dim, float4 v) const {
    v = add_scaled(0, v, factor_);  // the merge's sum makes -0 into 0, so this must too
    store(row_ + 2 * dim, u32x2{pack<kTo>(v.lo), pack<kTo>(v.hi)});
  }

 private:
  DEVICE RowWriter(char* row, float factor) : row_(row), factor_(factor) {}

  char* row_;
  float factor_;
};
