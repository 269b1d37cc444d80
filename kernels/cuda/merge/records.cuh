// Merges the tokens that have several splits, or none.
//
// The other ways add only zeros to a token whose splits are a few batches, so each group of that
// many ways can take another such token with no change in any bit.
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
    const auto fits = [&](int bits) {
      return splits.end - splits.base(args, kBatch << bits) <= kBatch << bits;
    };
    const bool apart = fits(column.warp_way_bits()) && splits.end - splits.first != 1;
    int own_bits = 0;
    UNROLL for (int bits = 0; bits < kMostGroupBits; ++bits) own_bits += !fits(bits);
    const int most_bits = warp_max(apart ? own_bits : 0);
    // First those of one batch, and then the others in groups for the largest.
    NO_UNROLL for (int bits = 0; bits <= most_bits; bits += max(1, most_bits)) {
      NO_UNROLL for (u32 lanes = __ballot_sync(kAllLanes, apart && !own_bits == !bits); lanes;) {
        u32 from_own = 0;
        NO_UNROLL for (int group = 0; group < column.ways() >> bits && lanes;
                       ++group, lanes &= lanes - 1) {
          if (group == column.way() >> bits) from_own = lanes;
        }
        const int lane = max(__ffs(from_own) - 1, 0);
        const Splits found = of_lane(lane);
        column.merge_apart(from_own, base + lane * gridDim.y, from_own ? found : Splits{}, bits,
                           extras);
      }
    }
    NO_UNROLL for (u32 lanes = __ballot_sync(kAllLanes, !fits(column.warp_way_bits())); lanes;
                   lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      column.merge_together(base + lane * gridDim.y, of_lane(lane), extras);
    }
  }
}

}  // namespace merge
