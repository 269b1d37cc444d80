// Merges the splits of every row, for all three operators.
//
// A column is four dims of one head. `merge_ways` lanes share a column's splits, each keeps an
// online softmax over its own, and shuffles join them. No barrier, counter or clean scratch.
#include "common/prefixes.h"
#include "hip/shared/results.h"

namespace merge {

// Splits that a lane has in flight.
constexpr int kBatch = 8;

struct State {
  float running_max = kLowest, sum = 0;
  float4 out = 0;

  DEVICE void rebase(float new_max) {
    const float factor = fast_exp2(running_max - new_max);
    running_max = new_max;
    sum *= factor;
    out *= factor;
  }

  // `fetch(i, lse, out)` reads one partial result, or -inf and zeros.
  template <class Fetch>
  DEVICE void add_batch(Fetch fetch) {
    float lses[kBatch], largest = running_max;
    float4 outs[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) fetch(i, lses[i], outs[i]);
    UNROLL for (float lse : lses) largest = max(largest, lse);
    rebase(largest);
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(lses[i] - largest);
      sum += weight;
      out = add_scaled(out, outs[i], weight);
    }
  }
};

DEVICE void read_partial(const Partial& from, bool live, int dim, float& lse, float4& out) {
  const float stored = load<float>(or_zeros(live, from.lse));
  lse = live ? stored : -kInfinity;
  out = load<float4>(or_zeros(live, from.out + 4 * dim));
}

DEVICE State merge_own_splits(const Args& args, const Row& row, int dim, int way, int first,
                              int end) {
  const int ways = args.merge_ways;
  // Fixed splits keep their place in the sum when a window drops earlier ones.
  const int origin = args.mode == kBalanced ? first : first & -(kBatch * ways);
  const u64 lse_step = 4ull * ways * u32(args.split_slots) * u32(args.q_heads);
  Partial next(args, row, origin + way);
  State state;
  NO_UNROLL for (int base = origin; base < end; base += kBatch * ways) {
    state.add_batch([&](int i, float& lse, float4& out) {
      read_partial(next, u32(base + i * ways + way - first) < u32(end - first), dim, lse, out);
      next.lse += lse_step, next.out += lse_step * u32(args.value_dim);
    });
  }
  return state;
}

DEVICE State merge_own_parts(const Args& args, const Row& row, int dim, int way) {
  const PartSlots slots(args, row.token, OwnedTokens(args).hold(row.token),
                        [&](int i) { return load_constant<int2>(record_address(args, i)); });
  State state;
  NO_UNROLL for (int base = 0; base < slots.count(); base += kBatch * args.merge_ways) {
    state.add_batch([&](int i, float& lse, float4& out) {
      const int slot = slots[base + i * args.merge_ways + way];
      read_partial({args, u64{u32(slot)} * u32(args.q_heads) + row.head}, slot >= 0, dim, lse, out);
    });
  }
  return state;
}

DEVICE void join_ways(State& state, int wave_columns) {
  float largest = state.running_max;
  for (int reach = wave_columns; reach < kLanes; reach *= 2) {
    largest = max(largest, shuffle_xor(largest, reach));
  }
  state.rebase(largest);
  for (int reach = wave_columns; reach < kLanes; reach *= 2) {
    state.sum += shuffle_xor(state.sum, reach);
    UNROLL for (int i = 0; i < 4; ++i) state.out[i] += shuffle_xor(state.out[i], reach);
  }
}

KERNEL {
  const Args& args = arguments();
  const bool grouped = has_groups(args);
  const u32 wave_columns = kLanes >> __builtin_ctz(args.merge_ways);
  const u32 way = lane_id() >> __builtin_ctz(wave_columns);
  const u32 column =
      (block_x() * kWaves + wave_id()) * wave_columns + (lane_id() & (wave_columns - 1));
  const u32 head_columns = args.value_dim / 4, dim = column % head_columns * 4;
  const bool writes = way == 0 && column < args.q_heads * head_columns;
  const int head = min<u32>(column / head_columns, args.q_heads - 1);
  const RowExtras extras(args, head, u32(head) / args.group);

  for (u32 token = args.token_begin + block_y(); token < u32(args.token_end); token += blocks_y()) {
    // Bad query bounds can leave a record unwritten, and it must not lead out of scratch.
    const auto record = load_constant<int2>(record_address(args, token));
    const int first = clamp(record.x, 0, args.split_limit);
    const int end =
        OwnedTokens(args).hold(token) ? clamp(record.y, first, args.split_limit) : first;
    if (end - first == 1 && !grouped) continue;
    const Row row{int(token), head, int(token / args.batch_tokens), int(token % args.batch_tokens)};
    State state = grouped ? merge_own_parts(args, row, dim, way)
                          : merge_own_splits(args, row, dim, way, first, end);
    join_ways(state, wave_columns);
    if (!writes) continue;
    const Normaliser normaliser(state.running_max, state.sum);
    const RowWriter writer = RowWriter::final(args, row, extras, normaliser.lse2, dim == 0);
    const float4 out = state.out * normaliser.factor;
    if (args.flags & kQBfloat16) {
      writer.store_final<Element::kBfloat16>(dim, out);
    } else {
      writer.store_final<Element::kFloat16>(dim, out);
    }
  }
}

}  // namespace merge
