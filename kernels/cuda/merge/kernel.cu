// Merges the splits of every row, for all three operators.
//
// A column is four dims of one head. `merge_ways` threads of a block share a column's splits. No
// counter or clean scratch is needed.
#include "cuda/merge/state.cuh"

namespace merge {

// A thread's column, and its splits: one, and every merge_ways-th after it.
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
    writes_ = way_ == 0 && head < args.q_heads;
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

  // Calls `visit(i, lse, out)` with the addresses of the thread's splits from `base` on.
  template <int kCount, class Visit>
  DEVICE void for_each_partial(const Row& row, int base, Visit visit) const {
    const long long index = partial_index(args_, row, base + way_);
    const long long step = opaque((1ll * args_.split_slots * args_.q_heads) << way_bits_);
    const long long out_step = opaque(step * args_.value_dim);
    const float *lse = Scratch::lse(args_, index), *out = Scratch::out(args_, index) + dim_;
#pragma unroll
    for (int i = 0; i < kCount; ++i, lse += step, out += out_step) {
      visit(i, lse = opaque(lse), out = opaque(out));
    }
  }

  // How many of the thread's splits, from `base` on, lie before `end`.
  DEVICE int own_before(int base, int end) const {
    return (end - base - way_ + (1 << way_bits_) - 1) >> way_bits_;
  }

  DEVICE State merge(const Row& row, int first, int end) const {
    State state;
    // Fixed splits keep their place in the sum when a window drops earlier ones.
    int base = args_.mode == kBalanced ? first : first & -(kBatch << way_bits_);
    const auto add_batch = [&]<int kCount>(Constant<kCount>) {
      Batch<kCount> batch = {};
      const int from = own_before(base, first), to = own_before(base, end);
      const auto is_live = [=](int i) { return i >= from && i < to; };
      for_each_partial<kCount>(row, base, [&](int i, const float* lse, const float* out) {
        if (is_live(i)) batch.lses[i] = load_global(lse), batch.outs[i] = load_global<float4>(out);
      });
      __syncwarp();  // or the assembler moves each load down to its use, and waits for each in turn
      state.add(batch, is_live);
    };
    if (end - base <= 2 << way_bits_) {
      add_batch(Constant<2>{});
    } else {
#pragma unroll 1
      for (; base < end; base += kBatch << way_bits_) add_batch(Constant<kBatch>{});
    }
    return state;
  }

  DEVICE void finish(RowPlace place, State state, RowExtras extras) const {
    state.join_lanes(1 << column_bits());
    if (spans_warps()) state.join_warps();
    const Normaliser normaliser(state.running_max, state.sum);
    if (!writes_) return;
    RowWriter::final(args_, place, extras, normaliser.lse2, dim_ == 0).write([&](auto store) {
      store(dim_, scaled(state.out, normaliser.factor));
    });
  }

 private:
  // Of the columns that a warp holds.
  DEVICE int column_bits() const { return 5 - way_bits_ + (spans_warps() ? kWarpBits : 0); }

  const Args& args_;
  int way_bits_, way_, head_, kv_head_, dim_;
  bool writes_;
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
    int first = 0, end = 1;
    if (own < args.token_end) {
      // Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
      const int2 record = Scratch::records(args)[own];
      first = clamp(record.x, 0, args.split_limit);
      end = owned.hold(own) ? clamp(record.y, first, args.split_limit) : first;
    }
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, end - first != 1); lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const Row row = column.row(base + lane * gridDim.y);
      const State state =
          column.merge(row, __shfl_sync(kAllLanes, first, lane), __shfl_sync(kAllLanes, end, lane));
      column.finish(RowPlace::final(args, row), state, extras);
      if (column.spans_warps()) __syncthreads();
    }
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
  const int first = request * count, fetched = opaque(column.own_before(0, count));
  const float *lses[kBatch], *outs[kBatch];
  column.for_each_partial<kBatch>(
      row, first, [&](int i, const float* lse, const float* out) { lses[i] = lse, outs[i] = out; });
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
  const int live = column.own_before(first, record.y);
  State state;
  state.add(batch, [=](int i) { return i < live; });
  if (!owned.hold(row.token) || record.x != first || record.y > first + count) return false;
  if (record.y > first + 1) column.finish(place, state, extras);
  return true;
}

}  // namespace merge

KERNEL {
  using namespace merge;
  const int way_bits = 31 - __clz(args.merge_ways);
  if constexpr (kGuesses) {
    let_successor_launch_early(args);
    // Those of a lone request, or of each in a batch of equal ones.
    const int count = divide_small(args.split_limit, args.batch);
    const bool even =
        args.batch == 1 || (args.mode == kBalanced && count * args.batch == args.teams);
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
