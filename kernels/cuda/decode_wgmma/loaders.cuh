// The warps of decode_wgmma/kernel.cu that fill its rings.
//
// An SM's loads return in order, so a warp that waits for one also waits for every copy in flight.
// The warps that copy keys and values therefore load nothing themselves, and never let the stream
// run dry, within a split or between two.
#pragma once

#include "cuda/decode_wgmma/rings.cuh"
#include "cuda/ptx/streaming.cuh"
#include "cuda/shared/entry.cuh"

namespace decode_wgmma {

// Walks the schedule for the whole block, and fetches the page id of every key.
DEVICE void find_splits(const Args& args, Shared& shared) {
  JobRing::Turn job_turn;
  PageRing::Turn page_turn;
  bool rings_ready = false;
  const auto wait_for_rings = [&] {
    if (!rings_ready) sync_threads(kRingsReadyForFinder, kThreads);
    rings_ready = true;
  };
  const auto publish = [&](const Args& args, auto& schedule, auto& request, auto& split,
                           auto& rows) {
    const PageTable table(args, request, split);
    wait_for_rings();
    Job& job = shared.jobs.reserve(job_turn);
    if (lane_id() == 0) job = {request, split, rows, table, rows.live_rows(args, request)};
    shared.jobs.publish(job_turn);
#pragma unroll 1
    for (int step = 0; step < split.main_tiles; ++step) {
      PageIds& ids = shared.pages.reserve(page_turn);
#pragma unroll
      for (int run = 0; run < kTile; run += kLanes) {
        const int key = run + lane_id(), position = (split.first_tile + step) * kTile + key;
        table.copy_entry(args, position, 0, ids.low_words + key);
        if (table.has_high_word(args, position))
          table.copy_entry(args, position, 0, ids.high_words + key, 1);
      }
      shared.pages.publish_copies(page_turn);
    }
    record_splits(args, schedule, request, split);
  };
  for_each_split<false>(args, publish);
  wait_for_rings();
  Job& end = shared.jobs.reserve(job_turn);
  if (lane_id() == 0) end.live_rows = 0;
  shared.jobs.publish(job_turn);
}

// Copies kRun rows. Lane i brings the source of row `first_row + i % kRun`.
template <int kRun, int kCount, int kRowBytes>
DEVICE void copy_run(Panels<kCount, kRowBytes>& to, int first_row, Source own, bool unaligned) {
  if (unaligned) {
    const auto start = to.at(first_row + lane_id() % kRun, 0);
#pragma unroll 1
    for (int byte = lane_id() / kRun * 16; byte < kRowBytes; byte += kLanes / kRun * 16)
      copy_unaligned(to.along(start, byte), own.bytes + byte, 16, own.present);
    return;
  }
  // Each group of kRowLanes lanes takes kSteps neighbouring rows.
  constexpr int kPitch = Panels<kCount, kRowBytes>::kPitch, kRowLanes = kPitch / 16;
  constexpr int kSteps = kRun * kRowLanes / kLanes;
  const int first = lane_id() / kRowLanes * kSteps, chunk = lane_id() % kRowLanes;
  const uint32_t present = __ballot_sync(kAllLanes, own.present) >> first;
  const auto start = to.at(first_row + first, chunk);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const auto from = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own.bytes), first + step);
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += kPitch) {
      copy_async<16>(to.along(start.down(step), byte),
                     reinterpret_cast<const char*>(from) + 16 * chunk + byte, present & 1 << step);
    }
  }
}

// The same for 32 rows that are all present, and `stride` apart within each eight. It needs no
// shuffles, which compete for shared memory where that is the limit, as with an fp8 cache.
template <bool kStreaming, int kCount, int kRowBytes>
DEVICE void copy_even_run(Panels<kCount, kRowBytes>& to, int first_row, const char* own,
                          uint64_t stride) {
  constexpr int kPitch = Panels<kCount, kRowBytes>::kPitch, kRowLanes = kPitch / 16;
  const unsigned chunk = lane_id() % kRowLanes;
  // The chunk comes last, for the sake of copy_streaming().
  const TileAddress<kPitch> start = {to.at(first_row + lane_id() - chunk, 0).bits ^ 16 * chunk};
  const char* from = own - chunk * (stride - 16);
#pragma unroll
  for (int step = 0; step < kRowLanes; ++step, from = opaque(from + stride)) {
#pragma unroll
    for (int byte = 0; byte < kRowBytes; byte += kPitch) {
      const uint32_t place = to.along(start.down(step), byte);
      kStreaming ? copy_streaming<16>(place, from + byte, true)
                 : copy_async<16>(place, from + byte, true);
    }
  }
}

// Brings each split's queries, and all else that its rows need.
DEVICE void load_rows(const Args& args, Shared& shared) {
  QueryRing::Turn query_turn;
  FactRing::Turn fact_turn;
  OutletRing::Turn outlet_turn;
  for_each_job(shared, [&](const Job& job) {
    const Request request = job.request;
    const RowTile tile = job.rows;
    const int live_rows = job.live_rows, rows = ceil_div(live_rows, kGroupRows) * kGroupRows;
    // Spare rows have zero queries and the last row's options, and are never written.
    const auto row_of = [&](int r) { return tile.row(args, request, min(r, live_rows - 1)); };
    const float k_scale = load_scale(args.k_scales, tile.kv_head * args.k_scale_stride);

    QueryPanels& queries = shared.queries.reserve(query_turn);
#pragma unroll 1
    for (int run = 0; run < rows; run += kLanes) {
      const int r = run + lane_id();
      copy_run<kLanes>(queries, run, {row_of(r).query(args), r < live_rows}, false);
    }
    shared.queries.publish_copies(query_turn);

    RowFacts& facts = shared.facts.reserve(fact_turn);
#pragma unroll 1
    for (int r = lane_id(); r < rows; r += kLanes) {
      const RowOptions options = RowOptions::load(args, request, row_of(r));
      facts.options[r] = options;
      facts.spans[r] = {args, request, options};
    }
    if (lane_id() == 0) facts.scale = args.scale * k_scale * kLog2e;
    shared.facts.publish(fact_turn);

    // Last, since the first tile need not wait for these.
    RowOutlet* outlets = shared.outlets.reserve(outlet_turn);
#pragma unroll 1
    for (int r = lane_id(); r < live_rows; r += kLanes)
      outlets[r] = {args, job.split, row_of(r), tile.kv_head};
    shared.outlets.publish(outlet_turn);
  });
}

// Copies one part of every tile's keys and values. A key that is not read becomes zeros.
DEVICE void copy_tiles(const Args& args, Shared& shared, int part) {
  const int first_key = part * kCopyKeys, key = first_key + lane_id() % kCopyKeys;
  const uint64_t k_stride = args.k_token_stride * kElementBytes,
                 v_stride = args.v_token_stride * kElementBytes;
  const bool unaligned = args.flags & kUnaligned;
  const bool even =
      kCopyKeys == kLanes && !unaligned && (args.page_size % 8 == 0 || !args.block_table);
  PageRing::Turn page_turn;
  CopiedTiles::Turn turn;
  for_each_job(shared, [&](const Job& job) {
    const char* keys = args.k + job.rows.kv_head * args.k_head_stride * kElementBytes;
    const char* values = args.v + job.rows.kv_head * args.v_head_stride * kElementBytes;
    const PageTable table = job.table;
    // A request of several passes reads its keys again, so those of the others leave L2 first.
    const bool streams = args.role == kUnshared && args.pass_tokens && !job.request.earlier &&
                         job.request.q_len < args.pass_tokens;
    int position = job.split.first_tile * kTile + key;
#pragma unroll 1
    for (int left = job.split.main_tiles; left > 0; --left, position += kTile) {
      const PageIds& ids = shared.pages.take(page_turn);
      int page = table.copied_page(args, position, 0, ids.low_words + key);
      if (table.has_high_word(args, position) &&
          table.copied_page(args, position, 0, ids.high_words + key))
        page = kNoPage;
      if (args.draft_mask && is_unused_draft(args, job.request, position)) page = kNoPage;
      const Source k =
          locate_key(args, keys, args.k_page_stride * kElementBytes, k_stride, page, position);
      const Source v =
          locate_key(args, values, args.v_page_stride * kElementBytes, v_stride, page, position);
      const uint32_t present = __ballot_sync(kAllLanes, k.present);
      auto& stage = shared.tiles.copied.reserve(turn);
      const auto copy_evenly = [&](auto streaming) {
        copy_even_run<streaming>(stage.keys, first_key, k.bytes, k_stride);
        copy_even_run<streaming>(stage.values, first_key, v.bytes, v_stride);
      };
      if (even && present == kAllLanes) {
        streams ? copy_evenly(Constant<true>{}) : copy_evenly(Constant<false>{});
      } else {
        copy_run<kCopyKeys>(stage.keys, first_key, k, unaligned);
        copy_run<kCopyKeys>(stage.values, first_key, v, unaligned);
      }
      if (lane_id() == 0) shared.present[page_turn.slot].of_warp[part] = present;
      shared.tiles.copied.publish_copies(turn);
      shared.pages.release(page_turn);
    }
  });
}

// A thread's part of a tile's fp8 keys or values, on its way to float16, which is exact.
template <int kDims>
class Widening {
 public:
  DEVICE explicit Widening(const Panels<kTile, kDims>& from) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      bytes_[i] = load_shared_words(from.along(from.at(row(), chunk()), 16 * kRowThreads * i));
  }

  DEVICE void store(Panels<kTile, 2 * kDims>& to) const {
    const auto store_eight = [&](int byte, uint32_t low, uint32_t high) {
      store_shared(
          to.along(to.at(row(), 2 * chunk()), byte),
          uint4{widen_to_float16<kCache, false>(low), widen_to_float16<kCache, true>(low),
                widen_to_float16<kCache, false>(high), widen_to_float16<kCache, true>(high)});
    };
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      store_eight(32 * kRowThreads * i, bytes_[i].x, bytes_[i].y);
      store_eight(32 * kRowThreads * i + 16, bytes_[i].z, bytes_[i].w);
    }
  }

 private:
  static constexpr int kRowThreads = kGroupThreads / kTile, kChunks = kDims / 16 / kRowThreads;

  // Neighbouring lanes take different rows, whose swizzles put them in different banks.
  DEVICE static unsigned row() { return threadIdx.x % kTile; }
  DEVICE static unsigned chunk() { return threadIdx.x % kGroupThreads / kTile; }

  uint4 bytes_[kChunks];
};

// By one warpgroup.
template <bool kWidened>
DEVICE void widen_tiles(Shared& shared, Tiles<kWidened>& tiles) {
  if constexpr (kWidened) {
    CopiedTiles::Turn from_turn;
    ReadyTiles::Turn to_turn;
    for_each_job(shared, [&](const Job& job) {
#pragma unroll 1
      for (int left = job.split.main_tiles; left > 0; --left) {
        const auto& from = tiles.copied.take(from_turn);
        const Widening<kKeyDims> keys(from.keys);
        const Widening<kValueDims> values(from.values);
        tiles.copied.release(from_turn);
        auto& to = tiles.widened.reserve(to_turn);
        keys.store(to.keys), values.store(to.values);
        fence_for_wgmma();
        tiles.widened.publish(to_turn);
      }
    });
  }
}

}  // namespace decode_wgmma
