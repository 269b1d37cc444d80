// How a split kernel begins.
#pragma once

#include <climits>
#include <type_traits>

#include "cuda/shared/overlap.cuh"
#include "cuda/shared/results.cuh"
#include "cuda/shared/schedule.cuh"

// How much code a variant spends on an early start. Each step also takes a few registers.
enum class Entry { kGeneral, kTwoCopies, kHurried };

template <Entry kEntry>
using EntryOf = std::integral_constant<Entry, kEntry>;

// A short call's time is mostly instruction latency, and most instructions before its first copy
// test for options. So a call with none of the rarer ones runs a second copy of the kernel's body,
// in which their absence is a constant. The arithmetic, and so every bit, is the same.
// Engines pass ragged queries, flat tables and int64 lengths in every call, so those are not rare.
// `body` takes the arguments, and the Entry of its copy.
template <Entry kEntry, class Body>
DEVICE void specialised(const Args& args, Body body) {
  constexpr int kRareFlags = kUnaligned | kMainFnuz | kExtraFnuz | kBlockTableInt64 |
                             kMainIndicesInt64 | kExtraIndicesInt64;
  const auto for_each_rare = [](auto& a, auto visit) {
    visit(a.seq_starts), visit(a.draft_mask), visit(a.pass_tokens);
    visit(a.rel_bias), visit(a.bias_extent), visit(a.alibi_slopes), visit(a.softcap);
    visit(a.main_indptr), visit(a.extra_indptr);
  };
  bool rare = kEntry == Entry::kGeneral || args.flags & kRareFlags;
  for_each_rare(args, [&](auto value) { rare |= static_cast<bool>(value); });
  rare |= args.step_keys[0] <= args.max_keys + args.max_extra_keys + kTile;
  if (rare) return body(args, EntryOf<Entry::kGeneral>{});
  Args common = args;
  for_each_rare(common, [](auto& value) { value = {}; });
  if (kTakesGroups) __builtin_assume(common.role != kGrouped);  // its line has passes
  common.flags &= ~kRareFlags;
  common.step_keys[0] = INT_MAX;
  body(common, EntryOf<kEntry>{});
}

constexpr int kLineWords = 32;

// The thread's line of those that L2 is asked for early, if it has one: the start of each request's
// table. Its entries are otherwise asked for only once the lengths have arrived, and between a
// model's layers both have left L2.
DEVICE const char* table_line(const Args& args, int own) {
  if (args.page_indptr)
    return own * kLineWords < args.batch ? args.page_indptr + own * kLineWords * 4 : nullptr;
  const int line = divide_small(own, args.batch), request = own - line * args.batch;
  if (line * kLineWords >= args.table_width) return nullptr;
  return args.block_table + (request * args.table_stride + line * kLineWords) * 4;
}

// Waits for the inputs, and asks L2 for those that are needed soon.
DEVICE void open_inputs(const Args& args) {
  constexpr int kMostLines = 512;
  const u32 own = (blockIdx.y * gridDim.x + blockIdx.x) * kThreads + threadIdx.x;
  const bool asks = own < kMostLines;
  const char* line = opaque(asks ? table_line(args, own) : nullptr);
  wait_for_inputs(args);
  if (line) prefetch_to_l2(line);
  if (!takes_groups(args)) return;
  if (asks && own * kLineWords < Prefixes(args).words_before_members())
    prefetch_to_l2(args.prefixes + own * kLineWords * 4);
  // For the private kernel, which starts later.
  if (asks && own * kLineWords < args.batch) {
    prefetch_to_l2(args.seq_lens + own * kLineWords * 4);
    if (args.cu_seqlens_q) prefetch_to_l2(args.cu_seqlens_q + own * kLineWords * 4);
  }
  let_successor_launch();
}

// Gives the rows of ragged tokens that no request owns the result of no keys, as a merge would.
// Each warp that walks the schedule writes the same values.
DEVICE void write_unowned_rows(const Args& args) {
  const OwnedTokens owned(args);
  const int before = clamp(owned.begin, 0, args.tokens),
            after = clamp(owned.end, before, args.tokens);
  NO_UNROLL for (int i = blockIdx.y; i < before + args.tokens - after; i += gridDim.y) {
    const int token = i < before ? i : i - before + after;
    NO_UNROLL for (int head = blockIdx.x; head < args.q_heads; head += gridDim.x) {
      const RowPlace place = RowPlace::final(args, {token, head, token, 0});
      if (place.lse) store_global(place.lse, RowExtras(args, head, 0).sink);
      NO_UNROLL for (int dim = 4 * lane_id(); dim < args.value_dim; dim += 4 * kLanes) {
        store_global(place.out + 2 * dim, uint2{});
      }
    }
  }
}

template <bool kSparse>
struct Walk {
  RowTile rows;
  Schedule<kSparse> schedule;
  Request request;
  Split split;
};

// Moves a warp's Walk into its own place in shared memory.
template <bool kSparse>
struct ParkInWarp {
  Walk<kSparse>& place;

  DEVICE const Walk<kSparse>& operator()(const Walk<kSparse>& walk) const {
    __syncwarp();
    if (lane_id() == 0) place = walk;
    __syncwarp();
    return place;
  }
};

// Finds the walk's schedule, and is true if it has moved to its first split too. A kernel that
// hurries does so in a shorter copy of this code, for calls with no prefixes, window or passes.
template <bool kRuns, bool kHurries, bool kSparse>
DEVICE bool set_out(const Args& args, Walk<kSparse>& walk) {
  if constexpr (kSparse) {
    if (reads_lengths<kSparse>(args)) wait_for_predecessor();
    walk.schedule = Schedule<kSparse>(args);
    return false;
  }
  if (!kHurries || args.role != kUnshared || args.window || args.pass_tokens || args.seq_starts) {
    open_inputs(args);
    walk.schedule = Schedule<kSparse>(args, allotted_teams(args));
    return false;
  }
  Args plain = args;
  plain.role = kUnshared, plain.window = plain.pass_tokens = 0, plain.seq_starts = nullptr;
  open_inputs(plain);
  walk.schedule = Schedule<kSparse>(plain, Hurry{});
  return walk.schedule.template next<kRuns>(plain, walk.request, walk.split);
}

// Calls `work(schedule, request, split, rows)` for each split in which the block has rows.
// A kernel that is short of registers passes `park`, which moves a Walk into shared memory.
template <bool kSparse, bool kRuns = false, class Work, class Park = decltype(nullptr)>
DEVICE void for_each_split(const Args& args, auto entry, Work work, Park park = nullptr) {
  // The successor starts no earlier, or calls would queue up on the SMs without end.
  const auto begin = [] {
    if (kSparse) wait_for_predecessor();
    let_successor_launch();
  };
  Walk<kSparse> walk{RowTile(args)};
  // Where registers allow, the walk sets out within the loop. All that the compiler moves out of
  // the loop then comes before the wait for the inputs.
  constexpr bool kParks = !std::is_null_pointer_v<Park>;
  constexpr bool kHurries = entry.value == Entry::kHurried;
  bool has_split = kParks && set_out<kRuns, kHurries>(args, walk);
  NO_UNROLL for (;; has_split = false) {
    if (!kParks && !walk.schedule.is_found()) has_split = set_out<kRuns, kHurries>(args, walk);
    if (!has_split && !walk.schedule.template next<kRuns>(args, walk.request, walk.split)) break;
    if (walk.rows.live_rows(args, walk.request) <= 0) continue;
    if constexpr (!kParks) {
      begin();
      work(walk.schedule, walk.request, walk.split, walk.rows);
    } else {
      const Walk<kSparse>& parked = park(walk);
      begin();
      work(parked.schedule, parked.request, parked.split, parked.rows);
      walk.rows = parked.rows;
      walk.schedule = parked.schedule;
    }
  }
  if (!kSparse && args.cu_seqlens_q && !args.merges) write_unowned_rows(args);
  if (!kSparse) wait_for_groups(args);
}
