// The results of a split kernel.
#pragma once

#include "hip/shared/results.h"
#include "hip/shared/schedule.h"

// Tells the merge which splits each query token has.
template <bool kSparse>
DEVICE void record_splits(const Args& args, const Schedule<kSparse>& schedule,
                          const Request& request, const Split& split) {
  if (!args.merges || block_x() != 0 || !split.first) return;
  const int2 record = {split.number, schedule.end_number(args, request, split)};
  NO_UNROLL for (int query = thread_id(); query < request.q_len; query += kThreads) {
    request.record<kSparse>(args, query, record.x, record.y,
                            [&](int i, int2 own) { store(record_address(args, i), own); });
  }
}

DEVICE RowWriter writer_for(const Args& args, const Split& split, const Row& row, int kv_head,
                            float lse2, bool leads) {
  return split.whole()
             ? RowWriter::final(args, row, RowExtras(args, row.head, kv_head), lse2, leads)
             : RowWriter::partial(args, row, split.number, lse2, leads);
}
