// What the merges share. A column is four dims of one head, and `merge_ways` threads of a block
// share its splits. No counter or clean scratch is needed.
#pragma once

#include "common/prefixes.h"
#include "cuda/merge/state.cuh"

namespace merge {

DEVICE int way_bits(const Args& args) { return floor_log2(args.merge_ways); }

// A thread's column, and its splits: a batch of neighbours, and every merge_ways-th batch after it.
class Column {
 public:
  DEVICE Column(const Args& args, int way_bits) : args_(args), way_bits_(way_bits) {
    const unsigned thread = spans_warps() ? threadIdx.x : lane_id();
    const unsigned group = spans_warps() ? blockIdx.x : blockIdx.x * kWarps + threadIdx.x / 32;
    const unsigned column = (group << column_bits()) + thread % (1u << column_bits());
    const unsigned head_columns = args.value_dim / 4;
    const int head = column / head_columns;
    way_ = thread >> column_bits();
    dim_ = (column - head * head_columns) * 4;
    has_head_ = head < args.q_heads;
    head_ = min(head, args.q_heads - 1);
    kv_head_ = head_ / args.group;
  }

  // More ways than a block has warps are dealt over them, so that a warp reads long runs.
  DEVICE bool spans_warps() const { return way_bits_ > kWarpBits; }

  DEVICE Row row(int token) const {
    const int request = divide_small(token, args_.batch_tokens);
    return {token, head_, request, token - request * args_.batch_tokens};
  }

  DEVICE RowExtras extras() const { return {args_, head_, kv_head_}; }

  DEVICE int way() const { return way_; }
  DEVICE int ways() const { return 1 << way_bits_; }

  // Calls `visit(i, lse, out)` with the addresses of the splits from `base` on.
  template <int kCount, class Visit>
  DEVICE void for_each_partial(const Row& row, int base, Visit visit) const {
    const i64 index = partial_index(args_, row, base);
    const i64 step = opaque(i64{args_.split_slots} * args_.q_heads);
    const i64 out_step = opaque(step * args_.value_dim);
    const float *lse = Scratch::lse(args_, index), *out = Scratch::out(args_, index) + dim_;
    UNROLL for (int i = 0; i < kCount; ++i, lse += step, out += out_step) {
      visit(i, lse = opaque(lse), out = opaque(out));
    }
  }

  // Adds those of kCount splits from `base` on that the token has.
  template <int kCount>
  DEVICE void add_batch(State& state, const Row& row, int base, Splits splits) const {
    Batch<kCount> batch = {};
    const auto is_live = [=](int i) { return base + i >= splits.first && base + i < splits.end; };
    for_each_partial<kCount>(row, base, [&](int i, const float* lse, const float* out) {
      if (is_live(i)) batch.lses[i] = load_global(lse), batch.outs[i] = load_global<float4>(out);
    });
    __syncwarp();  // or the assembler moves each load down to its use, and waits for each in turn
    state.add(batch, is_live);
  }

  // The way's share of all the splits of a token.
  DEVICE State add_all(const Row& row, Splits splits) const {
    const int stride = kBatch << way_bits_;
    State state;
    NO_UNROLL for (int base = splits.base(args_, stride); base < splits.end; base += stride) {
      add_batch<kBatch>(state, row, base + kBatch * way_, splits);
    }
    return state;
  }

  // All ways take the same token.
  DEVICE void merge_together(int token, Splits splits, RowExtras extras) const {
    const Row own = row(token);
    join_and_write(RowPlace::final(args_, own), add_all(own, splits), extras);
    if (spans_warps()) __syncthreads();
  }

  // The same for a token of a batch that shares prefixes.
  DEVICE void merge_parts(int token, const PartSlots& slots, RowExtras extras) const {
    State state;
    NO_UNROLL for (int base = 0; base < slots.count(); base += kBatch << way_bits_) {
      Batch<kBatch> batch = {};
      UNROLL for (int i = 0; i < kBatch; ++i) {
        const int slot = slots[base + kBatch * way_ + i];
        const i64 index = i64{slot} * args_.q_heads + head_;
        batch.lses[i] = slot < 0 ? -kInfinity : load_global(Scratch::lse(args_, index));
        if (slot >= 0) batch.outs[i] = load_global<float4>(Scratch::out(args_, index) + dim_);
      }
      __syncwarp();
      state.add(batch, [](int) { return true; });
    }
    join_and_write(RowPlace::final(args_, row(token)), state, extras);
    if (spans_warps()) __syncthreads();
  }

  // Of the ways that share a warp.
  DEVICE int warp_way_bits() const { return 5 - column_bits(); }

  // Each group of neighbouring ways takes a token of its own, if it has one. The group is within a
  // warp, and has a batch for each of the token's.
  DEVICE void merge_apart(bool has_token, int token, Splits splits, int group_bits,
                          RowExtras extras) const {
    const Row own = row(token);
    const int member = way_ % (1u << group_bits);
    const int base = splits.base(args_, kBatch << group_bits) + kBatch * member;
    State state;
    __all_sync(kAllLanes, splits.end - base <= 2) ? add_batch<2>(state, own, base, splits)
                                                  : add_batch<kBatch>(state, own, base, splits);
    state.join_lanes(1 << column_bits(), 1 << group_bits);
    // As the other ways would make -0 into 0.
    if (group_bits < way_bits_) add_scaled(state.out, {}, 0);
    if (has_token && member == 0) write(RowPlace::final(args_, own), state, extras);
  }

  DEVICE void join_and_write(RowPlace place, State state, RowExtras extras) const {
    state.join_lanes(1 << column_bits(), 1 << warp_way_bits());
    if (spans_warps()) state.join_warps();
    if (way_ == 0) write(place, state, extras);
  }

 private:
  DEVICE void write(RowPlace place, const State& state, RowExtras extras) const {
    if (!has_head_) return;
    const Normaliser normaliser(state.running_max, state.sum);
    RowWriter::final(args_, place, extras, normaliser.lse2, dim_ == 0).write([&](auto store) {
      store(dim_, scaled(state.out, normaliser.factor));
    });
  }

  // Of the columns that a warp holds.
  DEVICE int column_bits() const { return 5 - way_bits_ + (spans_warps() ? kWarpBits : 0); }

  const Args& args_;
  int way_bits_, way_, head_, kv_head_, dim_;
  bool has_head_;
};

}  // namespace merge
