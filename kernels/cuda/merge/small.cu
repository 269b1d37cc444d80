// The merge of a call that has blocks for each token, all on the GPU at once.
//
// Its time is latency. So it finds every address while the split kernel runs, and then fetches the
// splits that a request is likely to have beside its record, not after it.
#include "cuda/merge/column.cuh"

namespace merge {

constexpr int kWayBits = XSPLIT_WAY_BITS;

// Those of a lone request, or of each in a batch of equal ones. 0 where there is no telling.
DEVICE int likely_splits(const Args& args) {
  const int count = args.batch == 1 ? args.split_limit : divide_small(args.even_teams, args.batch);
  const bool even =
      args.batch == 1 || (args.mode == kBalanced && count * args.batch == args.even_teams);
  return even && count <= kBatch << kWayBits && !args.pass_tokens ? count : 0;
}

}  // namespace merge

KERNEL(args) {
  using namespace merge;
  let_successor_launch_early(args);
  const Column column(args, kWayBits);
  const Row row = column.row(args.token_begin + blockIdx.y);
  const int count = likely_splits(args);
  const int first = count * min(divide_small(row.token, args.max_q_len), args.batch - 1);
  const int own_first = first + kBatch * column.way(), fetched = opaque(first + count - own_first);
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
  UNROLL for (int i = 0; i < kBatch; ++i) {
    if (i < fetched)
      batch.outs[i] = load_global<float4>(outs[i]), batch.lses[i] = load_global(lses[i]);
  }
  const RowExtras extras = column.extras();
  const Splits splits = Splits::of(args, record, OwnedTokens(args).hold(row.token));
  State state;
  state.add(batch, [=](int i) { return own_first + i < splits.end; });
  if (splits.end == splits.first + 1) return;
  if (splits.first != first || splits.end > first + count) state = column.add_all(row, splits);
  column.join_and_write(place, state, extras);
}
