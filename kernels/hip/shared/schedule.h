// The schedule, and which rows of its splits a block holds.
#pragma once

#include "common/schedule.h"

struct RowTile {
  int kv_head, first_row, live_rows;

  DEVICE RowTile(const Args& args, const Request& request)
      : kv_head(block_x() / args.row_tiles),
        first_row((block_x() - kv_head * args.row_tiles) * kRows),
        live_rows(min(kRows, request.q_len * args.group - first_row)) {}

  // Spare rows repeat the last live one, and are never written.
  DEVICE Row row(const Args& args, const Request& request, int r) const {
    return request.row(args, kv_head, first_row + min(r, live_rows - 1));
  }
};
