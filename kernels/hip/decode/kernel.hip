// The split kernel of `decode`.
//
// A block holds up to kRows rows of one KV head. Its waves take turns at the tiles, each with a
// stage and a softmax of its own, so the main loop has no barrier. While a wave works on one tile,
// its next is on the way to registers. The waves are merged once for each split, through LDS.
#include "hip/decode/config.h"
#include "hip/shared/paging.h"
#include "hip/shared/scoring.h"
#include "hip/shared/softmax.h"
#include "hip/shared/split_results.h"

namespace decode {

constexpr int kLoads = kDims * kElementBytes / kLoadBytes;  // of one key
constexpr int kRound = kWaves * kTile;                      // keys from a wave's tile to its next

using Output = OutputTile<kQuery, kDims>;
using Options = RowOptions<kQuery, kRowGroups>;
using WaveSoftmax = Softmax<kQuery, kRowGroups>;

struct WaveShared {
  union {
    Stage<kDims> stage;      // the keys, and then the values
    float4 outputs[16][17];  // one span of one row group, padded
  };
  float maxes[16], sums[16];
};

// The keys or the values of a tile, on their way from the cache.
class InFlight {
 public:
  DEVICE void start(const char* found, int plane) {
    UNROLL for (int k = 0; k < kKeyGroups; ++k) {
      const char* part = shared_find(found, k, plane) + 16 * loaded_part();
      UNROLL for (int i = 0; i < kLoads; ++i) parts_[k][i] = load<u32x4>(part + kLoadBytes * i);
    }
    keep_order();
  }

  DEVICE void land(Stage<kDims>& stage) const {
    sync_wave();
    UNROLL for (int k = 0; k < kKeyGroups; ++k) {
      UNROLL for (int i = 0; i < kLoads; ++i) {
        if constexpr (is_fp8(kCache)) {
          stage.put(k, i, parts_[k][i], [](u32 bytes) { return widen<kCache, kQuery>(bytes); });
        } else {
          stage.put(k, i, parts_[k][i]);
        }
      }
    }
    sync_wave();
  }

 private:
  u32x4 parts_[kKeyGroups][kLoads];
};

constexpr int kKeyPlane = 0, kValuePlane = 1;

DEVICE Plane own_plane(const Args& args, int kv_head) {
  const auto plane = [=](const char* cache, u64 page, u64 token, u64 head) {
    return Plane{cache + kv_head * head * kElementBytes, page * kElementBytes,
                 token * kElementBytes};
  };
  const Plane keys = plane(args.k, args.k_page_stride, args.k_token_stride, args.k_head_stride);
  const Plane values = plane(args.v, args.v_page_stride, args.v_token_stride, args.v_head_stride);
  return sought_plane() == kKeyPlane ? keys : values;
}

// Walks over a wave's tiles, with the page table read one tile ahead.
class Locator {
 public:
  const char* found;
  Presence presence;

  DEVICE Locator(const Args& args, const Request& request, const Split& split, int kv_head,
                 int first_key)
      : request_(request),
        table_(args, request, split),
        plane_(own_plane(args, kv_head)),
        first_draft_(args.draft_mask ? request.first_draft() : __INT_MAX__),
        lookup_(table_.look_up(first_key + sought_key())) {}

  DEVICE void move_to(int first_key) {
    Place place = table_.checked(lookup_);
    if (__builtin_expect(first_key + kTile > first_draft_, false)) {
      place.present &= !is_unused_draft(arguments(), request_, opaque(first_key + sought_key()));
    }
    found = plane_.at(place);
    presence = {ballot(place.present)};
    lookup_ = table_.look_up(first_key + kRound + sought_key());
    keep_order();
  }

 private:
  const Request& request_;
  PageTable table_;
  Plane plane_;
  int first_draft_;
  PageTable::Lookup lookup_;
};

DEVICE void mask_and_bias(const Args& args, const Request& request, const RowTile& rows,
                          const Options& options, int first_key, Scores<kRowGroups>& scores) {
  if (args.draft_mask) return options.hide_by_tree(args, request, scores, first_key);
  if (args.bias_extent) options.add_bias(args, request, rows, scores, first_key);
  options.hide_by_distance(args, scores, first_key);
}

// One wave's share of a split.
DEVICE void attend(const Args& args, const Request& request, const Split& split,
                   const RowTile& rows, Stage<kDims>& stage, WaveSoftmax& softmax, Output& output) {
  // A tile's wave depends on its position alone, so that hidden tiles do not move the others.
  int first_key = (split.first_tile + (wave_id() - split.first_tile) % kWaves) * kTile;
  const int end = (split.first_tile + split.main_tiles) * kTile;
  if (first_key >= end) return;

  Locator locator(args, request, split, rows.kv_head, first_key);
  QueryTile<kQuery, kDims> queries;
  Options options;
  UNROLL for (int n = 0; n < kRowGroups; ++n) {
    const Row row = rows.row(args, request, own_row(n));
    queries.load(n, row.query(args));
    options.load(args, request, n, row);
  }
  const float k_scale = load_scale(args.k_scales, rows.kv_head * args.k_scale_stride);
  const float scale = args.scale * k_scale * (kShortfall<kCache> * kLog2e);
  const float softcap = args.softcap;
  const bool alibi = args.alibi_slopes;
  const PlainKeys plain(args, request);
  InFlight keys, values;
  locator.move_to(first_key);
  keys.start(locator.found, kKeyPlane);
  values.start(locator.found, kValuePlane);

  NO_UNROLL for (; first_key < end; first_key += kRound) {
    const Presence presence = locator.presence;
    locator.move_to(first_key + kRound);
    keys.land(stage);
    keys.start(locator.found, kKeyPlane);

    Scores<kRowGroups> scores;
    queries.multiply_keys(stage, scores);
    scale_scores(scores, scale);
    if (softcap != 0) cap_scores(scores, softcap);
    if (alibi) options.add_alibi(scores, first_key);
    if (__builtin_expect(!plain.hold(first_key) || !presence.all(), false)) {
      mask_and_bias(arguments(), request, rows, options, first_key, scores);
      hide_absent(scores, presence);
    }
    Weights<kRowGroups> weights;
    softmax.weigh(scores, weights, [&](int n, float factor) { output.rescale(n, factor); });

    values.land(stage);
    values.start(locator.found, kValuePlane);
    output.add(stage, weights);
  }
}

// Sixteen threads finish each row of a row group, one column of a span each.
DEVICE void merge_waves(const Args& args, const Request& request, const Split& split,
                        const RowTile& rows, int n, const WaveSoftmax& softmax,
                        const Output& output, WaveShared (&shared)[kWaves]) {
  WaveShared& own = shared[wave_id()];
  const auto share_span = [&](int span) {
    UNROLL for (int i = 0; i < 4; ++i) {
      own.outputs[own_row(0)][Output::column_dim(i) / 4] = output.column(n, span, i);
    }
    sync_block();
  };
  sync_wave();
  own.maxes[own_row(0)] = softmax.running_max(n);
  own.sums[own_row(0)] = softmax.sum(n);
  share_span(0);

  const u32 thread = opaque(thread_id());
  const int r = thread / 16, column = thread % 16;
  const bool live = 16 * n + r < rows.live_rows;
  float largest = kLowest, sum = 0, weights[kWaves];
  UNROLL for (const WaveShared& wave : shared) largest = max(largest, wave.maxes[r]);
  UNROLL for (int w = 0; w < kWaves; ++w) {
    weights[w] = fast_exp2(shared[w].maxes[r] - largest);
    sum = fma(shared[w].sums[r], weights[w], sum);
  }
  const Normaliser normaliser(largest, sum);
  const RowWriter writer = writer_for(args, split, rows.row(args, request, 16 * n + r),
                                      rows.kv_head, normaliser.lse2, live && column == 0);
  UNROLL for (int span = 0; span < Output::kSpans; ++span) {
    if (span) share_span(span);
    float4 out = 0;
    UNROLL for (int w = 0; w < kWaves; ++w) {
      out = add_scaled(out, shared[w].outputs[r][column], weights[w]);
    }
    out *= normaliser.factor * (kShortfall<kCache> / kWeightScale<kQuery>);
    const int dim = 64 * span + 4 * column;
    if (live) split.whole() ? writer.store_final<kQuery>(dim, out) : writer.store_partial(dim, out);
    sync_block();
  }
}

KERNEL {
  SHARED WaveShared shared[kWaves];
  if (takes_groups(arguments()) && !has_groups(arguments())) return;
  Schedule</*kSparse=*/false> schedule(arguments());
  Request request;
  Split split;
  while (schedule.next(arguments(), request, split)) {
    const RowTile rows(arguments(), request);
    if (rows.live_rows <= 0) continue;
    record_splits(arguments(), schedule, request, split);
    WaveSoftmax softmax;
    Output output;
    attend(arguments(), request, split, rows, shared[wave_id()].stage, softmax, output);
    const Args& args = arguments();
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      if (16 * n < rows.live_rows) {
        merge_waves(args, request, split, rows, n, softmax, output, shared);
      }
    }
  }
}

}  // namespace decode
