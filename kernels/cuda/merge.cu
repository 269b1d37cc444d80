// Merges the splits of every row, for all three operators.
//
// A column is four dims of one head. `merge_ways` lanes share a column's splits, each keeps a
// running softmax over its own, and shuffles join them. No barrier, counter or clean scratch.
#include "results.cuh"

namespace {

// Splits that a lane has in flight.
constexpr int kBatch = 8;

DEVICE bool has_owner(const Args& args, int token) {
  if (!args.cu_seqlens_q) return true;
  const bool int64 = args.flags & kCuSeqlensQInt64;
  return token >= load_index(args.cu_seqlens_q, 0, int64) &&
         token < load_index(args.cu_seqlens_q, args.batch, int64);
}

// A lane's view of scratch: split `base`, and every merge_ways-th after it.
struct Partials {
  const float* lse;
  const float* out;
  unsigned lse_step, out_step;

  DEVICE Partials(const Args& args, const Row& row, int dim, int base) {
    const long long index = Scratch::index(args, row, base);
    lse = Scratch::lse(args, index);
    out = Scratch::out(args, index) + dim;
    lse_step = args.merge_ways * args.split_slots * args.q_heads;
    out_step = lse_step * args.value_dim;
  }
};

template <int kCount>
struct Batch {
  float lses[kCount];
  float4 outs[kCount];

  // Entries from `begin` to `end`; the others are empty splits.
  DEVICE void load(const Partials& from, int begin, int end) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      lses[i] = -kInfinity, outs[i] = {};
      if (i >= begin && i < end) {
        lses[i] = from.lse[uint64_t{from.lse_step} * i];
        outs[i] = *reinterpret_cast<const float4*>(from.out + uint64_t{from.out_step} * i);
      }
    }
  }
};

struct State {
  float top = kLowest, sum = 0;
  float4 out = {};

  DEVICE void rebase(float new_top) {
    const float factor = fast_exp2(top - new_top);
    top = new_top;
    sum *= factor;
    out = scaled(out, factor);
  }

  // Adds the first `count` entries. An empty split changes no bit.
  template <int kCount>
  DEVICE void add(const Batch<kCount>& batch, int count) {
    float new_top = top;
#pragma unroll
    for (int i = 0; i < kCount; ++i) new_top = i < count ? fmaxf(new_top, batch.lses[i]) : new_top;
    rebase(new_top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i >= count) continue;
      const float weight = fast_exp2(batch.lses[i] - top);
      sum += weight;
      add_scaled(out, batch.outs[i], weight);
    }
  }

  DEVICE void join_ways(int warp_columns) {
    if (warp_columns == 32) return;
    float new_top = top;
#pragma unroll
    for (int reach = 16; reach > 0; reach /= 2) {
      if (reach >= warp_columns)
        new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, reach));
    }
    rebase(new_top);
#pragma unroll
    for (int reach = 16; reach > 0; reach /= 2) {
      if (reach < warp_columns) break;
      const auto add = [=](float& x) { x += __shfl_xor_sync(kAllLanes, x, reach); };
      add(sum), add(out.x), add(out.y), add(out.z), add(out.w);
    }
  }
};

class Column {
 public:
  DEVICE explicit Column(const Args& args)
      : args_(args), way_bits_(31 - __clz(args.merge_ways)), way_(lane_id() >> (5 - way_bits_)) {
    const int warp = (blockIdx.x * XSPLIT_THREADS + threadIdx.x) / 32;
    const unsigned column = warp * warp_columns() + (lane_id() & (warp_columns() - 1));
    const unsigned head_columns = args.value_dim / 4;
    const int head = column / head_columns;
    dim_ = (column - head * head_columns) * 4;
    writes_ = way_ == 0 && head < args.q_heads;
    head_ = min(head, args.q_heads - 1);
  }

  DEVICE Row row(int token) const {
    const int request = divide_small(token, args_.batch_tokens);
    return {token, head_, request, token - request * args_.batch_tokens};
  }

  DEVICE Partials partials(const Row& row, int base) const {
    return {args_, row, dim_, base + way_};
  }

  // How many of this lane's splits, from `base` on, lie before `end`.
  DEVICE int own_before(int base, int end) const {
    return (end - base - way_ + args_.merge_ways - 1) >> way_bits_;
  }

  DEVICE State merge(const Row& row, int first, int end) const {
    State state;
    // Splits at fixed positions keep their place in the sum when a window drops earlier ones.
    int base = args_.mode == kPositional ? first & -(kBatch << way_bits_) : first;
    const auto add_batch = [&](auto batch) {
      batch.load(partials(row, base), own_before(base, first), own_before(base, end));
      state.add(batch, kBatch);
    };
    if (end - base <= 2 << way_bits_) {
      add_batch(Batch<2>{});
    } else {
#pragma unroll 1
      for (; base < end; base += kBatch << way_bits_) add_batch(Batch<kBatch>{});
    }
    return state;
  }

  DEVICE void finish(const Row& row, State state, RowExtras extras) const {
    state.join_ways(warp_columns());
    const Normaliser normaliser(state.top, state.sum);
    if (!writes_) return;
    RowWriter::final(args_, row, extras, normaliser.lse2, dim_ == 0).write([&](auto store) {
      store(dim_, scaled(state.out, normaliser.factor));
    });
  }

 private:
  DEVICE int warp_columns() const { return 32 >> way_bits_; }

  const Args& args_;
  int way_bits_, way_, head_, dim_;
  bool writes_;
};

}  // namespace

KERNEL {
#if XSPLIT_EARLY
  let_successor_launch();
#endif
  const Column column(args);
  Row row = column.row(blockIdx.y);
  const int kv_head = row.head / args.group;
  const int2* records = Scratch::records(args);

  // A lone request's splits begin at 0, so they can be fetched beside its record and not after it.
  if (args.batch == 1 && gridDim.y == args.tokens && !args.cu_seqlens_q && !args.window &&
      !args.seq_starts && args.split_limit <= kBatch * args.merge_ways) {
    const Partials partials = column.partials(row, 0);
    const int possible = column.own_before(0, args.split_limit);
    wait_for_predecessor();
    let_successor_launch();
    const int end = records[row.token].y;
    Batch<kBatch> batch;
    batch.load(partials, 0, possible);
    const RowExtras extras(args, row.head, kv_head);
    State state;
    state.add(batch, column.own_before(0, end));
    if (end > 1) column.finish(row, state, extras);
    return;
  }

  wait_for_predecessor();
  let_successor_launch();
  int2 record = records[row.token];
  const RowExtras extras(args, row.head, kv_head);
  for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
    // Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
    const int first = clamp(record.x, 0, args.split_limit);
    const int end = has_owner(args, token) ? clamp(record.y, first, args.split_limit) : first;
    if (token + gridDim.y < args.tokens) record = records[token + gridDim.y];
    if (end - first == 1) continue;
    row = column.row(token);
    column.finish(row, column.merge(row, first, end), extras);
  }
}
