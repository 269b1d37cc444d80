// Merges the splits of every row, for all three operators.
#include "cuda/merge/records.cuh"

KERNEL(args) {
  const merge::Column column(args, merge::way_bits(args));
  wait_for_predecessor();
  let_successor_launch();
  merge::merge_by_records(args, column);
}
