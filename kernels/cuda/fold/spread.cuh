// The splits of a call whose tiles were spread, for the kernel that adds them up.
#pragma once

#include "cuda/shared/split_results.cuh"

namespace fold {

struct SpreadSplit {
  Request request;
  Split split;
  int place;  // of its request's first tile

  // The tiles of other splits that lie between this one's main and extra tiles on the line.
  DEVICE int skipped() const {
    return request.main_tiles() - split.first_tile - split.main_tiles + split.first_extra_tile;
  }

  DEVICE int place_of(int tile) const {
    return place + split.first_tile + tile + (tile < split.main_tiles ? 0 : skipped());
  }
};

// Calls `visit(SpreadSplit)` for the block's share of the splits, if tiles were spread. `visit`
// must wait for the predecessor, since lists without lengths need no read before it.
template <bool kSparse, class Visit>
DEVICE void for_each_spread_split(const Args& args, Visit visit) {
  const bool reads = reads_lengths<kSparse>(args);
  if (reads) wait_for_predecessor();
  // Not live where the request has no such split.
  const auto find = [&](int item, bool& live) {
    const int number = divide_small(item, args.batch), index = item - number * args.batch;
    const Request request = Request::load<kSparse>(args, index);
    const int place = reads ? Scratch::places(args)[index] : index * request.cost();
    const FixedSplits splits(args, request);
    live = Passes(args, request).any() && place >= 0 && number < splits.end;
    const int2 from = splits.tiles_before(number), to = splits.tiles_before(number + 1);
    const Split split = {number, number == 0,  number == splits.end - 1,
                         false,  from.x,       to.x - from.x,
                         from.y, to.y - from.y};
    return SpreadSplit{request, split, place};
  };
  // Most requests have few of the splits that they might, so each lane looks at another.
  const int items = args.batch * args.split_limit;
#pragma unroll 1
  for (int base = blockIdx.y; base < items; base += 32 * gridDim.y) {
    const int own = base + lane_id() * gridDim.y;
    bool live = false;
    if (own < items) find(own, live);
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, live); lanes; lanes &= lanes - 1)
      visit(find(base + (__ffs(lanes) - 1) * gridDim.y, live));
  }
  wait_for_predecessor();
}

}  // namespace fold
