// The split kernel of `decode`.
//
// A block holds up to kRows rows of one KV head. Each warp takes 16 keys of every tile, with a
// ring of copies and a softmax of its own, so the main loop has no block barrier. The warps are
// merged once for each split, through shared memory.
#include "cuda/decode/config.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/paging.cuh"
#include "cuda/shared/scoring.cuh"
#include "cuda/shared/split_results.cuh"

namespace decode {

constexpr float kWeightScale = kProduct == Element::kFloat16 ? kFloat16WeightScale : 1;
constexpr float kOutputScale = kWeightScale / kShortfall<kCache>;

struct alignas(128) Ring {
  char stages[kStages * kStageBytes];
  int pages[kStages][kWarpKeys], high_words[kStages][kWarpKeys];
  unsigned present[kStages];  // a bit for each key that was read
};

// A warp's share of a split.
struct alignas(16) WarpResult {
  float outputs[kRows * kOutputPitch];
  float maxima[kRows], sums[kRows];
};

// Where both fit, the ring stays full while one split ends and its neighbour begins.
struct RingBesideResult {
  Ring ring;
  WarpResult result;
};

union RingThenResult {
  Ring ring;
  WarpResult result;
};

constexpr int kOtherBytes = kRows * (2 * kDims + 64) + 1024;
constexpr bool kRuns =
    kRowGroups <= 2 && kWarps * sizeof(RingBesideResult) + kOtherBytes <= kSharedBudget;
using WarpShared = std::conditional_t<kRuns, RingBesideResult, RingThenResult>;

struct BlockShared {
  WarpShared warps[kWarps];
  uint2 queries[kRowGroups][kDims / 16][32];  // each lane's part of a QueryTile
  RowOptions options[kRows];
  RowOutlet outlets[kRows];
  float scales[kRows];
  Walk<false> walks[kWarps];  // where the output leaves no registers for them
};

using Scores = float[kRowGroups][4];
using Output = OutputTile<kDims, kRowGroups>;

// Brings a warp's keys and values into its ring. Lanes 0-15 each find a key, 16-31 its value.
class Loader {
 public:
  DEVICE Loader(const Args& args, const Request& request, const Split& split, int kv_head,
                int first_key)
      : args_(args),
        request_(request),
        table_(args, request, split),
        own_key_(first_key + lane_id() % kWarpKeys),
        steps_(split.main_tiles) {
    const bool is_key = lane_id() < kWarpKeys;
    const long long head_stride = is_key ? args.k_head_stride : args.v_head_stride;
    head_ = (is_key ? args.k : args.v) + kv_head * head_stride * kElementBytes;
    page_stride_ = (is_key ? args.k_page_stride : args.v_page_stride) * kElementBytes;
    token_stride_ = (is_key ? args.k_token_stride : args.v_token_stride) * kElementBytes;
  }

  DEVICE int look_up(int step) const {
    const int key = own_key_ + step * kTile, page = table_.look_up(args_, key);
    return table_.look_up_high_word(args_, key) ? kNoPage : page;
  }

  DEVICE int copied_page(int step, const Ring& own, int stage) const {
    const int key = own_key_ + step * kTile, i = lane_id() % kWarpKeys;
    if (table_.has_high_word(args_, key) &&
        table_.copied_page(args_, key, i, own.high_words[stage]))
      return kNoPage;
    return table_.copied_page(args_, key, i, own.pages[stage]);
  }

  // Fills a stage, and fetches the page id of the step that will refill it.
  DEVICE void copy(int step, int page, Ring& own, int stage) const {
    if (step < steps_) {
      const int key = own_key_ + step * kTile;
      if (args_.draft_mask && is_unused_draft(args_, request_, key)) page = kNoPage;
      const Source row = locate_key(args_, head_, page_stride_, token_stride_, page, key);
      copy_rows<kPitch>(shared_address(own.stages) + stage * kStageBytes, row,
                        args_.flags & kUnaligned);
      const unsigned present = __ballot_sync(kAllLanes, row.present);
      if (lane_id() == 0) own.present[stage] = present;
      const int ahead = key + kStages * kTile, i = lane_id() % kWarpKeys;
      if (lane_id() < kWarpKeys) {
        table_.copy_entry(args_, ahead, i, own.pages[stage]);
      } else if (table_.has_high_word(args_, ahead)) {
        table_.copy_entry(args_, ahead, i, own.high_words[stage], 1);
      }
    }
    commit_copies();
  }

 private:
  const Args& args_;
  const Request& request_;
  PageTable table_;
  const char* head_;
  uint64_t page_stride_, token_stride_;
  int own_key_, steps_;
};

// The running softmax of the lane's rows. Each lane sums only its own keys until the end.
struct Softmax {
  float maxima[kRowGroups][2], sums[kRowGroups][2] = {};

  DEVICE Softmax() {
#pragma unroll
    for (auto& pair : maxima) pair[0] = pair[1] = kLowest;
  }

  // Turns scores into the B operand of the product with the values.
  DEVICE void weigh(const Scores& scores, Output& output, uint2 (&weights)[kRowGroups]) {
    bool rises = false;
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) rises |= scores[i / 4][i % 4] > maxima[i / 4][i % 2];
    // Rare after the first tiles, and skipping it changes no bit.
    if (__any_sync(kAllLanes, rises)) raise_maxima(scores, output);
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      float p[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) p[c] = fast_exp2(scores[n][c] - maxima[n][c % 2]);
      sums[n][0] += p[0] + p[2];
      sums[n][1] += p[1] + p[3];
      if constexpr (kWeightScale != 1) {
#pragma unroll
        for (float& weight : p) weight *= kWeightScale;
      }
      weights[n] = {transpose_matrix(pack<kProduct>(p[0], p[1])),
                    transpose_matrix(pack<kProduct>(p[2], p[3]))};
    }
  }

  DEVICE void store(WarpResult& own) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowGroups; ++i) {
      float sum = sums[i / 2][i % 2];
#pragma unroll
      for (int reach = 4; reach < 32; reach *= 2) sum += __shfl_xor_sync(kAllLanes, sum, reach);
      if (lane_id() < 4) {
        const int r = i / 2 * 8 + 2 * lane_id() + i % 2;
        own.maxima[r] = maxima[i / 2][i % 2];
        own.sums[r] = sum;
      }
    }
  }

 private:
  DEVICE void raise_maxima(const Scores& scores, Output& output) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      float factors[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float highest = fmaxf(maxima[n][c], fmaxf(scores[n][c], scores[n][c + 2]));
#pragma unroll
        for (int reach = 4; reach < 32; reach *= 2) {
          highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, reach));
        }
        factors[c] = fast_exp2(maxima[n][c] - highest);
        maxima[n][c] = highest;
        sums[n][c] *= factors[c];
      }
      output.rescale(n, {factors[0], factors[1]});
    }
  }
};

DEVICE void apply_options(const Args& args, const Request& request, const BlockShared& shared,
                          int first_key, unsigned present, Scores& scores) {
  const auto for_each_score = [&](auto change) {
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) {
      const int r = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      const int key = first_key + lane_id() / 4 + i / 2 % 2 * 8;
      scores[i / 4][i % 4] = change(r, key, scores[i / 4][i % 4]);
    }
  };
  for_each_score([&](int r, int, float s) { return s * shared.scales[r]; });
  if (args.softcap != 0) for_each_score([&](int, int, float s) { return capped(args, s); });
  if (args.alibi_slopes) {
    for_each_score([&](int r, int key, float s) { return with_alibi(shared.options[r], key, s); });
  }
  if (!PlainKeys(args, request).hold(first_key, kWarpKeys) || present != kAllLanes) {
    for_each_score([&](int r, int key, float s) {
      if (!(present >> (key - first_key) & 1)) return -kInfinity;
      return masked_and_biased(args, request, shared.options[r], key, s);
    });
  }
}

// Eight rows of q on their way to shared memory. Spare rows repeat the last, and are never written.
class QueryGroup {
 public:
  DEVICE void load(const Args& args, const Request& request, const RowTile& rows, int n) {
    row_ = rows.row(args, request, min(8 * n + lane_id() / 4, rows.live_rows(args, request) - 1));
    tile_.load(row_.query(args), 0, kFp8);
    k_scale_ = load_scale(args.k_scales, rows.kv_head * args.k_scale_stride);
  }

  DEVICE void store(const Args& args, const Request& request, int n, BlockShared& shared) {
    float scale = args.scale * k_scale_ * kLog2e;
    if constexpr (kFp8) scale *= tile_.rescale_to_float16(args);
#pragma unroll
    for (int i = 0; i < kDims / 16; ++i) shared.queries[n][i][lane_id()] = tile_.steps[i];
    if (lane_id() % 4 == 0) {
      shared.scales[8 * n + lane_id() / 4] = scale;
      shared.options[8 * n + lane_id() / 4] = RowOptions::load(args, request, row_);
    }
  }

 private:
  Row row_;
  QueryTile<kDims> tile_;
  float k_scale_;
};

// Writes the split that comes `later` ones after the first of a run.
DEVICE void merge_warps(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, int later, const BlockShared& shared) {
  constexpr int kRowThreads = kThreads / 8 < kDims / 4 ? kThreads / 8 : kDims / 4;
  const int first_dim = threadIdx.x % kRowThreads * 4, live_rows = rows.live_rows(args, request);
#pragma unroll 1
  for (int r = threadIdx.x / kRowThreads; r < live_rows; r += kThreads / kRowThreads) {
    RowOutlet outlet = shared.outlets[r];
    if (kRuns) outlet.place.skip_splits(args, later);
    float highest = kLowest, sum = 0, weights[kWarps];
#pragma unroll
    for (const WarpShared& warp : shared.warps) highest = fmaxf(highest, warp.result.maxima[r]);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      weights[w] = fast_exp2(shared.warps[w].result.maxima[r] - highest);
      sum = fmaf(shared.warps[w].result.sums[r], weights[w], sum);
    }
    const Normaliser normaliser(highest, sum);
    float4 outs[kDims / 4 / kRowThreads] = {};
#pragma unroll
    for (int i = 0; i < kDims / 4 / kRowThreads; ++i) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float* dims = shared.warps[w].result.outputs + r * kOutputPitch + first_dim;
        add_scaled(outs[i], reinterpret_cast<const float4*>(dims)[i * kRowThreads], weights[w]);
      }
    }
    outlet.writer(args, split, normaliser.lse2, first_dim == 0).write([&](auto store) {
#pragma unroll
      for (int i = 0; i < kDims / 4 / kRowThreads; ++i) {
        store(first_dim + 4 * i * kRowThreads, scaled(outs[i], normaliser.factor / kOutputScale));
      }
    });
  }
}

// A run of splits.
DEVICE void attend(const Args& args, const Schedule<false>& schedule, const Request& request,
                   const Split& split, const RowTile& rows, int warp, BlockShared& shared) {
  Ring& own = shared.warps[warp].ring;
  const int first_key = split.first_tile * kTile + warp * kWarpKeys, steps = split.main_tiles;
  const Loader loader(args, request, split, rows.kv_head, first_key);

  // Start every read that depends only on the schedule before waiting for any.
  int pages[kStages];
#pragma unroll
  for (int step = 0; step < kStages; ++step) pages[step] = loader.look_up(step);
  QueryGroup group;
  if (warp < kRowGroups) group.load(args, request, rows, warp);
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    loader.copy(step, pages[0], own, step);
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i) pages[i] = pages[i + 1];
  }

  if (warp == kWarps - 1) record_splits(args, schedule, request, split);
  if (warp == kWarps - 2 && lane_id() < rows.live_rows(args, request))
    shared.outlets[lane_id()] = {args, split, rows.row(args, request, lane_id()), rows.kv_head};
  if (warp < kRowGroups) group.store(args, request, warp, shared);
  __syncthreads();

  int step = 0, stage = 0;
  NO_UNROLL for (int later = 0; later < (kRuns ? split.count : 1); ++later) {
    int end = steps;
    if (kRuns && later + 1 < split.count) {
      end = FixedSplits(args, request).tiles_before(split.number + later + 1).x;
      end += request.first_tile() - split.first_tile;
    }
    Softmax softmax;
    Output output;
    NO_UNROLL for (; step < end; ++step) {
      wait_for_copies<kStages - 1>();
      __syncwarp();
      const uint32_t tile = shared_address(own.stages) + stage * kStageBytes;
      const auto keys = keys_in<kPitch>(tile), values = values_in<kPitch>(tile).down(kWarpKeys);
      const int next_page = loader.copied_page(step + kStages, own, stage);

      Scores scores = {};
      multiply_keys<kCache, kDims>(scores, keys,
                                   [&](int n, int i) { return shared.queries[n][i][lane_id()]; });
      apply_options(args, request, shared, first_key + step * kTile, own.present[stage], scores);
      uint2 weights[kRowGroups];
      softmax.weigh(scores, output, weights);
      if constexpr (kFp8) {
        output.add_fp8<kProduct>(values, weights, ShortValues<kCache>{});
      } else {
        output.add<kProduct>(values, weights);
      }

      __syncwarp();
      loader.copy(step + kStages, next_page, own, stage);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    __syncwarp();
    WarpResult& result = shared.warps[warp].result;
    output.store<kOutputPitch>(result.outputs, kFp8);
    softmax.store(result);
    __syncthreads();
    merge_warps(args, request, split, rows, later, shared);
    __syncthreads();
  }
}

}  // namespace decode

DECLARE_SHARED(decode::BlockShared);

KERNEL {
  using namespace decode;
  BlockShared& shared = *reinterpret_cast<BlockShared*>(dynamic_shared);
  const int warp = warp_id();
  specialised<kRows <= 16>(args, [&](const Args& args) {
    const auto work = [&](auto& schedule, auto& request, auto& split, auto& rows) {
      attend(args, schedule, request, split, rows, warp, shared);
    };
    if constexpr (kRowGroups > 2) {
      for_each_split<false>(args, work, ParkInWarp<false>{shared.walks[warp]});
    } else {
      for_each_split<false, kRuns>(args, work);
    }
  });
}
