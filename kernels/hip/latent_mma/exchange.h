// What the waves of a block pass each other through LDS.
//
// A wave multiplies its slice of the dims for all rows, but runs the softmax of one row group. With
// four row groups each wave has its own, and hands out its weights. With one, all waves repeat it,
// which spares a barrier. Both add the slices in the same order, and so give the same bits.
#pragma once

#include "hip/latent_mma/config.h"
#include "hip/shared/softmax.h"

namespace latent_mma {

static_assert(kRowGroups == 1 || kRowGroups == kWaves);
constexpr bool kSharesWeights = kRowGroups > 1;

using Output = OutputTile<kQuery, kSliceDims>;
using WaveSoftmax = Softmax<kQuery, 1>;

DEVICE int softmax_group() { return kSharesWeights ? wave_id() : 0; }

// Each row's running max and sum of weights, at the end of a split.
struct Totals {
  float maxes[kRowGroups], sums[kRowGroups];
};

class Exchange {
 public:
  struct Shared {
    // With one barrier a tile, a wave may write the next while another still reads the last.
    float4 partial_scores[kSharesWeights ? 1 : 2][kRowGroups][kWaves][kKeyGroups][kLanes];
    Vector<u32, 2 * kKeyGroups> weights[kRowGroups][kLanes];
    alignas(16) float factors[16][kRowGroups];
    Totals totals[16];
  };

  DEVICE explicit Exchange(Shared& shared) : shared_(shared) {}

  // From each wave's scores over its slice to the whole scores of its softmax's rows.
  DEVICE void add_up(const Scores<kRowGroups>& partial, Scores<1>& whole) {
    if constexpr (!kSharesWeights) turn_ ^= 1;
    auto& all = shared_.partial_scores[turn_];
    UNROLL for (int n = 0; n < kRowGroups; ++n) {
      UNROLL for (int k = 0; k < kKeyGroups; ++k) all[n][wave_id()][k][lane_id()] = partial[n][k];
    }
    sync_block();
    const auto& own = all[softmax_group()];
    UNROLL for (int k = 0; k < kKeyGroups; ++k) {
      whole[0][k] = own[0][k][lane_id()];
      UNROLL for (int w = 1; w < kWaves; ++w) whole[0][k] += own[w][k][lane_id()];
    }
  }

  // From those scores to the weights of all rows, with `output` rescaled to match.
  DEVICE void weigh(WaveSoftmax& softmax, const Scores<1>& scores, Output& output,
                    Weights<kRowGroups>& weights) {
    Weights<1> own;
    if constexpr (!kSharesWeights) {
      softmax.weigh(scores, own, [&](int n, float factor) { output.rescale(n, factor); });
      UNROLL for (int k = 0; k < kKeyGroups; ++k) weights[0][k] = own[0][k];
    } else {
      float own_factor = 1;
      softmax.weigh(scores, own, [&](int, float factor) { own_factor = factor; });
      __builtin_memcpy(&shared_.weights[wave_id()][lane_id()], own, sizeof(own));
      shared_.factors[own_row(0)][wave_id()] = own_factor;
      sync_block();
      float factors[kRowGroups];
      UNROLL for (int n = 0; n < kRowGroups; ++n) {
        __builtin_memcpy(weights[n], &shared_.weights[n][lane_id()], sizeof(own));
        factors[n] = shared_.factors[own_row(0)][n];
      }
      UNROLL for (int n = 0; n < kRowGroups; ++n) {
        output.keep_in_accumulators(n);
        if (__builtin_expect(ballot(factors[n] != 1) != 0, false)) {
          output.keep_in_accumulators(n);
          output.rescale(n, factors[n]);
          output.keep_in_accumulators(n);
        }
      }
    }
  }

  DEVICE Totals totals(const WaveSoftmax& softmax) {
    if constexpr (!kSharesWeights) return {{softmax.running_max(0)}, {softmax.sum(0)}};
    Totals& all = shared_.totals[own_row(0)];
    sync_block();  // a split with no tile has no other barrier after the last one's reads
    all.maxes[softmax_group()] = softmax.running_max(0);
    all.sums[softmax_group()] = softmax.sum(0);
    sync_block();
    return all;
  }

 private:
  Shared& shared_;
  int turn_ = 0;
};

}  // namespace latent_mma
