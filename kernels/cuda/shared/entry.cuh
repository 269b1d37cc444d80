// How a split kernel begins.
#pragma once

#include <type_traits>

#include "cuda/shared/form.cuh"
#include "cuda/shared/overlap.cuh"
#include "cuda/shared/results.cuh"
#include "cuda/shared/schedule.cuh"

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

template <bool kSparse>
DEVICE Schedule<kSparse> find_schedule(const Args& args) {
  if constexpr (kSparse) {
    if (reads_lengths<kSparse>(args)) wait_for_predecessor();
    return Schedule<kSparse>(args);
  }
  open_inputs(args);
  return Schedule<kSparse>(args, allotted_teams(args));
}

// Calls `work(args, schedule, request, split, rows)` for each split in which the block has rows.
// A kernel that is short of registers passes `park`, which moves a Walk into shared memory.
template <bool kSparse, bool kRuns = false, class Work, class Park = decltype(nullptr)>
DEVICE void for_each_split(const Args& given, Work work, Park park = nullptr) {
  // The successor starts no earlier, or calls would queue up on the SMs without end.
  const auto begin = [] {
    if (kSparse) wait_for_predecessor();
    let_successor_launch();
  };
  const Args& args = in_form(given);
  Walk<kSparse> walk{RowTile(args)};
  // Where registers allow, the schedule is found within the loop. All that the compiler moves out
  // of the loop then comes before the wait for the inputs.
  constexpr bool kParks = !std::is_null_pointer_v<Park>;
  if (kParks) walk.schedule = find_schedule<kSparse>(args);
  NO_UNROLL for (;;) {
    const Args& args = in_form(kParks ? read_anew(given) : given);
    if (!kParks && !walk.schedule.is_found()) walk.schedule = find_schedule<kSparse>(args);
    if (!walk.schedule.template next<kRuns>(args, walk.request, walk.split)) break;
    if (walk.rows.live_rows(args, walk.request) <= 0) continue;
    if constexpr (!kParks) {
      begin();
      work(args, walk.schedule, walk.request, walk.split, walk.rows);
    } else {
      const Walk<kSparse>& parked = park(walk);
      begin();
      work(in_form(read_anew(given)), parked.schedule, parked.request, parked.split, parked.rows);
      walk.rows = parked.rows;
      walk.schedule = parked.schedule;
    }
  }
  if (!kSparse && args.cu_seqlens_q && !args.merges) write_unowned_rows(args);
  if (!kSparse) wait_for_groups(args);
}
