// Finds a block's splits from the live lengths: stream-K over the key tiles of the whole batch.
// xsplit/_planning/schedule.py is the definition. Each warp computes it for itself, with no
// barrier.
#pragma once

#include "common/splits.h"

// Sums across a warp. Those of 64 bits take two of the vendor's, which cannot carry.
constexpr int kLowBits = 24, kLowMask = (1 << kLowBits) - 1;

DEVICE u64 warp_sum(u64 value) {
  return (u64{warp_sum(u32(value >> kLowBits))} << kLowBits) + warp_sum(u32(value) & kLowMask);
}

DEVICE u64 prefix_sum(u64 value, int lanes) {
  return (u64{prefix_sum(u32(value >> kLowBits), lanes)} << kLowBits) +
         prefix_sum(u32(value) & kLowMask, lanes);
}

DEVICE u64 from_lane(u64 value, int lane) {
  return u64{from_lane(u32(value >> 32), lane)} << 32 | from_lane(u32(value), lane);
}

// Tiles on the line, and a distance along it. Only the general form takes a long line.
template <Form kOf>
struct LineTypes {
  using Tiles = u32;
  using Distance = int;
};

template <>
struct LineTypes<Form::kGeneral> {
  using Tiles = u64;
  using Distance = i64;
};

using LineTiles = LineTypes<kForm>::Tiles;
using LineDistance = LineTypes<kForm>::Distance;

// What one request puts on the line.
template <class Count>
struct Load {
  Count tiles;
  u32 passes;

  DEVICE Count with_gaps(u32 gap) const { return tiles + gap * passes; }
};

template <bool kSparse>
class Schedule {
 public:
  // One that has yet to be found. The compiler cannot tell, so it does not peel a loop's first
  // turn.
  DEVICE Schedule() : request_(opaque(-1)) {}
  DEVICE bool is_found() const { return request_ >= 0; }

  // Only the first `allotted` teams share the line, where another kernel needs the rest of the GPU.
  DEVICE explicit Schedule(const Args& args, u32 allotted = kAllTeams) {
    if (!cuts_queries(args) && never_splits(args)) {
      deal_requests(args);
    } else if (block_y() >= allotted) {
      return;
    } else if (cuts_queries(args)) {
      find_share(args, allotted, [&](int index) { return load_of_passes(args, index); });
    } else if (args.batch > 1 || !find_lone_share(args)) {
      find_share(args, allotted, [&](int index) { return load_of_whole(args, index); });
    }
  }

  // Moves to the block's next split, if it has one. With kRuns, that stands for all the fixed
  // splits of the request that the block takes in a row.
  template <bool kRuns = false>
  DEVICE bool next(const Args& args, Request& request, Split& split) {
    while (offset_ < share_) {
      request = Request::load<kSparse>(args, request_);
      if (cuts_queries(args) && !enter_pass(args, request)) continue;
      int2 from, to;
      const bool found = (kFolds ? request.cost() > most_unspread_ : args.mode == kBalanced)
                             ? cut_share(args, request, split, from, to)
                             : take_fixed<kRuns>(args, request, split, from, to);
      if (!found) continue;
      split.has_other_parts = !kSparse && has_groups(args);
      split.first_tile = request.first_tile() + from.x;
      split.main_tiles = to.x - from.x;
      split.first_extra_tile = kSparse ? from.y : 0;
      split.extra_tiles = kSparse ? to.y - from.y : 0;
      return true;
    }
    return false;
  }

  // One past the last split number of the request that next() has just begun.
  DEVICE int end_number(const Args& args, const Request& request, const Split& split) const {
    if (split.last) return split.number + split.count;
    if (kFolds || args.mode != kBalanced) return FixedSplits(args, request).end;
    return divide(u64(share_begin(block_y()) + offset_ - gap_) * teams_ - 1, total_) + 1;
  }

 private:
  DEVICE static bool cuts_queries(const Args& args) { return args.pass_tokens; }

  DEVICE static bool never_splits(const Args& args) {
    return args.split_limit == 1 && !(kFolds && args.spread_limit);
  }

  // The teams take whole requests in turn.
  DEVICE void deal_requests(const Args& args) {
    request_ = block_y(), teams_ = 0;
    share_ = request_ < args.batch ? __INT_MAX__ : 0;
  }

  DEVICE LineTiles share_begin(u32 team) const { return divide(u64{team} * total_, teams_); }

  DEVICE static Load<u32> load_of_whole(const Args& args, int index) {
    const u32 cost = Request::load<kSparse>(args, min(index, args.batch - 1)).cost();
    return {index < args.batch ? cost : 0, 1};
  }

  DEVICE static Load<LineTiles> load_of_passes(const Args& args, int index) {
    const int requests = line_requests(args);
    const Request whole = Request::load<kSparse>(args, min(index, requests - 1));
    const Passes passes(args, whole);
    const int end = index < requests ? passes.to : 0;
    Load<LineTiles> load = {};
    NO_UNROLL for (int query = passes.from; query < end; query += args.pass_tokens) {
      load.tiles += passes.at(args, whole, query).cost(), ++load.passes;
    }
    return load;
  }

  // find_share() for one request, without the search and within 32 bits.
  DEVICE bool find_lone_share(const Args& args) {
    const int cost = Request::load<kSparse>(args, 0).cost(), team = block_y();
    if (cost * u64(args.teams) >= kSmall) return false;
    const int least = args.mode == kBalanced ? args.min_tiles : 1;
    const int teams = clamp(divide_small(cost, least), 1, args.teams);
    const int begin = divide_small(team * cost, teams);
    total_ = cost, teams_ = teams;
    if (kFolds && cost <= args.spread_limit) most_unspread_ = kUnspreadKeys / kTile;
    if (team < teams) offset_ = -begin, share_ = divide_small((team + 1) * cost, teams) - begin;
    return true;
  }

  template <class LoadOf>
  DEVICE void find_share(const Args& args, u32 allotted, LoadOf load_of) {
    const int requests = line_requests(args);
    const auto first = load_of(lane_id());
    LineTiles tiles = first.tiles, passes = first.passes;
    u32 longest = first.tiles;
    _Pragma("unroll 2") for (int base = kLanes; base < requests; base += kLanes) {
      const auto load = load_of(base + lane_id());
      tiles += load.tiles, passes += load.passes, longest = max(longest, u32(load.tiles));
    }
    tiles = warp_sum(tiles), longest = warp_max(longest);
    passes = cuts_queries(args) ? warp_sum(passes) : u32(args.batch);

    const bool uneven = cuts_queries(args) || tiles != u64{passes} * longest;
    u32 most = uneven ? args.teams : args.even_teams;
    if (allotted < most) most = uneven ? allotted : evened(args, allotted);
    const int gap = uneven ? kGap : 0;
    teams_ = live_teams(args, most, tiles, passes, gap);
    // Dealt requests would share slots, and a private part needs one even when it is whole.
    if (!cuts_queries(args) && !has_groups(args) && stay_whole(args, tiles, longest))
      return deal_requests(args);
    if (kFolds && !uneven && tiles > u32(args.spread_limit) && deal_chunks(args, longest)) return;
    if (block_y() >= teams_) return;
    gap_ = gap, total_ = tiles + gap * passes;
    // A request that fits a share would gain less from spreading than it costs the finisher.
    if (kFolds && tiles <= u32(args.spread_limit))
      most_unspread_ = max(gap ? int(share_begin(1)) : 0, kUnspreadKeys / kTile);
    const LineTiles begin = share_begin(block_y());
    share_ = share_begin(block_y() + 1) - begin;
    find_request(args, begin, first.with_gaps(gap_), load_of);
  }

  // Gives each chunk of equal requests a team, if there are enough. A share could hold the
  // beginnings of two.
  DEVICE bool deal_chunks(const Args& args, int tiles) {
    const int chunk = max(args.min_tiles, divide_small(tiles - 1, args.step_splits[0]) + 1);
    const int chunks = divide_small(tiles - 1, chunk) + 1;
    if (args.mode != kChunked || u64(chunks) * args.batch > teams_) return false;
    request_ = divide_small(block_y(), chunks);
    const int begin = (block_y() - request_ * chunks) * chunk;
    if (request_ < args.batch) offset_ = -begin, share_ = min(chunk, tiles - begin);
    return true;
  }

  DEVICE static u32 evened(const Args& args, u32 teams) {
    const u32 multiple = divide_small(teams, args.batch) * args.batch;
    return kEvenedShare * (teams - multiple) <= teams ? multiple : teams;
  }

  DEVICE bool stay_whole(const Args& args, LineTiles tiles, u32 longest) const {
    if (kFolds || !args.split_tiles) return false;
    const u32 turns = divide_small(args.batch - 1, args.teams) + 1;
    return u64{turns} * longest * teams_ <= tiles + args.split_tiles * teams_;
  }

  DEVICE static u32 live_teams(const Args& args, LineTiles most, LineTiles tiles, LineTiles passes,
                               int gap) {
    if (kFolds || args.mode != kBalanced || !tiles) return min(most, tiles);
    const LineTiles step = gap ? 1 : passes;
    const LineTiles steps = divide(tiles + gap * passes, u64{step} * u32(args.min_tiles));
    return min(most, step * max(LineTiles{1}, steps));
  }

  // Finds the request that holds a position of the line, a warp of requests at a time.
  template <class Count, class LoadOf>
  DEVICE void find_request(const Args& args, LineTiles position, Count own, LoadOf load_of) {
    const int requests = line_requests(args);
    for (Count sum; request_ + kLanes < requests && position >= (sum = warp_sum(own));) {
      position -= sum;
      request_ += kLanes;
      own = load_of(request_ + lane_id()).with_gaps(gap_);
    }
    const Count ends = prefix_sum(own, requests);
    const int lane = first_lane(ends > Count(position));
    request_ = min(request_ + lane, requests - 1);
    offset_ = LineDistance(from_lane(ends - own, lane)) + gap_ - LineDistance(position);
  }

  // Narrows a whole request to its next pass that reaches into the share, or else moves on.
  DEVICE bool enter_pass(const Args& args, Request& request) {
    const Request whole = request;
    const Passes passes(args, whole);
    NO_UNROLL for (query_ = max(query_, passes.from); query_ < passes.to;) {
      request = passes.at(args, whole, query_);
      // The share may end within the gap before the pass.
      if (offset_ + request.cost() > 0) return offset_ < share_;
      leave(args, request);
    }
    // Many requests in a row may belong to another launch.
    const int ahead = request_ + 1 + lane_id(), last = line_requests(args) - 1;
    const bool taken = Passes(args, Request::load<kSparse>(args, min(ahead, last))).any();
    request_ += 1 + first_lane(taken || lane_id() == kLanes - 1), query_ = 0;
    if (request_ > last) share_ = offset_;
    return false;
  }

  DEVICE void leave(const Args& args, const Request& request) {
    number_ = -1;
    if (!teams_) {
      request_ += args.teams;
      if (request_ >= args.batch) share_ = 0;
      return;
    }
    offset_ += request.cost() + gap_;
    cuts_queries(args) ? query_ += args.pass_tokens : ++request_;
  }

  DEVICE bool cut_share(const Args& args, const Request& request, Split& split, int2& from,
                        int2& to) {
    const int main = request.main_tiles(), tiles = main + request.extra_tiles();
    const int begin = max(-offset_, LineDistance{0}),
              end = min(share_ - offset_, LineDistance{tiles});
    from = {min(begin, main), max(begin - main, 0)};
    to = {min(end, main), max(end - main, 0)};
    split = {int(block_y()), begin == 0, end == tiles, kFolds};
    if (kFolds) split.number = share_begin(block_y()) + offset_ + begin;
    leave(args, request);
    return true;
  }

  template <bool kRuns>
  DEVICE bool take_fixed(const Args& args, const Request& request, Split& split, int2& from,
                         int2& to) {
    const FixedSplits splits(args, request);
    if (number_ < 0) number_ = offset_ < 0 ? splits.first_at_or_after(-offset_) : splits.first;
    int end = number_ + 1;
    if (kRuns && end < splits.end) {
      const LineDistance left = share_ - offset_;
      end = left >= request.cost() ? splits.end : max(end, splits.first_at_or_after(left));
    }
    split = {number_, number_ == splits.first, end == splits.end};
    split.count = end - number_;
    from = splits.tiles_before(number_);
    to = splits.tiles_before(number_ = end);
    const bool found = split.number < splits.end && offset_ + from.x + from.y < share_;
    if (number_ >= splits.end || offset_ + to.x + to.y >= share_) leave(args, request);
    return found;
  }

  LineTiles total_ = 0;      // the length of the line
  LineDistance share_ = 0;   // tiles in this team's share
  LineDistance offset_ = 0;  // where the current pass begins, from the start of the share
  u32 teams_ = 0;            // that share the line; 0 where requests are dealt
  int gap_ = 0, request_ = 0;
  int query_ = 0;                    // the current pass's first, within its request
  int number_ = -1;                  // the current pass's next split
  int most_unspread_ = __INT_MAX__;  // a request with more tiles is spread
};
