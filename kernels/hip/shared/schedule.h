// Finds a block's splits from the live lengths. xsplit/_schedule.py is the definition.
// Each wave computes the schedule for itself, so no barrier is needed.
#pragma once

#include "hip/shared/operands.h"

constexpr int kTile = XSPLIT_TILE;
constexpr int kRows = XSPLIT_ROWS;
constexpr bool kSparse = XSPLIT_SPARSE;

// One index list of a sparse row.
struct List {
  i64 origin;
  int length;

  DEVICE static List load(int row, const char* lengths, bool lengths_int64, const char* indptr,
                          bool indptr_int64, i64 stride, int width, int most) {
    if (!indptr) {
      return {row * stride, lengths ? load_clamped(lengths, row, lengths_int64, most) : most};
    }
    const int begin = load_clamped(indptr, row, indptr_int64, width);
    return {begin, clamp(load_clamped(indptr, row + 1, indptr_int64, width) - begin, 0, most)};
  }
};

struct Request {
  int index = 0, first_token = 0, q_len = 0;
  int begin = 0, end = 0, extra = 0;  // the keys that some query sees, and the extra list's length
  i64 origin = 0, extra_origin = 0;   // its first entry in each index list

  DEVICE static Request load(const Args& args, int index) {
    const int flags = args.flags;
    if constexpr (kSparse) {
      const List main =
          List::load(index, args.main_lengths, flags & kMainLengthsInt64, args.main_indptr,
                     flags & kMainIndptrInt64, args.main_stride, args.main_width, args.max_keys);
      const List extra = List::load(index, args.extra_lengths, flags & kExtraLengthsInt64,
                                    args.extra_indptr, flags & kExtraIndptrInt64, args.extra_stride,
                                    args.extra_width, args.max_extra_keys);
      return {index, index, 1, 0, main.length, extra.length, main.origin, extra.origin};
    }
    Request r{index, index * args.max_q_len, args.max_q_len};
    r.end = load_clamped(args.seq_lens, index, flags & kSeqLensInt64, args.max_keys);
    if (args.cu_seqlens_q) {
      const bool int64 = flags & kCuSeqlensQInt64;
      r.first_token = load_clamped(args.cu_seqlens_q, index, int64, args.tokens);
      const int next = load_clamped(args.cu_seqlens_q, index + 1, int64, args.tokens);
      r.q_len = clamp(next - r.first_token, 0, args.max_q_len);
    }
    if (args.seq_starts) {
      const i64 start = flags & kSeqStartsInt64 ? load_constant<i64>(args.seq_starts + 8ll * index)
                                                : load_index(args.seq_starts, index, false);
      r.begin = min<i64>(max<i64>(start, 0), r.end);
    }
    if (args.window) r.begin = max(r.begin, r.end - r.q_len + 1 - args.window);
    if (r.q_len == 0 || r.begin >= r.end) r.begin = r.end = 0;
    return r;
  }

  DEVICE int first_tile() const { return static_cast<u32>(begin) / kTile; }
  DEVICE int main_tiles() const { return ceil_div(end, kTile) - first_tile(); }
  DEVICE int extra_tiles() const { return ceil_div(extra, kTile); }
  DEVICE int cost() const { return max(1, main_tiles() + extra_tiles()); }
};

// Which rows of a request this block holds.
struct RowTile {
  int kv_head, first_row, live_rows;

  DEVICE RowTile(const Args& args, const Request& request)
      : kv_head(block_x() / args.row_tiles),
        first_row((block_x() - kv_head * args.row_tiles) * kRows),
        live_rows(min(kRows, request.q_len * args.group - first_row)) {}

  // Spare rows repeat the last live one, and are never written.
  DEVICE Row row(const Args& args, const Request& request, int r) const {
    const u32 number = first_row + min(r, live_rows - 1);
    const int query = number / args.group, token = request.first_token + query;
    const int head = (kv_head - query) * args.group + number;
    return args.cu_seqlens_q ? Row{token, head, token, 0} : Row{token, head, request.index, query};
  }
};

struct Split {
  int number;
  bool first, last;  // among the splits of its request
  int first_tile = 0, main_tiles = 0, first_extra_tile = 0, extra_tiles = 0;
  int end_number = 0;  // of a first split: one past the number of its request's last

  DEVICE int tiles() const { return main_tiles + extra_tiles; }
  DEVICE bool whole() const { return first && last; }
};

// Where the splits of a request fall under the rules that do not look at the batch.
class FixedSplits {
 public:
  int first = 0, end;

  DEVICE FixedSplits(const Args& args, const Request& request) : args_(args), request_(request) {
    if (args.mode == kPositional) {
      const int tiles = max(request.first_tile() + request.main_tiles(), request.extra_tiles());
      first = chunk_at(request.first_tile());
      end = chunk_at(max(tiles - 1, 0)) + 1;
      return;
    }
    const int keys = request.extra ? request.main_tiles() * kTile + request.extra
                                   : request.end - request.first_tile() * kTile;
    int step = 0;
    NO_UNROLL while (keys > args.step_keys[step]) step += 1;
    chunk_ = max(args.min_tiles, ceil_div(request.cost(), args.step_splits[step]));
    end = ceil_div(request.cost(), chunk_);
  }

  // How many tiles of the main and the extra run come before a split.
  DEVICE int2 tiles_before(u32 number) const {
    const int main = request_.main_tiles(), extra = request_.extra_tiles();
    if (number >= static_cast<u32>(end)) return {main, extra};
    if (args_.mode == kChunked) {
      const int tile = number * chunk_;
      return {min(tile, main), max(tile - main, 0)};
    }
    const u32 per_level = args_.level_chunks, level = number / per_level;
    const int tile = (((number % per_level + per_level) << level) - per_level) * args_.min_tiles;
    return {clamp(tile - request_.first_tile(), 0, main), min(tile, extra)};
  }

  // The first split that begins at or after a tile of the request.
  DEVICE int first_at_or_after(int target) const {
    int number = first;
    NO_UNROLL for (int base = first; base < end && number == base; base += kLanes) {
      const int2 before = tiles_before(base + lane_id());
      number += __builtin_popcountll(ballot(before.x + before.y < target));
    }
    return number;
  }

 private:
  DEVICE int chunk_at(u32 tile) const {
    const u32 per_level = args_.level_chunks, widths = tile / args_.min_tiles + per_level;
    const int level = 31 - __builtin_clz(widths / per_level);
    return min<int>((level - 1) * per_level + (widths >> level), args_.step_splits[0] - 1);
  }

  const Args& args_;
  const Request& request_;
  int chunk_ = 0;
};

class Schedule {
 public:
  DEVICE explicit Schedule(const Args& args) {
    if (args.split_limit == 1 && args.teams == args.batch) {
      // Nothing is split, so the hardware's own dealing of blocks balances best.
      request_ = block_y();
      share_ = 1;
      return;
    }
    int first_ends = 0;
    NO_UNROLL for (int base = (args.batch - 1) & -kLanes; base >= 0; base -= kLanes) {
      first_ends = running_costs(args, base);
      total_ += from_lane(first_ends, kLanes - 1);
    }
    teams_ = live_teams(args);
    if (block_y() >= teams_) return;
    begin_ = divide(block_y() * total_, teams_);
    share_ = divide((block_y() + 1) * total_, teams_) - begin_;
    find_request(args, first_ends);
  }

  // Moves to the block's next split, if it has one.
  DEVICE bool next(const Args& args, Request& request, Split& split) {
    while (offset_ < share_) {
      request = Request::load(args, request_);
      int2 from, to;
      const bool found = args.mode == kBalanced ? cut_share(request, split, from, to)
                                                : take_fixed(args, request, split, from, to);
      if (!found) continue;
      split.first_tile = request.first_tile() + from.x;
      split.main_tiles = to.x - from.x;
      split.first_extra_tile = from.y;
      split.extra_tiles = kSparse ? to.y - from.y : 0;
      return true;
    }
    return false;
  }

 private:
  // Lane i gets the cost of requests `base` to `base` + i.
  DEVICE static int running_costs(const Args& args, int base) {
    const int index = base + lane_id();
    const int cost = Request::load(args, min(index, args.batch - 1)).cost();
    return prefix_sum(index < args.batch ? cost : 0);
  }

  DEVICE u32 live_teams(const Args& args) const {
    const u64 batch = args.batch, teams = min<u64>(args.teams, total_);
    if (args.mode != kBalanced) return teams;
    return min(teams, batch * max<u64>(1, divide(total_, batch * args.min_tiles)));
  }

  // Finds the request in which the share begins, a wave of requests at a time.
  DEVICE void find_request(const Args& args, int ends) {
    u64 position = begin_;
    for (u32 sum; position >= (sum = from_lane(ends, kLanes - 1));) {
      position -= sum;
      request_ += kLanes;
      ends = running_costs(args, request_);
    }
    const int lane = __builtin_ctzll(ballot(ends > static_cast<int>(position)));
    request_ += lane;
    offset_ = (lane ? from_lane(ends, lane - 1) : 0) - static_cast<int>(position);
  }

  DEVICE void leave(const Request& request) {
    offset_ += request.cost();
    ++request_;
    number_ = -1;
  }

  DEVICE bool cut_share(const Request& request, Split& split, int2& from, int2& to) {
    const int main = request.main_tiles(), tiles = main + request.extra_tiles();
    const int begin = max<i64>(-offset_, 0), end = min<i64>(share_ - offset_, tiles);
    from = {min(begin, main), max(begin - main, 0)};
    to = {min(end, main), max(end - main, 0)};
    split = {static_cast<int>(block_y()), begin == 0, end == tiles};
    leave(request);
    const bool continues = split.first && !split.last && block_x() == 0;
    split.end_number =
        1 + (continues ? divide((begin_ + offset_) * teams_ - 1, total_) : block_y());
    return true;
  }

  DEVICE bool take_fixed(const Args& args, const Request& request, Split& split, int2& from,
                         int2& to) {
    const FixedSplits splits(args, request);
    if (number_ < 0) number_ = offset_ < 0 ? splits.first_at_or_after(-offset_) : splits.first;
    split = {number_, number_ == splits.first, number_ == splits.end - 1};
    split.end_number = splits.end;
    from = splits.tiles_before(number_);
    to = splits.tiles_before(++number_);
    const bool found = split.number < splits.end && offset_ + from.x + from.y < share_;
    if (number_ >= splits.end || offset_ + to.x + to.y >= share_) leave(request);
    return found;
  }

  u64 total_ = 0, begin_ = 0;  // the tiles of all requests, and those before this team's share
  i64 share_ = 0;              // tiles in this team's share
  i64 offset_ = 0;             // where the current request begins, from the start of the share
  u32 teams_ = 0;
  int request_ = 0;
  int number_ = -1;  // the current request's next split
};
