// The results of a split kernel.
#pragma once

#include "results.cuh"
#include "schedule.cuh"

// Tells the merge which splits each query token has. One warp of a block calls it.
template <bool kSparse>
DEVICE void record_splits(const Args& args, const Schedule<kSparse>& schedule,
                          const Request& request, const Split& split) {
  if (!args.merges || blockIdx.x != 0 || !split.first) return;
  const int2 record = {split.number, schedule.end_number(args, request, split)};
#pragma unroll 1
  for (int query = lane_id(); query < request.q_len; query += 32) {
    Scratch::records(args)[request.first_token + query] = record;
  }
}

// All that a row's result needs but its values, so that it can be found while keys are on their
// way.
struct RowOutlet {
  RowPlace place;
  RowExtras extras;

  DEVICE RowOutlet(const Args& args, const Split& split, const Row& row, int kv_head)
      : place(split.whole() ? RowPlace::final(args, row)
                            : RowPlace::partial(args, row, split.number)),
        extras(args, row.head, kv_head) {}

  DEVICE RowWriter writer(const Args& args, const Split& split, float lse2, bool leads) const {
    return split.whole() ? RowWriter::final(args, place, extras, lse2, leads)
                         : RowWriter::partial(place, lse2, leads);
  }
};
