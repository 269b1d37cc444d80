// A split, and where splits fall under the rules that do not look at the batch.
#pragma once

#include "common/requests.h"

struct Split {
  int number;
  bool first, last;     // among the splits of its request
  bool spread = false;  // it is only a run of tiles, and `number` the first's place on the line
  int first_tile = 0, main_tiles = 0, first_extra_tile = 0, extra_tiles = 0;
  int count = 1;  // of a run: how many neighbouring splits it stands for
  bool has_other_parts = false;

  DEVICE int tiles() const { return main_tiles + extra_tiles; }
  DEVICE bool whole() const { return first && last && count == 1 && !has_other_parts; }
};

// The borders are those of the whole request, so that its passes change no bit.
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
    const int origin = u32(request.whole_begin) / kTile;
    const int main = ceil_div(request.whole_end, kTile) - origin;
    const int keys =
        request.extra ? main * kTile + request.extra : request.whole_end - origin * kTile;
    int most = args.step_splits[0];
    if (keys > args.step_keys[0]) {
      UNROLL for (int i = 1; i < kMaxSteps; ++i) {
        most = keys > args.step_keys[i - 1] ? args.step_splits[i] : most;
      }
    }
    chunk_ = max(args.min_tiles, divide_small(max(main + request.extra_tiles() - 1, 0), most) + 1);
    if (args.pass_tokens) {
      skipped_ = max(request.first_tile() - origin, 0);
      first = divide_small(skipped_, chunk_);
    }
    end = divide_small(skipped_ + request.cost() - 1, chunk_) + 1;
  }

  // How many tiles of the main and the extra run come before a split.
  DEVICE int2 tiles_before(int number) const {
    const int main = request_.main_tiles(), extra = request_.extra_tiles();
    if (number >= end) return {main, extra};
    if (args_.mode == kChunked) {
      const int tile = number * chunk_ - skipped_;
      return {clamp(tile, 0, main), max(tile - main, 0)};
    }
    const int per_level = args_.level_chunks, level = divide_small(number, per_level);
    const int tile = (((number - (level - 1) * per_level) << level) - per_level) * args_.min_tiles;
    return {clamp(tile - request_.first_tile(), 0, main), min(tile, extra)};
  }

  // The first split that begins at or after a tile of the request.
  DEVICE int first_at_or_after(int tile) const {
    int number = first;
    NO_UNROLL for (int base = first; base < end && number == base; base += kLanes) {
      const int2 before = tiles_before(base + lane_id());
      number += count_lanes(before.x + before.y < tile);
    }
    return number;
  }

 private:
  DEVICE int chunk_at(int tile) const {
    const int per_level = args_.level_chunks;
    const int widths = divide_small(tile, args_.min_tiles) + per_level;
    const int level = floor_log2(divide_small(widths, per_level));
    return min((level - 1) * per_level + (widths >> level), args_.step_splits[0] - 1);
  }

  const Args& args_;
  const Request& request_;
  int chunk_ = 0;
  int skipped_ = 0;  // the whole request's tiles before this pass's first
};
