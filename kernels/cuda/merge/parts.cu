// The merge of a call with prefixes.
#include "cuda/merge/records.cuh"

KERNEL(args) {
  using namespace merge;
  const Column column(args, way_bits(args));
  // The prefixes are an input, for which the kernel of the groups has waited: see overlap.cuh.
  const bool in_parts = has_groups(args);
  wait_for_predecessor();
  let_successor_launch();
  if (!in_parts) return merge_by_records(args, column);
  const RowExtras extras = column.extras();
  const OwnedTokens owned(args);
  const auto record = [&](int i) { return Scratch::records(args)[i]; };
  NO_UNROLL for (int token = blockIdx.y; token < args.tokens; token += gridDim.y) {
    column.merge_parts(token, PartSlots(args, token, owned.hold(token), record), extras);
  }
}
