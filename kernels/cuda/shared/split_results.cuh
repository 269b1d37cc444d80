// The results of a split kernel.
#pragma once

#include "cuda/shared/results.cuh"
#include "cuda/shared/schedule.cuh"

// Tells the merge which splits each query token has. One warp of a block calls it.
template <bool kSparse>
DEVICE void record_splits(const Args& args, const Schedule<kSparse>& schedule,
                          const Request& request, const Split& split) {
  if (!args.merges || blockIdx.x != 0 || !split.first) return;
  const bool spread = kFolds && split.spread;
  const int2 record = spread ? int2{0, FixedSplits(args, request).end}
                             : int2{split.number, schedule.end_number(args, request, split)};
#pragma unroll 1
  for (int query = lane_id(); query < request.q_len; query += 32) {
    request.record<kSparse>(args, query, record.x, record.y,
                            [&](int i, int2 own) { Scratch::records(args)[i] = own; });
  }
  if (kFolds && args.spread_limit && lane_id() == 0)
    Scratch::places(args)[request.index] = spread ? split.number : -1;
}

// All that a row's result needs but its values, to be found while keys are on their way.
struct RowOutlet {
  RowPlace place;
  RowExtras extras;

  DEVICE RowOutlet(RowPlace place, RowExtras extras) : place(place), extras(extras) {}
  DEVICE RowOutlet(const Args& args, const Split& split, const Row& row, int kv_head)
      : place(place_of(args, split, row)), extras(args, row.head, kv_head) {}

  DEVICE static RowPlace place_of(const Args& args, const Split& split, const Row& row) {
    return split.whole() ? RowPlace::final(args, row) : RowPlace::partial(args, row, split.number);
  }

  DEVICE RowWriter writer(const Args& args, const Split& split, float lse2, bool leads) const {
    return split.whole() ? RowWriter::final(args, place, extras, lse2, leads)
                         : RowWriter::partial(place, lse2, leads);
  }
};
