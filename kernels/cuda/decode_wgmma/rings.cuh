// The shared memory of decode_wgmma/kernel.cu: rings, each of which carries one thing from the
// warps that make it to those that use it. They run on across splits, with no block barrier.
#pragma once

#include <type_traits>

#include "cuda/decode_wgmma/config.cuh"
#include "cuda/shared/paging.cuh"
#include "cuda/shared/scoring.cuh"
#include "cuda/shared/split_results.cuh"

namespace decode_wgmma {

// Where a warp stands in a ring. It starts before the first item.
template <int kSlots>
struct Turn {
  unsigned slot = kSlots - 1, phase = 1;

  DEVICE void advance() {
    const bool wraps = slot == kSlots - 1;
    slot = wraps ? 0 : slot + 1, phase ^= wraps;
  }

  // Past items that others read. A wait tells only odd from even rounds of the ring, so the next
  // must not begin until the item a round before it is there.
  DEVICE void skip(unsigned items) {
    slot += items;
    phase ^= slot / kSlots % 2, slot %= kSlots;
  }
};

// Named barriers. The last two have one for each warpgroup of rows.
constexpr int kRingsReady = 0, kRingsReadyForFinder = 1, kQueryBarrier = 2, kBatonBarrier = 4;

// Whole warps call each method. Every lane arrives: that is no slower, and racecheck can follow it.
template <class Item, int kSlots>
class Ring {
 public:
  using Turn = decode_wgmma::Turn<kSlots>;

  // By one thread.
  DEVICE void init(int writer_warps, int reader_warps) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i)
      filled_[i].init(writer_warps * kLanes), emptied_[i].init(reader_warps * kLanes);
  }

  // Moves a writer on to the next slot, once that is free.
  DEVICE Item& reserve(Turn& turn) {
    turn.advance();
    emptied_[turn.slot].wait(turn.phase ^ 1);
    return items_[turn.slot];
  }

  DEVICE void publish(Turn turn) { filled_[turn.slot].arrive(); }

  // Readers get the item once the warp's asynchronous copies have landed.
  DEVICE void publish_copies(Turn turn) {
    filled_[turn.slot].await_copies();
    publish(turn);
  }

  // Moves a reader on to the next item, once that is there.
  DEVICE const Item& take(Turn& turn) {
    turn.advance();
    filled_[turn.slot].wait(turn.phase);
    return items_[turn.slot];
  }

  // An item that has been taken.
  DEVICE const Item& operator[](Turn turn) const { return items_[turn.slot]; }

  DEVICE void release(Turn turn) { emptied_[turn.slot].arrive(); }

 private:
  Item items_[kSlots];
  PhaseBarrier filled_[kSlots], emptied_[kSlots];
};

// kCount rows of kRowBytes, cut into swizzled panels of 128 bytes a row, as wgmma reads them.
template <int kCount, int kRowBytes>
struct alignas(1024) Panels {
  static constexpr int kPitch = kRowBytes % 128 == 0 ? 128 : 64;
  static constexpr int kBytes = kCount * kPitch;  // of one panel

  char bytes[kCount * kRowBytes];

  // `chunk` counts 16 bytes, within the first panel.
  DEVICE TileAddress<kPitch> at(unsigned row, unsigned chunk) const {
    return TileAddress<kPitch>::of(shared_address(bytes), row, chunk);
  }

  // The address `byte` further along a row. It must share no bit with the chunk's own offset.
  DEVICE static uint32_t along(TileAddress<kPitch> start, unsigned byte) {
    return start.along(byte % kPitch).bits + byte / kPitch * kBytes;
  }

  // Through a shuffle, so that the descriptor is worked out once for the warp.
  DEVICE uint64_t descriptor(int first_row = 0) const {
    const uint32_t address = shared_address(bytes) + first_row * kPitch;
    return describe_panels(__shfl_sync(kAllLanes, address, 0), kBytes);
  }

  // What a descriptor gains for `steps` times 16 dims along the rows, or 16 rows down.
  DEVICE static constexpr int dims_step(int steps) {
    return (steps / 4 * kBytes + steps % 4 * 32) / 16;
  }
  DEVICE static constexpr int rows_step(int steps) { return steps * kPitch; }
};

using QueryPanels = Panels<kRows, 2 * kKeyDims>;
using KeyPanels = Panels<kTile, 2 * kKeyDims>;
using ValuePanels = Panels<kTile, 2 * kValueDims>;

template <int kBytes>
struct Stage {
  Panels<kTile, kBytes * kKeyDims> keys;
  Panels<kTile, kBytes * kValueDims> values;
};

// Tiles as the cache holds them, and as the products take them. Of the latter, one is widened
// while the rows hold two, or four if a pair adds late.
constexpr int kWideStages = kPaired && kAddsLate ? 6 : 3;
using CopiedTiles = Ring<Stage<kElementBytes>, kStages>;
using ReadyTiles = Ring<Stage<2>, kFp8 ? kWideStages : kStages>;

template <bool kWidened>
struct Tiles {
  CopiedTiles copied;

  DEVICE void init() { copied.init(kCopyWarps, kTileWarps); }
  DEVICE auto& ready() { return copied; }
};

template <>
struct Tiles<true> {
  CopiedTiles copied;
  ReadyTiles widened;

  DEVICE void init() {
    copied.init(kCopyWarps, kGroupWarps), widened.init(kGroupWarps, kTileWarps);
  }
  DEVICE auto& ready() { return widened; }
};

// One split of the block.
struct Job {
  Request request;
  Split split;
  RowTile rows;
  PageTable table;
  int live_rows;  // 0 after the block's last split
};

// The run of keys outside which a row sees none. A tree may hide more within it.
struct KeySpan {
  int begin, end;

  DEVICE KeySpan(const Args& args, const Request& request, const RowOptions& row)
      : begin(request.begin), end(request.end) {
    if (args.draft_mask) return;
    if (args.window) begin = max(begin, row.position + 1 - args.window);
    if (args.flags & kCausal) end = min(end, row.position + 1);
  }
};

// What scoring needs to know about the rows of a split.
struct RowFacts {
  RowOptions options[kRows];
  KeySpan spans[kRows];
  float scale;  // from a product to a score in base 2
};

// What each thread of a paired warpgroup has summed for one of its rows.
struct Handover {
  static constexpr int kHolders = kPaired ? kGroupThreads : 1;

  float4 outputs[kValueDims / 16][kHolders];
  float2 origin_and_sum[kHolders];
};

// Of each key of a tile. Only an int64 table fills the high words.
struct PageIds {
  int low_words[kTile], high_words[kTile];
};

// Page ids return behind the copies that were started before them, so they run further ahead than
// those. Shared::present needs a slot for every tile that is copied or widened, too.
constexpr int kPageStages = kStages + kWideStages + 2;

using JobRing = Ring<Job, 4>;
using PageRing = Ring<PageIds, kPageStages>;
using QueryRing = Ring<QueryPanels, kRelays ? 2 : 1>;
using FactRing = Ring<RowFacts, 2>;
using OutletRing = Ring<RowOutlet[kRows], 2>;
using HandoverRing = Ring<Handover, 1>;

// A bit for each of the keys that a warp copies.
constexpr int kCopyKeys = kTile / kCopyWarps;
using CopyBits = std::conditional_t<kCopyKeys == 32, uint32_t, uint16_t>;
using TileBits = std::conditional_t<kTile == 64, uint64_t, uint32_t>;

struct Shared {
  Tiles<kFp8> tiles;
  QueryRing queries;
  FactRing facts;
  OutletRing outlets;
  HandoverRing handovers[2];  // from each warpgroup of a pair
  JobRing jobs;
  PageRing pages;
  // The keys that were read, in the slot of the tile's page ids, under the barriers of its stage.
  union {
    CopyBits of_warp[kCopyWarps];
    TileBits of_tile;
  } present[kPageStages];

  // By one thread of each warp. The first has none to set up, and starts on the schedule.
  DEVICE void init(int warp) {
    if (warp == 1) pages.init(1, kCopyWarps);
    if (warp == 2) tiles.init();
    if (warp == 3) jobs.init(1, kThreads / kLanes - 1), queries.init(1, kSplitWarps);
    if (warp == 4) {
      facts.init(1, kSplitWarps), outlets.init(1, kSplitWarps);
      for (HandoverRing& ring : handovers) ring.init(kGroupWarps, kGroupWarps);
    }
  }
};

// Calls `work(job)` for each of the block's splits.
template <class Work>
DEVICE void for_each_job(Shared& shared, Work work) {
#pragma unroll 1
  for (JobRing::Turn turn;; shared.jobs.release(turn)) {
    const Job& job = shared.jobs.take(turn);
    if (job.live_rows == 0) return;
    work(job);
  }
}

}  // namespace decode_wgmma
