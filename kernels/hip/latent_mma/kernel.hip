// The split kernel of `mla_decode` and `sparse_decode`.
//
// A block holds up to kRows rows. Each wave takes a quarter of the dims of every key, and uses the
// one copy in its stage as both keys and values. The waves add up their partial scores through LDS,
// with one barrier a tile. While they work on one tile, the next are on the way to registers.
#include "hip/latent_mma/keys.h"
#include "hip/shared/scoring.h"
#include "hip/shared/softmax.h"
#include "hip/shared/split_results.h"

namespace {

using Output = OutputTile<kSliceDims>;
using PartialScores = float4[kWaves][kRowGroups * kKeyGroups][kLanes];

struct Shared {
  SliceStage stages[kWaves];
  PartialScores partial_scores[2];  // a wave may write the next while another still reads the last
};

// Tiles on their way at once. A packed tile of 16 keys alone is too few bytes to cover the latency.
constexpr int kAhead = kFormat != Format::kPlain && kTile == 16 ? 2 : 1;

// A wave's slice of a tile, on its way from the cache.
class InFlight {
 public:
  Presence presence;

  DEVICE void start(LatentKeys& keys) {
    const char* found = keys.next(presence);
    keep_order();
    UNROLL for (int k = 0; k < kKeyGroups; ++k) slices_[k].start(found, k);
    keep_order();
  }

  DEVICE void land(SliceStage& stage, bool fnuz) const {
    sync_wave();
    if (kFormat != Format::kPlain && fnuz) {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) slices_[k].land<Element::kE4m3fnuz>(stage, k);
    } else {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) slices_[k].land<Element::kE4m3fn>(stage, k);
    }
    sync_wave();
  }

 private:
  Slice slices_[kKeyGroups];
};

// Every wave adds in the same order, so all of them get the same weights.
DEVICE void add_up_waves(Scores& scores, PartialScores& partial) {
  UNROLL for (int i = 0; i < kRowGroups * kKeyGroups; ++i) {
    partial[wave_id()][i][lane_id()] = scores[i / kKeyGroups][i % kKeyGroups];
  }
  sync_block();
  UNROLL for (int i = 0; i < kRowGroups * kKeyGroups; ++i) {
    float4 sum = partial[0][i][lane_id()];
    UNROLL for (int w = 1; w < kWaves; ++w) sum += partial[w][i][lane_id()];
    scores[i / kKeyGroups][i % kKeyGroups] = sum;
  }
}

DEVICE void attend(const Args& args, const Request& request, const Split& split,
                   const RowTile& rows, Shared& shared, int& turn, Softmax& softmax,
                   Output& output) {
  SliceStage& stage = shared.stages[wave_id()];
  LatentKeys keys(args, request, split);
  QueryTile<kSliceDims + kTailDims> queries;
  RowOptions options;
  UNROLL for (int n = 0; n < kRowGroups; ++n) {
    const Row row = rows.row(args, request, own_row(n));
    const char* query = row.query(args);
    queries.load(n, query + 2 * kSliceDims * wave_id(),
                 query + 2 * (kValueDims + kTailDims * wave_id()));
    if constexpr (!kSparse) options.load(args, request, n, row);
  }
  const PlainKeys plain(args, request);
  const float scale = args.scale * kLog2e;
  const int flags = args.flags;
  InFlight tiles[kAhead];
  UNROLL for (InFlight& tile : tiles) tile.start(keys);

  NO_UNROLL for (int step = 0; step < split.tiles();) {
    UNROLL for (InFlight& tile : tiles) {
      const Presence presence = tile.presence;
      tile.land(stage, flags & (step < split.main_tiles ? kMainFnuz : kExtraFnuz));
      tile.start(keys);
      // Leaving the loop here would lose the compiler its count of the loads in flight.
      if (kAhead > 1 && step >= split.tiles()) continue;

      Scores scores;
      queries.multiply_keys(stage, scores);
      add_up_waves(scores, shared.partial_scores[turn ^= 1]);
      scale_scores(scores, scale);
      const int first_key = (split.first_tile + step) * kTile;
      if (__builtin_expect(!kSparse && !plain.hold(first_key), false)) {
        options.hide_by_distance(arguments(), scores, first_key);
      }
      if (__builtin_expect(!presence.all(), false)) hide_absent(scores, presence);
      Weights weights;
      softmax.weigh(scores, output, weights);
      output.add(stage, weights);
      ++step;
    }
  }
}

DEVICE void write_rows(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, int n, const Softmax& softmax, const Output& output) {
  const Normaliser normaliser(softmax.top(n), softmax.sum(n));
  if (own_row(n) >= rows.live_rows) return;
  const RowWriter writer = writer_for(args, split, rows.row(args, request, opaque(own_row(n))), 0,
                                      normaliser.lse2, thread_id() < 16);
  const auto for_each_column = [&](auto write) {
    UNROLL for (int i = 0; i < 4 * Output::kSpans; ++i) {
      write(kSliceDims * wave_id() + i / 4 * 64 + Output::column_dim(i % 4),
            output.column(n, i / 4, i % 4) * normaliser.factor);
    }
  };
  if (split.whole()) {
    for_each_column([&](int dim, float4 out) { writer.store_final<kQuery>(dim, out); });
  } else {
    for_each_column([&](int dim, float4 out) { writer.store_partial(dim, out); });
  }
}

}  // namespace

KERNEL {
  SHARED Shared shared;
  Schedule<kSparse> schedule(arguments());
  Request request;
  Split split;
  int turn = 0;
  while (schedule.next(arguments(), request, split)) {
    const RowTile rows(arguments(), request);
    if (rows.live_rows <= 0) continue;
    record_splits(arguments(), schedule, request, split);
    Softmax softmax;
    Output output;
    attend(arguments(), request, split, rows, shared, turn, softmax, output);
    const Args& args = arguments();
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      write_rows(args, request, split, rows, n, softmax, output);
    }
  }
}
