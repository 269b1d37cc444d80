// How a split kernel begins.
#pragma once

#include <climits>
#include <type_traits>

#include "cuda/shared/schedule.cuh"

// A short call's time is mostly instruction latency, and most instructions before its first copy
// test for options. So a call with none of the rarer ones runs a second copy of the kernel's body,
// in which their absence is a constant. The arithmetic, and so every bit, is the same.
template <bool kWorthTwoCopies, class Body>
DEVICE void specialised(const Args& args, Body body) {
  constexpr int kRareFlags = kUnaligned | kMainFnuz | kExtraFnuz | kSeqLensInt64 |
                             kBlockTableInt64 | kMainIndicesInt64 | kExtraIndicesInt64;
  const auto for_each_rare = [](auto& a, auto visit) {
    visit(a.page_indptr), visit(a.seq_starts), visit(a.cu_seqlens_q), visit(a.draft_mask);
    visit(a.rel_bias), visit(a.bias_extent), visit(a.alibi_slopes), visit(a.softcap);
    visit(a.main_indptr), visit(a.extra_indptr);
  };
  bool rare = !kWorthTwoCopies || args.flags & kRareFlags;
  for_each_rare(args, [&](auto value) { rare |= static_cast<bool>(value); });
  rare |= args.step_keys[0] <= args.max_keys + args.max_extra_keys + kTile;
  if (rare) return body(args);
  Args common = args;
  for_each_rare(common, [](auto& value) { value = {}; });
  common.flags &= ~kRareFlags;
  common.step_keys[0] = INT_MAX;
  body(common);
}

// Asks L2 for a lone request's table, whose entries are otherwise asked for only once its length
// has arrived. Between a model's layers, both have left L2.
DEVICE void prefetch_table(const Args& args) {
  constexpr int kLineEntries = 32;
  if (args.batch == 1 && blockIdx.y == 0 && threadIdx.x * kLineEntries < args.table_width)
    prefetch_to_l2(args.block_table + threadIdx.x * kLineEntries * 4);
}

template <bool kSparse>
struct Walk {
  RowTile rows;
  Schedule<kSparse> schedule;
  Request request;
  Split split;
};

// Calls `work(schedule, request, split, rows)` for each split in which the block has rows.
// A kernel that is short of registers passes `park`, which moves a Walk into shared memory.
template <bool kSparse, class Work, class Park = decltype(nullptr)>
DEVICE void for_each_split(const Args& args, Work work, Park park = nullptr) {
  const RowTile rows(args);
  if (reads_lengths<kSparse>(args)) wait_for_predecessor();
  if (!kSparse) prefetch_table(args);
  // The successor starts no earlier, or calls would queue up on the SMs without end.
  const auto begin = [] {
    if (kSparse) wait_for_predecessor();
    let_successor_launch();
  };
  Walk<kSparse> walk{rows, Schedule<kSparse>(args)};
  while (walk.schedule.next(args, walk.request, walk.split)) {
    if (walk.rows.live_rows(args, walk.request) <= 0) continue;
    if constexpr (std::is_null_pointer_v<Park>) {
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
}
