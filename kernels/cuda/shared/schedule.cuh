// The schedule, and which rows of its splits a block holds.
#pragma once

#include "common/schedule.h"

struct RowTile {
  int kv_head, first_row;

  DEVICE RowTile(int kv_head, int first_row) : kv_head(kv_head), first_row(first_row) {}
  DEVICE explicit RowTile(const Args& args)
      : kv_head(blockIdx.x / args.row_tiles),
        first_row((blockIdx.x - kv_head * args.row_tiles) * kRows) {}

  DEVICE int live_rows(const Args& args, const Request& request) const {
    return min(kRows, request.q_len * args.group - first_row);
  }

  DEVICE Row row(const Args& args, const Request& request, int r) const {
    return request.row(args, kv_head, first_row + r);
  }
};
