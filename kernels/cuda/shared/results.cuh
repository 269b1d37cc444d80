// Writes a row's result: to out and lse, or to scratch for the merge.
#pragma once

#include "common/softmax.h"

struct Scratch {
  DEVICE static int2* records(const Args& args) { return reinterpret_cast<int2*>(args.scratch); }

  DEVICE static int* places(const Args& args) {
    return reinterpret_cast<int*>(args.scratch + args.place_offset);
  }

  DEVICE static float* lse(const Args& args, long long index) {
    return at(args, args.partial_lse_offset + 4 * index);
  }

  DEVICE static float* out(const Args& args, long long index) {
    return at(args, args.partial_out_offset + 4 * index * args.value_dim);
  }

 private:
  DEVICE static float* at(const Args& args, long long offset) {
    return reinterpret_cast<float*>(args.scratch + opaque(offset));
  }
};

DEVICE float4 scaled(float4 v, float factor) {
  return {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
}

DEVICE void add_scaled(float4& sum, float4 v, float factor) {
  sum = {fmaf(v.x, factor, sum.x), fmaf(v.y, factor, sum.y), fmaf(v.z, factor, sum.z),
         fmaf(v.w, factor, sum.w)};
}

// Where a row's result goes.
struct RowPlace {
  char *out, *lse;

  DEVICE static RowPlace final(const Args& args, const Row& row) {
    const auto offset =
        row.offset(args.out_batch_stride, args.out_token_stride, args.out_head_stride);
    char* lse = args.lse + 4 * (1ll * row.token * args.q_heads + row.head);
    return {args.out + 2 * offset, args.lse ? lse : nullptr};
  }

  DEVICE static RowPlace partial(const Args& args, const Row& row, int split) {
    const long long index = partial_index(args, row, split);
    return {reinterpret_cast<char*>(Scratch::out(args, index)),
            reinterpret_cast<char*>(Scratch::lse(args, index))};
  }

  // From one partial result to that of a later split.
  DEVICE void skip_splits(const Args& args, int splits) {
    const i64 bytes = i64{4 * splits * args.split_slots} * args.q_heads;
    lse += bytes, out += bytes * args.value_dim;
  }
};

class RowWriter {
 public:
  // `leads` is true in one of the threads that share the row.
  DEVICE static RowWriter final(const Args& args, RowPlace place, RowExtras extras, float lse2,
                                bool leads) {
    const FinalRow end(args, extras, lse2);
    if (leads && place.lse) store_global(place.lse, end.lse);
    return {place.out, end.factor, queries_are_bfloat16(args) ? kToBfloat16 : kToFloat16};
  }

  DEVICE static RowWriter partial(RowPlace place, float lse2, bool leads) {
    if (leads) store_global(place.lse, lse2);
    return {place.out, 1, kToScratch};
  }

  // `produce(store)` calls store(dim, float4) with the normalised output.
  template <class Produce>
  DEVICE void write(Produce produce) const {
    if (kind_ == kToScratch) {
      produce([&](int dim, auto v) { store_whole(dim, v); });
    } else if (kind_ == kToBfloat16) {
      produce([&](int dim, auto v) { store_rounded<Element::kBfloat16>(dim, v); });
    } else {
      produce([&](int dim, auto v) { store_rounded<Element::kFloat16>(dim, v); });
    }
  }

 private:
  enum Kind { kToScratch, kToBfloat16, kToFloat16 };

  DEVICE RowWriter(char* row, float factor, Kind kind) : row_(row), factor_(factor), kind_(kind) {}

  DEVICE void store_whole(int dim, float4 v) const { store_global(row_ + 4 * dim, v); }

  template <Element kType>
  DEVICE void store_rounded(int dim, float4 v) const {
    v = scaled(v, factor_);
    store_global(row_ + 2 * dim, uint2{pack<kType>(v.x, v.y), pack<kType>(v.z, v.w)});
  }

  char* row_;
  float factor_;
  Kind kind_;
};

// Launching the successor takes longer than a small merge or fold. But where the split kernel
// leaves only a few SMs empty, they would each take two of its blocks.
DEVICE void let_successor_launch_early(const Args& args) {
  const unsigned blocks = args.teams * args.kv_heads * args.row_tiles;
  if (2 * blocks <= sm_count() || blocks > sm_count()) let_successor_launch();
}
