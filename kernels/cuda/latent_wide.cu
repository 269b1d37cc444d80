// The split kernel of `mla_decode` and `sparse_decode` for 64 rows a block, on wgmma.
//
// With this many rows arithmetic is the limit. The 64 x 512 output fills half of an SM's registers,
// so three warpgroups divide the work: the first takes the scores, the softmax and the left half of
// the output, the second the right half, and the third loads and widens the keys.
#include "entry.cuh"
#include "split_results.cuh"
#include "wide_loader.cuh"

namespace {

static_assert(kRows == 64 && kTile == 64 && XSPLIT_THREADS == 3 * kGroupThreads);
constexpr int kHalfDims = kValueDims / 2;
constexpr int kKeySteps = kTile / 16;

// What the block starts with, dealt out again.
constexpr int kLeftRegisters = 200, kRightRegisters = 168, kLoaderRegisters = 136;
static_assert(kLeftRegisters + kRightRegisters + kLoaderRegisters == 3 * 168);

using QueriesLoaded = NamedBarrier<1, kGroupThreads>;
using HandOverFull = NamedBarrier<2, 2 * kGroupThreads>;
using HandOverEmpty = NamedBarrier<3, 2 * kGroupThreads>;

struct Shared {
  char queries[kPanels * kPanelBytes];
  TileRing ring;
  // Handed from the left half to the right: for each tile the weights and a thread's two rescales,
  // and after the last its row's top and sum.
  char weights[kPanelBytes];
  float2 hand_over[kGroupThreads];
  RingState state;
  Walk<kSparse> walks[XSPLIT_THREADS / 32];
};

using Output = float[kHalfDims / 2];

DEVICE int group_thread() { return threadIdx.x % kGroupThreads; }

// Each thread holds two rows, 8 apart.
DEVICE int own_row(int which) { return group_thread() / 32 * 16 + lane_id() / 4 + 8 * which; }

DEVICE uint64_t describe_values(const Shared& shared, int slot, int half) {
  return describe_panels(shared_address(shared.ring.panels[slot]) +
                         half * kHalfDims / 64 * kPanelBytes);
}

// Descriptors count 16-byte units: 16 dims further along a row, and 16 keys further down a panel.
DEVICE constexpr int dims_step(int i) { return (i / 4 * kPanelBytes + i % 4 * 32) / 16; }
DEVICE constexpr int keys_step(int i) { return i * 128; }

DEVICE void rescale(Output& output, float2 factors) {
  if (!__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) return;
#pragma unroll
  for (int i = 0; i < kHalfDims / 2; ++i) output[i] *= i % 4 < 2 ? factors.x : factors.y;
}

// `ends` is the top and sum of own_row(lane % 2).
DEVICE void write_half(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, const Output& output, int half, float2 ends) {
  const int first_dim = half * kHalfDims + lane_id() % 4 * 2;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Normaliser normaliser(__shfl_sync(kAllLanes, ends.x, which, 4),
                                __shfl_sync(kAllLanes, ends.y, which, 4));
    if (own_row(which) >= rows.live_rows(args, request)) continue;
    const Row row = rows.row(args, request, own_row(which));
    const RowExtras extras(args, row.head, 0);
    writer_for(args, split, row, extras, normaliser.lse2, first_dim == 0).write([&](auto store) {
#pragma unroll
      for (int j = 0; j < kHalfDims / 8; ++j) {
        const float* dims = output + 4 * j + 2 * which;
        store(first_dim + 8 * j, float2{dims[0] * normaliser.factor, dims[1] * normaliser.factor});
      }
    });
  }
}

DEVICE void load_queries(const Args& args, const Request& request, const RowTile& rows,
                         Shared& shared) {
  const int live_rows = rows.live_rows(args, request), chunk = lane_id() % 8;
#pragma unroll 1
  for (int r = group_thread() / 8; r < kRows; r += kGroupThreads / 8) {
    const char* from = rows.row(args, request, r).query(args) + 16 * chunk;
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      copy_async<16>(shared_address(shared.queries) + p * kPanelBytes + panel_offset(r, chunk),
                     from + 128 * p, r < live_rows);
    }
  }
  commit_copies();
  wait_for_copies<0>();
  QueriesLoaded::sync();
}

// The running softmax of the thread's two rows. It sums only its own keys until the end.
struct Softmax {
  float tops[2] = {kLowest, kLowest}, sums[2] = {};

  // Turns scores into weights in place, and returns the rescales.
  DEVICE float2 weigh(float (&scores)[32]) {
    float factors[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * which + i % 2]; };
      float top = tops[which], sum = 0;
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        top = fmaxf(top, fmaxf(fmaxf(score(i), score(i + 1)), fmaxf(score(i + 2), score(i + 3))));
      }
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      factors[which] = fast_exp2(tops[which] - top);
      tops[which] = top;
#pragma unroll
      for (int i = 0; i < 16; ++i) sum += score(i) = fast_exp2(score(i) - top);
      sums[which] = fmaf(sums[which], factors[which], sum);
    }
    return {factors[0], factors[1]};
  }

  // Of own_row(lane % 2).
  DEVICE float2 top_and_sum() {
#pragma unroll
    for (float& sum : sums) {
      sum += __shfl_xor_sync(kAllLanes, sum, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
    }
    return lane_id() % 2 ? float2{tops[1], sums[1]} : float2{tops[0], sums[0]};
  }
};

DEVICE void scale_and_mask(const Args& args, const Request& request, const RowTile& rows,
                           int first_key, const float* biases, float (&scores)[32]) {
  const int pair = lane_id() % 4 * 2;
  const float scale = args.scale * kLog2e;
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const float2 bias = *reinterpret_cast<const float2*>(biases + i / 4 * 8 + pair);
    scores[i] = fmaf(scores[i], scale, bias.x);
    scores[i + 1] = fmaf(scores[i + 1], scale, bias.y);
  }
  if (request.q_len == 1 || first_key + kTile <= request.end - request.q_len) return;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Row row = rows.row(args, request, own_row(which));
    const int visible = visible_keys(args, request, row) - first_key - pair;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 2 * 8 + i % 2 >= visible) scores[i / 2 * 4 + 2 * which + i % 2] = -kInfinity;
    }
  }
}

DEVICE void attend_left(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, Shared& shared, unsigned& used) {
  load_queries(args, request, rows, shared);
  Softmax softmax;
  Output output = {};
#pragma unroll 1
  for (int step = 0; step < split.tiles(); ++step, ++used) {
    const int slot = used % 2;
    shared.state.full[slot].wait(used / 2 % 2);
    fence_for_wgmma();

    float scores[32];
    run_wgmma(scores, [&] {
      const uint64_t queries = describe_panels(shared_address(shared.queries));
      const uint64_t keys = describe_panels(shared_address(shared.ring.panels[slot]));
      wgmma_by_rows<kWide, false>(scores, queries, keys);
#pragma unroll
      for (int i = 1; i < kKeyDims / 16; ++i) {
        wgmma_by_rows<kWide, true>(scores, queries + dims_step(i), keys + dims_step(i));
      }
    });
    scale_and_mask(args, request, rows, (split.first_tile + step) * kTile,
                   shared.state.biases[slot], scores);
    const float2 factors = softmax.weigh(scores);

    uint4 weights[kKeySteps];
    HandOverEmpty::sync();
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      const float* p = scores + 8 * i;
      weights[i] = {pack<kWide>(p[0], p[1]), pack<kWide>(p[2], p[3]), pack<kWide>(p[4], p[5]),
                    pack<kWide>(p[6], p[7])};
      const int row = group_thread() / 32 * 16 + lane_id() % 16;
      store_matrices(shared_address(shared.weights) + panel_offset(row, 2 * i + lane_id() / 16),
                     weights[i]);
    }
    shared.hand_over[group_thread()] = factors;
    fence_for_wgmma();
    HandOverFull::arrive();

    rescale(output, factors);
    run_wgmma(output, [&] {
#pragma unroll
      for (int i = 0; i < kKeySteps; ++i) {
        wgmma_by_columns<kWide>(output, weights[i],
                                describe_values(shared, slot, 0) + keys_step(i));
      }
    });
    shared.state.empty[slot].arrive();
  }
  const float2 top_and_sum = softmax.top_and_sum();
  HandOverEmpty::sync();
  shared.hand_over[group_thread()] = top_and_sum;
  HandOverFull::arrive();
  write_half(args, request, split, rows, output, 0, top_and_sum);
}

DEVICE void attend_right(const Args& args, const Request& request, const Split& split,
                         const RowTile& rows, Shared& shared, unsigned& used) {
  const auto receive = [&] {
    HandOverFull::sync();
    return shared.hand_over[group_thread()];
  };
  Output output = {};
  HandOverEmpty::arrive();
#pragma unroll 1
  for (int step = 0; step < split.tiles(); ++step, ++used) {
    rescale(output, receive());
    run_wgmma(output, [&] {
      const uint64_t weights = describe_panels(shared_address(shared.weights));
#pragma unroll
      for (int i = 0; i < kKeySteps; ++i) {
        wgmma_by_columns<kWide>(output, weights + dims_step(i),
                                describe_values(shared, used % 2, 1) + keys_step(i));
      }
    });
    shared.state.empty[used % 2].arrive();
    HandOverEmpty::arrive();
  }
  write_half(args, request, split, rows, output, 1, receive());
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x < 2) {
    shared.state.full[threadIdx.x].init(kGroupThreads);
    shared.state.empty[threadIdx.x].init(2 * kGroupThreads);
  }
  __syncthreads();
  const int warp = warp_id();
  unsigned tiles_so_far = 0;

  if (warp < 4) {
    grow_registers<kLeftRegisters>();
    for_each_split<kSparse>(
        args,
        [&](auto&, auto& request, auto& split, auto& rows) {
          attend_left(args, request, split, rows, shared, tiles_so_far);
        },
        shared.walks + warp);
  } else if (warp < 8) {
    for_each_split<kSparse>(
        args,
        [&](auto& schedule, auto& request, auto& split, auto& rows) {
          if (warp == 4) record_splits(args, schedule, request, split);
          attend_right(args, request, split, rows, shared, tiles_so_far);
        },
        shared.walks + warp);
  } else {
    shrink_registers<kLoaderRegisters>();
    for_each_split<kSparse>(
        args,
        [&](auto&, auto& request, auto& split, auto&) {
          args.flags& kUnaligned
              ? load_split<true>(args, request, split, shared.ring, shared.state, tiles_so_far)
              : load_split<false>(args, request, split, shared.ring, shared.state, tiles_so_far);
        },
        shared.walks + warp);
    // Copies must not outlive their thread.
    commit_copies();
    wait_for_copies<0>();
  }
}
