// Finds a block's splits from the live lengths. xsplit/_schedule.py is the definition.
// Each warp computes the schedule for itself, so no barrier is needed.
#pragma once

#include "cuda/shared/operands.cuh"

constexpr int kTile = XSPLIT_TILE;
constexpr int kRows = XSPLIT_ROWS;
constexpr int kGap = XSPLIT_GAP;
constexpr bool kFolds = XSPLIT_SPREAD_BYTES > 0;

// One index list of a sparse row.
struct List {
  long long origin;
  int length;

  DEVICE static List load(int row, const char* lengths, bool lengths_int64, const char* indptr,
                          bool indptr_int64, long long stride, int width, int most) {
    if (!indptr)
      return {row * stride, lengths ? load_clamped(lengths, row, lengths_int64, most) : most};
    const int begin = load_clamped(indptr, row, indptr_int64, width);
    return {begin, clamp(load_clamped(indptr, row + 1, indptr_int64, width) - begin, 0, most)};
  }
};

struct Request {
  int index, first_token, q_len;
  int begin, end, extra;  // the keys that some query sees, and the length of the extra list
  long long origin, extra_origin;  // its first entry in each index list

  template <bool kSparse>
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
      const bool int64 = flags & kSeqStartsInt64;
      const WideIndex start = WideIndex::load(args.seq_starts, index, int64);
      r.begin = start.is_below(r.end)                  ? start.low
                : (int64 ? start.high : start.low) < 0 ? 0
                                                       : r.end;
    }
    if (args.window) r.begin = max(r.begin, r.end - r.q_len + 1 - args.window);
    if (r.q_len == 0 || r.begin >= r.end) r.begin = r.end = 0;
    return r;
  }

  DEVICE int first_tile() const { return static_cast<unsigned>(begin) / kTile; }
  DEVICE int main_tiles() const { return ceil_div(end, kTile) - first_tile(); }
  DEVICE int extra_tiles() const { return ceil_div(extra, kTile); }
  DEVICE int cost() const { return max(1, main_tiles() + extra_tiles()); }
};

// Lists without lengths are scheduled from the arguments alone, while the predecessor runs.
template <bool kSparse>
DEVICE bool reads_lengths(const Args& args) {
  return !kSparse || args.main_lengths || args.main_indptr || args.extra_lengths ||
         args.extra_indptr;
}

// Which rows of a request this block holds.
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
    const int query = static_cast<unsigned>(first_row + r) / args.group;
    const int head = (kv_head - query) * args.group + first_row + r;
    const int token = request.first_token + query;
    return args.cu_seqlens_q ? Row{token, head, token, 0} : Row{token, head, request.index, query};
  }
};

struct Split {
  int number;
  bool first, last;  // among the splits of its request
  bool spread;       // it is only a run of tiles, and `number` the place of the first on the line
  int first_tile, main_tiles, first_extra_tile, extra_tiles;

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
    int most = args.step_splits[0];
    if (keys > args.step_keys[0]) {
#pragma unroll
      for (int i = 1; i < kMaxSteps; ++i)
        most = keys > args.step_keys[i - 1] ? args.step_splits[i] : most;
    }
    chunk_ = max(args.min_tiles, divide_small(request.cost() - 1, most) + 1);
    end = divide_small(request.cost() - 1, chunk_) + 1;
  }

  // How many tiles of the main and the extra run come before a split.
  DEVICE int2 tiles_before(int number) const {
    const int main = request_.main_tiles(), extra = request_.extra_tiles();
    if (number >= end) return {main, extra};
    if (args_.mode == kChunked) return {min(number * chunk_, main), max(number * chunk_ - main, 0)};
    const int per_level = args_.level_chunks, level = divide_small(number, per_level);
    const int tile = (((number - (level - 1) * per_level) << level) - per_level) * args_.min_tiles;
    return {clamp(tile - request_.first_tile(), 0, main), min(tile, extra)};
  }

  DEVICE int position(int number) const {
    const int2 before = tiles_before(number);
    return before.x + before.y;
  }

  DEVICE int first_at_or_after(int target) const {
    int number = first;
#pragma unroll 1
    for (int base = first; base < end && number == base; base += 32) {
      number += __popc(__ballot_sync(kAllLanes, position(base + lane_id()) < target));
    }
    return number;
  }

 private:
  DEVICE int chunk_at(int tile) const {
    const int per_level = args_.level_chunks;
    const int widths = divide_small(tile, args_.min_tiles) + per_level;
    const int level = 31 - __clz(divide_small(widths, per_level));
    return min((level - 1) * per_level + (widths >> level), args_.step_splits[0] - 1);
  }

  const Args& args_;
  const Request& request_;
  int chunk_ = 0;
};

template <bool kSparse>
class Schedule {
 public:
  DEVICE explicit Schedule(const Args& args) {
    if (args.split_limit == 1 && args.teams == args.batch && !(kFolds && args.spread_limit)) {
      // Nothing is split, so the hardware's own dealing of blocks balances best.
      request_ = blockIdx.y;
      share_ = 1;
      return;
    }
    if (args.batch == 1) {
      // The same arithmetic as below, without the search and within 32 bits.
      const int cost = Request::load<kSparse>(args, 0).cost(), team = blockIdx.y;
      if (cost * static_cast<uint64_t>(args.teams) < kSmall) {
        const int least = args.mode == kBalanced ? args.min_tiles : 1;
        const int teams = clamp(divide_small(cost, least), 1, args.teams);
        const int begin = divide_small(team * cost, teams);
        total_ = cost, teams_ = teams;
        if (team < teams) offset_ = -begin, share_ = divide_small((team + 1) * cost, teams) - begin;
        return;
      }
    }
    const int first_costs = cost_or_zero(args, lane_id());
    uint64_t own = first_costs;
#pragma unroll 4
    for (int base = 32; base < args.batch; base += 32) own += cost_or_zero(args, base + lane_id());
    total_ = (uint64_t{__reduce_add_sync(kAllLanes, static_cast<unsigned>(own >> 24))} << 24) +
             __reduce_add_sync(kAllLanes, static_cast<unsigned>(own) & 0xffffff);
    teams_ = live_teams(args);
    if (blockIdx.y >= teams_) return;
    const uint64_t batch = static_cast<unsigned>(args.batch);
    const bool ragged = total_ != batch * __shfl_sync(kAllLanes, first_costs, 0);
    if (ragged && !spreads(args) && total_ >= kGapsInAShare * kGap * teams_)
      gap_ = kGap, total_ += kGap * batch;
    // Odd lanes take the share's end, so that the two divisions cost the time of one.
    const uint64_t border = share_begin(blockIdx.y + lane_id() % 2);
    const uint64_t begin = __shfl_sync(kAllLanes, border, 0);
    share_ = __shfl_sync(kAllLanes, border, 1) - begin;
    find_request(args, begin, first_costs);
  }

  // Moves to the block's next split, if it has one.
  DEVICE bool next(const Args& args, Request& request, Split& split) {
    while (offset_ < share_) {
      request = Request::load<kSparse>(args, request_);
      int2 from, to;
      const bool found = (kFolds ? spreads(args) : args.mode == kBalanced)
                             ? cut_share(request, split, from, to)
                             : take_fixed(args, request, split, from, to);
      if (!found) continue;
      split.first_tile = request.first_tile() + from.x;
      split.main_tiles = to.x - from.x;
      split.first_extra_tile = from.y;
      split.extra_tiles = to.y - from.y;
      return true;
    }
    return false;
  }

  // One past the last split number of the request that next() has just begun.
  DEVICE int end_number(const Args& args, const Request& request, const Split& split) const {
    if (split.last) return split.number + 1;
    if (kFolds || args.mode != kBalanced) return FixedSplits(args, request).end;
    return divide((share_begin(blockIdx.y) + offset_ - gap_) * teams_ - 1, total_) + 1;
  }

 private:
  // The total is 0 where the line was never summed, and that is not spread.
  DEVICE bool spreads(const Args& args) const {
    return kFolds && total_ - 1 < static_cast<unsigned>(args.spread_limit);
  }

  DEVICE uint64_t share_begin(unsigned team) const { return divide(team * total_, teams_); }

  DEVICE static int cost_or_zero(const Args& args, int index) {
    const int cost = Request::load<kSparse>(args, min(index, args.batch - 1)).cost();
    return index < args.batch ? cost : 0;
  }

  DEVICE unsigned live_teams(const Args& args) const {
    const unsigned batch = args.batch, teams = min(static_cast<uint64_t>(args.teams), total_);
    if (args.mode != kBalanced) return teams;
    const uint64_t per_request =
        divide(total_, uint64_t{batch} * static_cast<unsigned>(args.min_tiles));
    return min(uint64_t{teams}, batch * max(uint64_t{1}, per_request));
  }

  // Finds the request that holds a position of the line, 32 requests at a time.
  DEVICE void find_request(const Args& args, uint64_t position, int costs) {
    // Lanes past the batch gain a gap too, but no position lies that far.
    costs += gap_;
    for (unsigned sum; position >= (sum = __reduce_add_sync(kAllLanes, costs));) {
      position -= sum;
      request_ += 32;
      costs = cost_or_zero(args, request_ + lane_id()) + gap_;
    }
    int ends = costs;
#pragma unroll 1
    for (int reach = 1; reach < min(32, args.batch); reach *= 2) {
      const int below = __shfl_up_sync(kAllLanes, ends, reach);
      if (lane_id() >= reach) ends += below;
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, ends > static_cast<int>(position))) - 1;
    request_ += lane;
    offset_ = __shfl_sync(kAllLanes, ends - costs, lane) + gap_ - static_cast<int>(position);
  }

  DEVICE void leave(const Request& request) {
    offset_ += request.cost() + gap_;
    ++request_;
    number_ = -1;
  }

  DEVICE bool cut_share(const Request& request, Split& split, int2& from, int2& to) {
    const int main = request.main_tiles(), tiles = main + request.extra_tiles();
    const int begin = max(-offset_, 0ll),
              end = min(share_ - offset_, static_cast<long long>(tiles));
    from = {min(begin, main), max(begin - main, 0)};
    to = {min(end, main), max(end - main, 0)};
    split = {static_cast<int>(blockIdx.y), begin == 0, end == tiles, kFolds};
    if (kFolds) split.number = share_begin(blockIdx.y) + offset_ + begin;
    leave(request);
    return true;
  }

  DEVICE bool take_fixed(const Args& args, const Request& request, Split& split, int2& from,
                         int2& to) {
    const FixedSplits splits(args, request);
    if (number_ < 0) number_ = offset_ < 0 ? splits.first_at_or_after(-offset_) : splits.first;
    split = {number_, number_ == splits.first, number_ == splits.end - 1};
    from = splits.tiles_before(number_);
    to = splits.tiles_before(++number_);
    const bool found = split.number < splits.end && offset_ + from.x + from.y < share_;
    if (number_ >= splits.end || offset_ + to.x + to.y >= share_) leave(request);
    return found;
  }

  uint64_t total_ = 0;
  long long share_ = 0;   // tiles in this team's share
  long long offset_ = 0;  // where the current request begins, from the start of the share
  unsigned teams_ = 0;
  int gap_ = 0, request_ = 0;
  int number_ = -1;  // the current request's next split
};
