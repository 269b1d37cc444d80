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

DEVICE RowWriter writer_for(const Args& args, const Split& split, const Row& row, RowExtras extras,
                            float lse2, bool leads) {
  return split.whole() ? RowWriter::final(args, RowPlace(args, row, leads), extras, lse2)
                       : RowWriter::partial(args, row, split.number, lse2, leads);
}
