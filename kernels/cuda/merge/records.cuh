// Merges the tokens that have several splits, or none.
//
// The other ways add only zeros to a token whose splits are one batch, so each way can take another
// such token with no change in any bit.
#pragma once

#include "cuda/merge/column.cuh"

namespace merge {

DEVICE void merge_by_records(const Args& args, const Column& column) {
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

}  // namespace merge
