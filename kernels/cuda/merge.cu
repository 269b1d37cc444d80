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

struct State {
  float top = kLowest, sum = 0;
  float4 out = {};

  DEVICE void rebase(float new_top) {
    const float factor = fast_exp2(top - new_top);
    top = new_top;
    sum *= factor;
    out = scaled(out, factor);
  }
};

DEVICE State merge_own_splits(const Args& args, const Row& row, int dim, int way, int first,
                              int end) {
  const Scratch scratch(args);
  const int ways = args.merge_ways;
  // Splits at fixed positions keep their place in the sum when a window drops earlier ones.
  const int origin = args.mode == kPositional ? first & -(kBatch * ways) : first;
  State state;
  for (int base = origin + way; base < end; base += kBatch * ways) {
    float lses[kBatch], top = state.top;
    float4 outs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = base + i * ways;
      const long long index = Scratch::index(args, row, split);
      const bool live = split >= first && split < end;
      lses[i] = live ? scratch.lses[index] : -kInfinity;
      outs[i] = live ? *reinterpret_cast<float4*>(scratch.outs + index * args.value_dim + dim)
                     : float4{};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) top = fmaxf(top, lses[i]);
    state.rebase(top);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(lses[i] - top);
      state.sum += weight;
      add_scaled(state.out, outs[i], weight);
    }
  }
  return state;
}

DEVICE void join_ways(State& state, int warp_columns) {
  float top = state.top;
  for (int reach = warp_columns; reach < 32; reach *= 2) {
    top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, reach));
  }
  state.rebase(top);
  for (int reach = warp_columns; reach < 32; reach *= 2) {
    const auto add = [=](float& x) { x += __shfl_xor_sync(kAllLanes, x, reach); };
    add(state.sum), add(state.out.x), add(state.out.y), add(state.out.z), add(state.out.w);
  }
}

}  // namespace

KERNEL {
  const int warp_columns = 32 / args.merge_ways, way = lane_id() / warp_columns;
  const int warp = (blockIdx.x * XSPLIT_THREADS + threadIdx.x) / 32;
  const int column = warp * warp_columns + lane_id() % warp_columns;
  const int head_columns = args.value_dim / 4, dim = column % head_columns * 4;
  const bool writes = way == 0 && column < args.q_heads * head_columns;
  const int head = min(column / head_columns, args.q_heads - 1), kv_head = head / args.group;
  const auto row_of = [&](int token) {
    return Row{token, head, token / args.batch_tokens, token % args.batch_tokens};
  };
  Row row = row_of(blockIdx.y);

#if XSPLIT_EARLY & 2
  let_successor_launch();
  wait_for_predecessor();
#else
  wait_for_predecessor();
  let_successor_launch();
#endif
  int2 record = Scratch(args).records[row.token];
  const RowExtras extras(args, head, kv_head);
  while (row.token < args.tokens) {
    // Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
    const int first = clamp(record.x, 0, args.split_limit);
    const int end = has_owner(args, row.token) ? clamp(record.y, first, args.split_limit) : first;
    const int next = row.token + gridDim.y;
    if (next < args.tokens) record = Scratch(args).records[next];
    if (end - first != 1) {
      State state = merge_own_splits(args, row, dim, way, first, end);
      join_ways(state, warp_columns);
      const Normaliser normaliser(state.top, state.sum);
      if (writes) {
        RowWriter::final(args, row, extras, normaliser.lse2, dim == 0)
            .store(dim, scaled(state.out, normaliser.factor));
      }
    }
    if (next >= args.tokens) break;
    row = row_of(next);
  }
}
