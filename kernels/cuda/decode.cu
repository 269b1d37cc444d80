// The split kernel of `decode`.
//
// A block holds up to kRows rows of one KV head. Each warp takes 16 keys of every tile, with a
// ring of copies and a softmax of its own, so the main loop has no block barrier. The warps are
// merged once for each split, through shared memory.
#include "paging.cuh"
#include "scoring.cuh"
#include "split_results.cuh"
#include "tiles.cuh"

namespace {

constexpr Element kCache = Element::XSPLIT_CACHE;
constexpr int kDims = XSPLIT_DIMS;
constexpr int kStages = XSPLIT_STAGES;
constexpr bool kFp8 = is_fp8(kCache);
constexpr Element kProduct = kFp8 ? Element::kFloat16 : kCache;
constexpr int kElementBytes = kFp8 ? 1 : 2;

constexpr int kWarps = XSPLIT_THREADS / 32;
constexpr int kWarpKeys = 16;
constexpr int kRowGroups = kRows / 8;
constexpr int kPitch = kDims * kElementBytes + 16;  // the padding spreads ldmatrix over the banks
constexpr int kStageBytes = 2 * kWarpKeys * kPitch;  // keys, then values
constexpr int kOutputPitch = kDims + 4;
static_assert(kTile == kWarps * kWarpKeys && kRows % 8 == 0 && kRows <= 32 && kStages >= 2);

struct alignas(16) WarpShared {
  union {
    char ring[kStages * kStageBytes];
    float outputs[kRows * kOutputPitch];
  };
  RowOptions options[kRows];
  float scales[kRows], tops[kRows], sums[kRows];
};

struct Shared {
  WarpShared warps[kWarps];
};

using Scores = float[kRowGroups][4];
using Queries = QueryTile<kDims>[kRowGroups];
using Output = OutputTile<kDims, kRowGroups>;

// Brings a warp's keys and values into its ring. Lanes 0-15 each find a key, 16-31 its value.
class Loader {
 public:
  DEVICE Loader(const Args& args, const Request& request, int kv_head, int first_key, int steps)
      : args_(args), request_(request), kv_head_(kv_head), first_key_(first_key), steps_(steps) {}

  DEVICE Index look_up(int step) const {
    const int key = own_key(step);
    return look_up_page(args_, request_, key, step < steps_ && is_attended(args_, request_, key));
  }

  DEVICE void copy(int step, Index page, uint32_t stage) const {
    if (step < steps_) {
      const bool is_key = lane_id() < kWarpKeys;
      const char* head = is_key ? args_.k + kv_head_ * args_.k_head_stride * kElementBytes
                                : args_.v + kv_head_ * args_.v_head_stride * kElementBytes;
      const char* row = key_address(
          args_, head, (is_key ? args_.k_page_stride : args_.v_page_stride) * kElementBytes,
          (is_key ? args_.k_token_stride : args_.v_token_stride) * kElementBytes, page,
          own_key(step));
      copy_rows<kDims * kElementBytes, kPitch>(stage, row, 0, args_.flags & kUnaligned);
    }
    commit_copies();
  }

 private:
  DEVICE int own_key(int step) const { return first_key_ + step * kTile + lane_id() % kWarpKeys; }

  const Args& args_;
  const Request& request_;
  int kv_head_, first_key_, steps_;
};

// The running softmax of the lane's rows. Each lane sums only its own keys until the end.
struct Softmax {
  float tops[kRowGroups][2], sums[kRowGroups][2] = {};

  DEVICE Softmax() {
#pragma unroll
    for (auto& pair : tops) pair[0] = pair[1] = kLowest;
  }

  // Turns scores into the B operand of the product with the values.
  DEVICE void weigh(const Scores& scores, Output& output, uint2 (&weights)[kRowGroups]) {
    bool rises = false;
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) rises |= scores[i / 4][i % 4] > tops[i / 4][i % 2];
    // Rare after the first tiles, and skipping it changes no bit.
    if (__any_sync(kAllLanes, rises)) raise_tops(scores, output);
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      float p[4];
#pragma unroll
      for (int c = 0; c < 4; ++c) p[c] = fast_exp2(scores[n][c] - tops[n][c % 2]);
      sums[n][0] += p[0] + p[2];
      sums[n][1] += p[1] + p[3];
      weights[n] = {transpose_matrix(pack<kProduct>(p[0], p[1])),
                    transpose_matrix(pack<kProduct>(p[2], p[3]))};
    }
  }

  DEVICE void store(WarpShared& own) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowGroups; ++i) {
      float sum = sums[i / 2][i % 2];
#pragma unroll
      for (int reach = 4; reach < 32; reach *= 2) sum += __shfl_xor_sync(kAllLanes, sum, reach);
      if (lane_id() < 4) {
        const int r = i / 2 * 8 + 2 * lane_id() + i % 2;
        own.tops[r] = tops[i / 2][i % 2];
        own.sums[r] = sum;
      }
    }
  }

 private:
  DEVICE void raise_tops(const Scores& scores, Output& output) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      float factors[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        float top = fmaxf(tops[n][c], fmaxf(scores[n][c], scores[n][c + 2]));
#pragma unroll
        for (int reach = 4; reach < 32; reach *= 2) {
          top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, reach));
        }
        factors[c] = fast_exp2(tops[n][c] - top);
        tops[n][c] = top;
        sums[n][c] *= factors[c];
      }
      output.rescale(n, {factors[0], factors[1]});
    }
  }
};

DEVICE void apply_options(const Args& args, const Request& request, const WarpShared& own,
                          int first_key, Scores& scores) {
  const auto for_each_score = [&](auto change) {
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) {
      const int r = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
      const int key = first_key + lane_id() / 4 + i / 2 % 2 * 8;
      scores[i / 4][i % 4] = change(r, key, scores[i / 4][i % 4]);
    }
  };
  for_each_score([&](int r, int, float s) { return s * own.scales[r]; });
  if (args.softcap != 0) for_each_score([&](int, int, float s) { return capped(args, s); });
  if (args.alibi_slopes) {
    for_each_score([&](int r, int key, float s) { return with_alibi(own.options[r], key, s); });
  }
  if (!PlainKeys(args, request).hold(first_key, kWarpKeys)) {
    for_each_score([&](int r, int key, float s) {
      return masked_and_biased(args, request, own.options[r], key, s);
    });
  }
}

// Each warp's share of one split, left in its shared memory.
DEVICE void attend(const Args& args, const Request& request, const Split& split,
                   const RowTile& rows, int warp, WarpShared& own) {
  const int first_key = split.first_tile * kTile + warp * kWarpKeys, steps = split.main_tiles;
  const uint32_t ring = shared_address(own.ring);
  const Loader loader(args, request, rows.kv_head, first_key, steps);

  // Start every read that depends only on the schedule before waiting for any.
  Index pages[kStages];
#pragma unroll
  for (int step = 0; step < kStages; ++step) pages[step] = loader.look_up(step);
  Index next_page = loader.look_up(kStages);
  // Spare rows repeat the last live one, and are never written.
  const int last_row = rows.live_rows(args, request) - 1;
  Queries queries;
  Row own_rows[kRowGroups];
#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) {
    own_rows[n] = rows.row(args, request, min(8 * n + lane_id() / 4, last_row));
    queries[n].load(own_rows[n].query(args), 0, kFp8);
  }
  const float k_scale = load_scale(args.k_scales, rows.kv_head * args.k_scale_stride);
#pragma unroll
  for (int step = 0; step < kStages; ++step) loader.copy(step, pages[step], ring + step * kStageBytes);

#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) {
    float scale = args.scale * k_scale * kLog2e;
    if constexpr (kFp8) scale *= queries[n].rescale_to_float16(args);
    if (lane_id() % 4 == 0) {
      own.scales[8 * n + lane_id() / 4] = scale;
      own.options[8 * n + lane_id() / 4] = RowOptions::load(args, request, own_rows[n]);
    }
  }

  Softmax softmax;
  Output output;
  uint32_t stage = ring;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const uint32_t keys = stage + matrix_offset<kPitch>(), values = keys + kWarpKeys * kPitch;

    Scores scores = {};
    multiply_keys<kCache>(scores, keys, queries);
    apply_options(args, request, own, first_key + step * kTile, scores);
    uint2 weights[kRowGroups];
    softmax.weigh(scores, output, weights);
    if constexpr (kFp8) {
      output.add_fp8<kProduct>(values, weights, ValuesAsFloat16<kCache>{});
    } else {
      output.add<kProduct>(values, weights);
    }

    __syncwarp();
    loader.copy(step + kStages, next_page, stage);
    next_page = loader.look_up(step + kStages + 1);
    stage = stage == ring + (kStages - 1) * kStageBytes ? ring : stage + kStageBytes;
  }
  output.store<kOutputPitch>(own.outputs, kFp8);
  softmax.store(own);
}

DEVICE void merge_warps(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, const Shared& shared) {
  constexpr int kRowThreads = XSPLIT_THREADS / 8 < kDims / 4 ? XSPLIT_THREADS / 8 : kDims / 4;
  const int first_dim = threadIdx.x % kRowThreads * 4, live_rows = rows.live_rows(args, request);
#pragma unroll 1
  for (int r = threadIdx.x / kRowThreads; r < live_rows; r += XSPLIT_THREADS / kRowThreads) {
    const Row row = rows.row(args, request, r);
    const RowExtras extras(args, row.head, rows.kv_head);
    float top = kLowest, sum = 0, weights[kWarps];
#pragma unroll
    for (const WarpShared& warp : shared.warps) top = fmaxf(top, warp.tops[r]);
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      weights[w] = fast_exp2(shared.warps[w].tops[r] - top);
      sum = fmaf(shared.warps[w].sums[r], weights[w], sum);
    }
    const Normaliser normaliser(top, sum);
    const RowWriter writer = writer_for(args, split, row, extras, normaliser.lse2, first_dim == 0);
#pragma unroll
    for (int i = 0; i < kDims; i += 4 * kRowThreads) {
      float4 out = {};
#pragma unroll
      for (int w = 0; w < kWarps; ++w) {
        const float* dims = shared.warps[w].outputs + r * kOutputPitch + first_dim + i;
        add_scaled(out, *reinterpret_cast<const float4*>(dims), weights[w]);
      }
      writer.store(first_dim + i, scaled(out, normaliser.factor));
    }
  }
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = warp_id();
  const RowTile rows(args);
#if XSPLIT_EARLY & 1
  let_successor_launch();
  wait_for_predecessor();
#else
  wait_for_predecessor();
  let_successor_launch();
#endif

  Schedule<false> schedule(args);
  Request request;
  Split split;
  while (schedule.next(args, request, split)) {
    if (rows.live_rows(args, request) <= 0) continue;
    attend(args, request, split, rows, warp, shared.warps[warp]);
    if (warp == kWarps - 1) record_splits(args, request, split);
    __syncthreads();
    merge_warps(args, request, split, rows, shared);
    __syncthreads();
  }
}
