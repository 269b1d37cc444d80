// The split kernel of `mla_decode` and `sparse_decode`.
//
// A block holds up to kRows rows. Each wave takes a quarter of the dims of every key, and uses the
// one copy in its stage as both keys and values. Between the two products the waves exchange scores
// and weights through LDS. While they work on one tile, the next are on the way to registers.
#include "hip/latent_mma/exchange.h"
#include "hip/latent_mma/keys.h"
#include "hip/shared/scoring.h"
#include "hip/shared/split_results.h"

namespace latent_mma {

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

DEVICE void attend(const Args& args, const Request& request, const Split& split,
                   const RowTile& rows, SliceStage& stage, Exchange& exchange, WaveSoftmax& softmax,
                   Output& output) {
  LatentKeys keys(args, request, split);
  QueryTile<kQuery, kSliceDims + kTailDims> queries;
  UNROLL for (int n = 0; n < kRowGroups; ++n) {
    const char* query = rows.row(args, request, own_row(n)).query(args);
    queries.load(n, query + 2 * kSliceDims * wave_id(),
                 query + 2 * (kValueDims + kTailDims * wave_id()));
  }
  RowOptions<kQuery, 1> options;
  if constexpr (!kSparse)
    options.load(args, request, 0, rows.row(args, request, own_row(softmax_group())));
  const PlainKeys plain(args, request);
  const float scale = args.scale * kLog2e;
  const int flags = args.flags;
  UNROLL for (int n = 0; kSharesWeights && n < kRowGroups; ++n) output.keep_in_accumulators(n);
  InFlight tiles[kAhead];
  UNROLL for (InFlight& tile : tiles) tile.start(keys);

  NO_UNROLL for (int step = 0; step < split.tiles();) {
    UNROLL for (InFlight& tile : tiles) {
      const Presence presence = tile.presence;
      tile.land(stage, flags & (step < split.main_tiles ? kMainFnuz : kExtraFnuz));
      tile.start(keys);
      // Leaving the loop here would lose the compiler its count of the loads in flight.
      if (kAhead > 1 && step >= split.tiles()) continue;

      Scores<kRowGroups> partial_scores;
      queries.multiply_keys(stage, partial_scores);
      Scores<1> scores;
      exchange.add_up(partial_scores, scores);
      scale_scores(scores, scale);
      const int first_key = (split.first_tile + step) * kTile;
      if (__builtin_expect(!kSparse && !plain.hold(first_key), false)) {
        options.hide_by_distance(arguments(), scores, first_key);
      }
      if (__builtin_expect(!presence.all(), false)) hide_absent(scores, presence);
      Weights<kRowGroups> weights;
      exchange.weigh(softmax, scores, output, weights);
      output.add(stage, weights);
      ++step;
    }
  }
}

DEVICE void write_rows(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, int n, const Totals& totals, const Output& output) {
  const Normaliser normaliser(totals.maxes[n], totals.sums[n]);
  if (own_row(n) >= rows.live_rows) return;
  const RowWriter writer = writer_for(args, split, rows.row(args, request, opaque(own_row(n))), 0,
                                      normaliser.lse2, thread_id() < 16);
  const auto for_each_column = [&](auto write) {
    UNROLL for (int i = 0; i < 4 * Output::kSpans; ++i) {
      write(kSliceDims * wave_id() + i / 4 * 64 + Output::column_dim(i % 4),
            output.column(n, i / 4, i % 4) * (normaliser.factor / kWeightScale<kQuery>));
    }
  };
  if (split.whole()) {
    for_each_column([&](int dim, float4 out) { writer.store_final<kQuery>(dim, out); });
  } else {
    for_each_column([&](int dim, float4 out) { writer.store_partial(dim, out); });
  }
}

KERNEL {
  SHARED SliceStage stages[kWaves];
  SHARED Exchange::Shared exchanged;
  Exchange exchange(exchanged);
  if (takes_groups(arguments()) && !has_groups(arguments())) return;
  Schedule<kSparse> schedule(arguments());
  Request request;
  Split split;
  while (schedule.next(arguments(), request, split)) {
    const RowTile rows(arguments(), request);
    if (rows.live_rows <= 0) continue;
    record_splits(arguments(), schedule, request, split);
    WaveSoftmax softmax;
    Output output;
    attend(arguments(), request, split, rows, stages[wave_id()], exchange, softmax, output);
    const Totals totals = exchange.totals(softmax);
    const Args& args = arguments();
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      write_rows(args, request, split, rows, n, totals, output);
    }
  }
}

}  // namespace latent_mma
