// Merges the splits of every row, for all three operators.
//
// A column is four dims of one head. `merge_ways` threads of a block share a column's splits. No
// counter or clean scratch is needed. The other ways add only zeros to a token whose splits are one
// batch, so each way can take another such token with no change in any bit.
#include "common/prefixes.h"
#include "cuda/merge/state.cuh"

namespace merge {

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

  // All ways take the same token.
  DEVICE void merge_together(int token, Splits splits, RowExtras extras) const {
    const Row own = row(token);
    const int stride = kBatch << way_bits_;
    State state;
    NO_UNROLL for (int base = splits.base(args_, stride); base < splits.end; base += stride) {
      add_batch<kBatch>(state, own, base + kBatch * way_, splits);
    }
    join_and_write(RowPlace::final(args_, own), state, extras);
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

  // Each way takes a token of its own, if it has one.
  DEVICE void merge_apart(bool has_token, int token, Splits splits, RowExtras extras) const {
    const Row own = row(token);
    const int base = splits.base(args_, kBatch);
    State state;
    __all_sync(kAllLanes, splits.end - base <= 2) ? add_batch<2>(state, own, base, splits)
                                                  : add_batch<kBatch>(state, own, base, splits);
    if (ways() > 1) add_scaled(state.out, {}, 0);  // as the other ways would make -0 into 0
    if (has_token) write(RowPlace::final(args_, own), state, extras);
  }

  DEVICE void join_and_write(RowPlace place, State state, RowExtras extras) const {
    state.join_lanes(1 << column_bits());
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

DEVICE void merge_by_records(const Args& args, int way_bits) {
  const Column column(args, way_bits);
  wait_for_predecessor();
  let_successor_launch();
  const RowExtras extras = column.extras();
  const OwnedTokens owned(args);
  // Most tokens of a large batch have one split, so each lane reads the record of another.
#pragma unroll 1
  for (int base = args.token_begin + blockIdx.y; base < args.token_end; base += 32 * gridDim.y) {
    const int own = base + lane_id() * gridDim.y;
    const Splits splits = own < args.token_end ? Splits::of(args, owned, own) : Splits{0, 1};
    const auto of_lane = [&](int lane) {
      return Splits{int(from_lane(splits.first, lane)), int(from_lane(splits.end, lane))};
    };
    const bool merges = splits.end - splits.first != 1;
    const bool one_batch = splits.end - splits.base(args, kBatch) <= kBatch;
    NO_UNROLL for (u32 lanes = __ballot_sync(kAllLanes, merges && one_batch); lanes;) {
      u32 from_own = 0;
      NO_UNROLL for (int way = 0; way < column.ways() && lanes; ++way, lanes &= lanes - 1) {
        if (way == column.way()) from_own = lanes;
      }
      const int lane = max(__ffs(from_own) - 1, 0);
      const Splits found = of_lane(lane);
      column.merge_apart(from_own, base + lane * gridDim.y, from_own ? found : Splits{}, extras);
    }
    NO_UNROLL for (u32 lanes = __ballot_sync(kAllLanes, !one_batch); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      column.merge_together(base + lane * gridDim.y, of_lane(lane), extras);
    }
  }
}

DEVICE void merge_by_parts(const Args& args, int way_bits) {
  const Column column(args, way_bits);
  wait_for_predecessor();
  let_successor_launch();
  const RowExtras extras = column.extras();
  const OwnedTokens owned(args);
  const auto slots_of = [&](int token) {
    return PartSlots(args, token, owned.hold(token),
                     [&](int i) { return Scratch::records(args)[i]; });
  };
  NO_UNROLL for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
    column.merge_parts(token, slots_of(token), extras);
  }
}

// A small merge's time is latency. This finds every address while the split kernel runs, and then
// fetches the `count` splits that a request is likely to have beside its record, not after it.
// It is false where the record names others.
template <int kWayBits>
DEVICE bool merge_by_guess(const Args& args, int count) {
  const Column column(args, kWayBits);
  const Row row = column.row(blockIdx.y);
  const int request = min(divide_small(row.token, args.max_q_len), args.batch - 1);
  const int first = request * count, own_first = first + kBatch * column.way();
  const int fetched = opaque(first + count - own_first);
  const float *lses[kBatch], *outs[kBatch];
  column.for_each_partial<kBatch>(row, own_first, [&](int i, const float* lse, const float* out) {
    lses[i] = lse, outs[i] = out;
  });
  RowPlace place = RowPlace::final(args, row);
  place.out = opaque(place.out), place.lse = opaque(place.lse);
  wait_here_for_predecessor(args.batch);
  let_successor_launch();

  const int2 record = Scratch::records(args)[row.token];
  Batch<kBatch> batch;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i < fetched)
      batch.outs[i] = load_global<float4>(outs[i]), batch.lses[i] = load_global(lses[i]);
  }
  const RowExtras extras = column.extras();
  const OwnedTokens owned(args);
  const int live = record.y - own_first;
  State state;
  state.add(batch, [=](int i) { return i < live; });
  if (!owned.hold(row.token)) return false;
  if (record.y == record.x + 1) return true;
  if (record.x != first || record.y > first + count) return false;
  if (record.y > first) column.join_and_write(place, state, extras);
  return true;
}

}  // namespace merge

KERNEL {
  using namespace merge;
  const int way_bits = 31 - __clz(args.merge_ways);
  // The prefixes are an input, for which the kernel of the groups has waited: see overlap.cuh.
  if (has_groups(args)) return merge_by_parts(args, way_bits);
  if constexpr (kGuesses) {
    let_successor_launch_early(args);
    // Those of a lone request, or of each in a batch of equal ones.
    const int count =
        args.batch == 1 ? args.split_limit : divide_small(args.even_teams, args.batch);
    const bool even =
        args.batch == 1 || (args.mode == kBalanced && count * args.batch == args.even_teams);
    if (even && count <= kBatch << way_bits && gridDim.y == args.tokens && !args.pass_tokens) {
      if (way_bits == 0   ? merge_by_guess<0>(args, count)
          : way_bits == 1 ? merge_by_guess<1>(args, count)
          : way_bits == 2 ? merge_by_guess<2>(args, count)
          : way_bits == 3 ? merge_by_guess<3>(args, count)
          : way_bits == 4 ? merge_by_guess<4>(args, count)
                          : merge_by_guess<5>(args, count))
        return;
    }
  }
  merge_by_records(args, way_bits);
}
