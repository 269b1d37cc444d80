// The split kernel of `mla_decode` and `sparse_decode` for 64 rows a block, on wgmma.
//
// With this many rows arithmetic is the limit. The 64 x 512 output fills half of an SM's registers,
// so three warpgroups divide the work: the first takes the scores, the softmax and the left half of
// the output, the second the right half, and the third loads and widens the keys.
// The right half runs a tile late, which gives the tensor cores work during the next softmax.
#include "entry.cuh"
#include "split_results.cuh"
#include "wide_loader.cuh"

namespace {

static_assert(kRows == 64 && kTile == 64 && XSPLIT_THREADS == 3 * kGroupThreads);
constexpr int kKeySteps = kTile / 16;

// What the block starts with, dealt out again.
constexpr int kLeftRegisters = 200, kRightRegisters = 160, kLoaderRegisters = 144;
static_assert(kLeftRegisters + kRightRegisters + kLoaderRegisters == 3 * 168);

// A row's top moves only when a score exceeds it by this much, so the output is seldom rescaled.
constexpr float kTopSlack = 6;

// From the left half to the right, once a tile.
struct HandOver {
  float rescales[kRows];
  float2 tops_and_sums[kRows];  // with a split's last tile
  PhaseBarrier full, empty;
};

struct Shared {
  Panels panels;
  char weights[kPanelBytes];  // part of the hand-over
  HandOver hand_over;
  RingState state;
  Walk<kSparse> walks[XSPLIT_THREADS / 32];
};

using Output = float[kHalfDims / 2];

// Each thread holds two rows, 8 apart.
DEVICE int own_row(int which) { return group_thread() / 32 * 16 + lane_id() / 4 + 8 * which; }

DEVICE uint64_t describe_values(const Shared& shared, int slot, int half) {
  return describe_panels(shared_address(shared.panels.tiles[slot]) +
                         half * kHalfPanels * kPanelBytes);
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
    const bool live = own_row(which) < rows.live_rows(args, request);
    const unsigned live_lanes = __ballot_sync(kAllLanes, live);
    if (!live) continue;
    const Row row = rows.row(args, request, own_row(which));
    RowOutlet(args, split, row, 0)
        .writer(args, split, normaliser.lse2, first_dim == 0)
        .write([&](auto store) {
#pragma unroll
          for (int j = 0; j < kHalfDims / 16; ++j) {
            const float* dims = output + 8 * j + 2 * which;
            const float4 pairs = scaled({dims[0], dims[1], dims[4], dims[5]}, normaliser.factor);
            store(first_dim + 16 * j, TwoPairs{pairs, live_lanes});
          }
        });
  }
}

// The running softmax of the thread's two rows. It sums only its own keys until the end.
struct Softmax {
  float tops[2] = {kLowest, kLowest}, sums[2] = {};

  // Returns the rescales.
  DEVICE float2 raise_tops(const float (&scores)[32]) {
    float factors[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto pair = [&](int j) {
        return fmaxf(scores[4 * j + 2 * which], scores[4 * j + 2 * which + 1]);
      };
      const auto four = [&](int j) {
        return fmaxf(fmaxf(pair(j), pair(j + 1)), fmaxf(pair(j + 2), pair(j + 3)));
      };
      float top = fmaxf(four(0), four(4));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 1));
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, 2));
      if (!(top > tops[which] + kTopSlack)) top = tops[which];
      factors[which] = fast_exp2(tops[which] - top);
      tops[which] = top;
      sums[which] *= factors[which];
    }
    return {factors[0], factors[1]};
  }

  // Turns the scores of 16 keys into the A operand of their product with the values.
  DEVICE uint4 weigh(const float* scores) {
    const auto pair = [&](int i) {
      const float low = fast_exp2(scores[2 * i] - tops[i % 2]);
      const float high = fast_exp2(scores[2 * i + 1] - tops[i % 2]);
      sums[i % 2] += low + high;
      return pack<kWide>(low, high);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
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
                           bool ends_request, int first_key, uint64_t present,
                           float (&scores)[32]) {
#pragma unroll
  for (float& score : scores) score *= args.scale * kLog2e;
  if (present == ~uint64_t{0} && !ends_request) return;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    uint64_t visible = present;
    if constexpr (!kSparse) {
      const int count =
          visible_keys(args, request, rows.row(args, request, own_row(which))) - first_key;
      if (count < kTile) visible &= (uint64_t{1} << max(count, 0)) - 1;
    }
    visible >>= lane_id() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (!(visible >> (i / 2 * 8 + i % 2) & 1)) scores[i / 2 * 4 + 2 * which + i % 2] = -kInfinity;
    }
  }
}

// Adds the products of the panels that belong to one half of a tile, once they have arrived.
template <int kHalf>
DEVICE void multiply_half(Shared& shared, unsigned used, float (&scores)[32]) {
  shared.state.full[used % 2][kHalf].wait(used / 2 % 2);
  fence_for_wgmma();
  const uint64_t queries = describe_panels(shared_address(shared.panels.queries));
  const uint64_t keys = describe_panels(shared_address(shared.panels.tiles[used % 2]));
  start_wgmma([&] {
    if constexpr (kHalf == 0) wgmma_by_rows<kWide, false>(scores, queries, keys);
#pragma unroll
    for (int i = 1; i < kKeyDims / 16; ++i) {
      if (half_of(i / 4) == kHalf)
        wgmma_by_rows<kWide, true>(scores, queries + dims_step(i), keys + dims_step(i));
    }
  });
}

DEVICE void attend_left(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, Shared& shared, unsigned& used) {
  const int steps = split.tiles();
  // From this step on, some query may not see every key.
  const int first_masked = (request.end - request.q_len + 1) / kTile - split.first_tile;
  HandOver& hand_over = shared.hand_over;
  Softmax softmax;
  Output output = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++used) {
    const int slot = used % 2;
    float scores[32];
    pin(scores);
    multiply_half<0>(shared, used, scores);
    multiply_half<1>(shared, used, scores);
    if (step > 0) hand_over.full.arrive();
    finish_wgmma(scores);
    if (step == steps - 1) shared.state.queries_free.arrive();
    const uint64_t present = *reinterpret_cast<const uint64_t*>(shared.state.present[slot]);
    scale_and_mask(args, request, rows, !kSparse && step >= first_masked,
                   (split.first_tile + step) * kTile, present, scores);
    const float2 factors = softmax.raise_tops(scores);
    rescale(output, factors);

    // Each product runs while the next keys are weighed.
    uint4 weights[kKeySteps];
    pin(output);
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      weights[i] = softmax.weigh(scores + 8 * i);
      start_wgmma([&] {
        wgmma_by_columns<kWide>(output, weights[i],
                                describe_values(shared, slot, 0) + keys_step(i));
      });
      // Midway, where its loop keeps the assembler from weighing all keys before the second
      // product.
      if (i == 1) hand_over.empty.wait(1 - slot);
    }
#pragma unroll
    for (int i = 0; i < kKeySteps; ++i) {
      const uint32_t offset =
          panel_offset(group_thread() / 32 * 16 + lane_id() % 16, 2 * i + lane_id() / 16);
      store_matrices(shared_address(shared.weights) + offset, weights[i]);
    }
    if (lane_id() % 4 < 2)
      hand_over.rescales[own_row(lane_id() % 2)] = lane_id() % 2 ? factors.y : factors.x;
    finish_wgmma(output);
    shared.state.empty[slot][0].arrive();
  }
  const float2 top_and_sum = softmax.top_and_sum();
  if (steps > 0) {
    if (lane_id() % 4 < 2) hand_over.tops_and_sums[own_row(lane_id() % 2)] = top_and_sum;
    fence_for_wgmma();
    hand_over.full.arrive();
  }
  write_half(args, request, split, rows, output, 0, top_and_sum);
}

DEVICE void attend_right(const Args& args, const Request& request, const Split& split,
                         const RowTile& rows, Shared& shared, unsigned& used) {
  HandOver& hand_over = shared.hand_over;
  Output output = {};
  float2 top_and_sum = {kLowest, 0};
#pragma unroll 1
  for (int step = 0; step < split.tiles(); ++step, ++used) {
    const int slot = used % 2;
    hand_over.full.wait(slot);
    rescale(output, {hand_over.rescales[own_row(0)], hand_over.rescales[own_row(1)]});
    pin(output);
    start_wgmma([&] {
      const uint64_t weights = describe_panels(shared_address(shared.weights));
#pragma unroll
      for (int i = 0; i < kKeySteps; ++i) {
        wgmma_by_columns<kWide>(output, weights + dims_step(i),
                                describe_values(shared, slot, 1) + keys_step(i));
      }
    });
    finish_wgmma(output);
    shared.state.empty[slot][1].arrive();
    if (step == split.tiles() - 1) top_and_sum = hand_over.tops_and_sums[own_row(lane_id() % 2)];
    hand_over.empty.arrive();
  }
  write_half(args, request, split, rows, output, 1, top_and_sum);
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (threadIdx.x == 0) {
    shared.state.init();
    shared.hand_over.full.init(kGroupThreads);
    shared.hand_over.empty.init(kGroupThreads);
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
    shrink_registers<kRightRegisters>();
    for_each_split<kSparse>(
        args,
        [&](auto& schedule, auto& request, auto& split, auto& rows) {
          if (warp == 4) record_splits(args, schedule, request, split);
          attend_right(args, request, split, rows, shared, tiles_so_far);
        },
        shared.walks + warp);
  } else {
    shrink_registers<kLoaderRegisters>();
    Progress progress;
    for_each_split<kSparse>(
        args,
        [&](auto&, auto& request, auto& split, auto& rows) {
          args.flags& kUnaligned
              ? load_split<true>(args, request, split, rows, shared.panels, shared.state, progress)
              : load_split<false>(args, request, split, rows, shared.panels, shared.state,
                                  progress);
        },
        shared.walks + warp);
    // Copies must not outlive their thread.
    commit_copies();
    wait_for_copies<0>();
  }
}
