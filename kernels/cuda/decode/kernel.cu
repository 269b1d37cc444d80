// The split kernel of `decode`.
//
// A block holds up to kRows rows of one KV head. Each warp takes 16 or 32 keys of every tile, with
// a ring of copies and a softmax of its own, so the main loop has no block barrier. The warps are
// merged once for each split, through shared memory.
#include "cuda/decode/nvfp4_stage.cuh"
#include "cuda/decode/plain_stage.cuh"
#include "cuda/shared/entry.cuh"
#include "cuda/shared/scoring.cuh"
#include "cuda/shared/split_results.cuh"

namespace decode {

using Stage = std::conditional_t<kCache == Element::kE2m1, Nvfp4Stage<kCache>, PlainStage<kCache>>;

constexpr float kWeightScale = kProduct == Element::kFloat16 ? kFloat16WeightScale : 1;
constexpr float kOutputScale = kWeightScale / Stage::kValueShortfall;

struct alignas(128) Ring {
  Stage stages[kStages];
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

constexpr bool kShortOfRegisters = kRowGroups > 2 || kValueDims > 256 || kKeyRuns > 1;
constexpr int kOtherBytes = kRows * (2 * kKeyDims + 64) + 1024;
constexpr bool kRuns =
    kRowGroups <= 2 && kWarps * sizeof(RingBesideResult) + kOtherBytes <= kSharedBudget;
using WarpShared = std::conditional_t<kRuns, RingBesideResult, RingThenResult>;

struct BlockShared {
  WarpShared warps[kWarps];
  uint2 queries[kRowGroups][kKeyDims / 16][32];  // each lane's part of a QueryTile
  RowOptions options[kRows];
  RowOutlet outlets[kRows];
  float scales[kRows];
  Walk<false> walks[kWarps];  // where the kernel is short of registers
};

// Brings a warp's keys and values into its ring.
class Loader {
 public:
  DEVICE Loader(const Args& args, const Request& request, const Split& split, int kv_head,
                int first_key)
      : args_(args),
        request_(request),
        table_(args, request, split),
        planes_(args, kv_head),
        own_key_(first_key + lane_id() % kWarpKeys),
        steps_(split.main_tiles) {}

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
      const unsigned present =
          __ballot_sync(kAllLanes, planes_.copy(args_, page, key, own.stages[stage]));
      if (lane_id() == 0) own.present[stage] = present;
      const int ahead = key + kStages * kTile, i = lane_id() % kWarpKeys;
      if (lane_id() < kWarpKeys) table_.copy_entry(args_, ahead, i, own.pages[stage]);
      if (lane_id() >= kLanes - kWarpKeys && table_.has_high_word(args_, ahead))
        table_.copy_entry(args_, ahead, i, own.high_words[stage], 1);
    }
    commit_copies();
  }

 private:
  const Args& args_;
  const Request& request_;
  PageTable table_;
  Stage::Planes planes_;
  int own_key_, steps_;
};

// The running softmax of the lane's rows. Each lane sums only its own keys until the end.
struct Softmax {
  float maxima[kRowGroups][2], sums[kRowGroups][2] = {};

  DEVICE Softmax() {
#pragma unroll
    for (auto& pair : maxima) pair[0] = pair[1] = kLowest;
  }

  // Brings the maxima up to a step's scores.
  DEVICE void cover(const StepScores& scores, Output& output) {
    bool rises = false;
    UNROLL for (const Scores& run : scores) {
      UNROLL for (int i = 0; i < 4 * kRowGroups; ++i) {
        rises |= run[i / 4][i % 4] > maxima[i / 4][i % 2];
      }
    }
    // Rare after the first tiles, and skipping it changes no bit.
    if (__any_sync(kAllLanes, rises)) raise_maxima(scores, output);
  }

  // Turns a run's scores into the B operand of the product with the values.
  DEVICE void weigh(const Scores& scores, Weights& weights) {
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
  DEVICE void raise_maxima(const StepScores& scores, Output& output) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      float factors[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float highest = maxima[n][c];
        UNROLL for (const Scores& run : scores) {
          highest = fmaxf(highest, fmaxf(run[n][c], run[n][c + 2]));
        }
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

// `present` has all bits set if all the step's keys were read.
DEVICE void apply_options(const Args& args, const Request& request, const BlockShared& shared,
                          PlainKeys plain, int first_key, unsigned present, StepScores& scores) {
  const auto for_each_score = [&](auto change) {
#pragma unroll
    for (int run = 0; run < kKeyRuns; ++run) {
      UNROLL for (int i = 0; i < 4 * kRowGroups; ++i) {
        const int r = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        const int key = first_key + kRunKeys * run + lane_id() / 4 + i / 2 % 2 * 8;
        scores[run][i / 4][i % 4] = change(r, key, scores[run][i / 4][i % 4]);
      }
    }
  };
  for_each_score([&](int r, int, float s) { return s * shared.scales[r]; });
  if (args.softcap != 0) for_each_score([&](int, int, float s) { return capped(args, s); });
  if (args.alibi_slopes) {
    for_each_score([&](int r, int key, float s) { return with_alibi(shared.options[r], key, s); });
  }
  if (!plain.hold(first_key, kWarpKeys) || present != kAllLanes) {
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
    Stage::load_queries(tile_, row_.query(args));
    k_scale_ = load_scale(args.k_scales, rows.kv_head * args.k_scale_stride);
  }

  DEVICE void store(const Args& args, const Request& request, int n, BlockShared& shared) {
    float scale = args.scale * k_scale_ * (kLog2e * Stage::kKeyShortfall);
    if constexpr (kWidens) scale *= tile_.rescale_to_float16(args);
#pragma unroll
    for (int i = 0; i < kKeyDims / 16; ++i) shared.queries[n][i][lane_id()] = tile_.steps[i];
    if (lane_id() % 4 == 0) {
      shared.scales[8 * n + lane_id() / 4] = scale;
      shared.options[8 * n + lane_id() / 4] = RowOptions::load(args, request, row_);
    }
  }

 private:
  Row row_;
  QueryTile<kKeyDims> tile_;
  float k_scale_;
};

// Writes the split that comes `later` ones after the first of a run.
DEVICE void merge_warps(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, int later, const BlockShared& shared) {
  constexpr int kRowThreads = kThreads / 8 < kValueDims / 4 ? kThreads / 8 : kValueDims / 4;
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
    float4 outs[kValueDims / 4 / kRowThreads] = {};
#pragma unroll
    for (int i = 0; i < kValueDims / 4 / kRowThreads; ++i) {
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float* dims = shared.warps[w].result.outputs + r * kOutputPitch + first_dim;
        add_scaled(outs[i], reinterpret_cast<const float4*>(dims)[i * kRowThreads], weights[w]);
      }
    }
    outlet.writer(args, split, normaliser.lse2, first_dim == 0).write([&](auto store) {
#pragma unroll
      for (int i = 0; i < kValueDims / 4 / kRowThreads; ++i) {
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

  const PlainKeys plain(args, request);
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
      const int next_page = loader.copied_page(step + kStages, own, stage);

      StepScores scores = {};
      const auto queries = [&](int n, int i) { return shared.queries[n][i][lane_id()]; };
      UNROLL for (int run = 0; run < kKeyRuns; ++run) {
        own.stages[stage].score(run, queries, scores[run]);
      }
      apply_options(args, request, shared, plain, first_key + step * kTile, own.present[stage],
                    scores);
      softmax.cover(scores, output);
      UNROLL for (int run = 0; run < kKeyRuns; ++run) {
        Weights weights;
        softmax.weigh(scores[run], weights);
        own.stages[stage].add_values(run, weights, output);
      }

      __syncwarp();
      loader.copy(step + kStages, next_page, own, stage);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    __syncwarp();
    WarpResult& result = shared.warps[warp].result;
    Stage::store(output, result.outputs);
    softmax.store(result);
    __syncthreads();
    merge_warps(args, request, split, rows, later, shared);
    __syncthreads();
  }
}

}  // namespace decode

DECLARE_SHARED(decode::BlockShared);

KERNEL(given) {
  using namespace decode;
  // Where fp8 is widened without an instruction for it, the widest rows would spill by `read_anew`.
  constexpr bool kKeepsGiven =
      kForm == Form::kGeneral && kWidens && !kConvertsE4m3fn && kValueDims > 256;
  BlockShared& shared = *reinterpret_cast<BlockShared*>(dynamic_shared);
  const int warp = warp_id();
  const auto work = [&](const Args& args, auto& schedule, auto& request, auto& split,
                        auto& rows) INLINED {
    attend(kKeepsGiven ? given : args, schedule, request, split, rows, warp, shared);
  };
  if constexpr (kShortOfRegisters) {
    for_each_split<false, kRuns>(given, work, ParkInWarp<false>{shared.walks[warp]});
  } else {
    for_each_split<false, kRuns>(given, work);
  }
}
