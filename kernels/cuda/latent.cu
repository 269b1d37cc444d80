// The split kernel of `mla_decode` and `sparse_decode` for up to 16 rows a block.
//
// 512 output dims are too many for one warp's registers, so eight warps share each tile. For the
// scores a warp takes half of the keys and a quarter of the dims; for the output, an eighth of the
// dims. fp8 is widened in registers. Its scales multiply scores and weights, never each value.
#include "entry.cuh"
#include "folding.cuh"
#include "latent_ring.cuh"
#include "split_results.cuh"

namespace {

constexpr int kRowGroups = kRows / 8;
static_assert(kRows == 8 || kRows == 16);
static_assert(!kFolds || kRows * sizeof(TileOutput) == XSPLIT_SPREAD_BYTES);

// A slice is two parts, and 16 of the dims that only keys have.
constexpr int kSlices = 4, kSliceParts = kParts / kSlices, kTailDims = 16;
constexpr bool kHasTail = kKeyDims > kValueDims;

// In the softmax, eight threads share a row, with four keys each.
constexpr int kRowThreads = kStep / 4;
constexpr int kScorePitch = kStep + 4, kWeightPitch = kStep + 8, kOutputPitch = kValueDims + 4;
// The threads that bring a row's query, and write its result.
constexpr int kRowWorkers = XSPLIT_THREADS / kRows;
constexpr int kQueryPitch = 2 * kKeyDims + 32;
static_assert(kRows * kQueryPitch <= sizeof Stage::records);

struct Shared {
  union {
    Ring ring;
    float outputs[kRows * kOutputPitch];
  };
  float scores[kSlices][kRows * kScorePitch];
  float weights[kRows * kWeightPitch];
  float rescales[kRows];
  float kept[kFolds ? kRows : 2], added[kFolds ? kRows : 2];  // OutputFold::Weights
  float query_factors[kParts][kRows];                         // undo the scaling to float16
  uint2 tail_queries[kSlices][kRowGroups][32];                // no registers are left for them
  float2 tops_and_sums[kRows];
  RowOutlet outlets[kRows];
  Walk<kSparse> walks[kWarps];
};

DEVICE bool holds_fp8(int part) { return part * kPartDims < kFp8Dims; }

// The thread's share of its row.
DEVICE void copy_query(const char* row, char* queries) {
  const int first = threadIdx.x % kRowWorkers * 16;
  const uint32_t to = shared_address(queries) + threadIdx.x / kRowWorkers * kQueryPitch + first;
#pragma unroll
  for (int byte = 0; byte < 2 * kKeyDims; byte += 16 * kRowWorkers) {
    if (first + byte < 2 * kKeyDims) copy_async<16>(to + byte, row + first + byte, true);
  }
}

// A warp's share of the scores.
class Scorer {
 public:
  DEVICE Scorer(const Args& args, unsigned warp, const char* queries, Shared& shared)
      : slice_(warp % kSlices), first_key_(warp / kSlices * 16) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const char* row = queries + (8 * n + lane_id() / 4) * kQueryPitch;
      if (kHasTail && first_key_ == 0) {
        QueryTile<kTailDims> tail;
        tail.load(row, tail_dim(), false);
        shared.tail_queries[slice_][n][lane_id()] = tail.steps[0];
      }
#pragma unroll
      for (int i = 0; i < kSliceParts; ++i) {
        parts_[i][n].load(row, part(i) * kPartDims, is_fp8(i));
        if (!is_fp8(i)) continue;
        const float factor = parts_[i][n].rescale_to_float16(args);
        if (first_key_ == 0 && lane_id() % 4 == 0)
          shared.query_factors[part(i)][8 * n + lane_id() / 4] = factor;
      }
    }
  }

  DEVICE void score(const Stage& stage, bool fnuz, Shared& shared) const {
    const auto keys = keys_in<kPitch>(shared_address(stage.records) + first_key_ * kPitch);
    Scores scores = {};
    if constexpr (kHasTail) {
      const auto queries = [&](int n, int) { return shared.tail_queries[slice_][n][lane_id()]; };
      multiply_keys<kWide, kTailDims>(scores, keys.along(row_offset(tail_dim())), queries);
    }
#pragma unroll
    for (int i = 0; i < kSliceParts; ++i) {
      if (!is_fp8(i)) {
        multiply_keys<kWide>(scores, keys.along(row_offset(part(i) * kPartDims)), parts_[i]);
      } else if (fnuz) {
        add_fp8<Element::kE4m3fnuz>(scores, shared, stage, keys, i);
      } else {
        add_fp8<Element::kE4m3fn>(scores, shared, stage, keys, i);
      }
    }
    float* shares = shared.scores[slice_] + lane_id() % 4 * 2 * kScorePitch + own_key();
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) {
      shares[(i / 4 * 8 + i % 2) * kScorePitch + i / 2 % 2 * 8] = scores[i / 4][i % 4];
    }
  }

 private:
  using Scores = float[kRowGroups][4];

  DEVICE int part(int i) const { return slice_ * kSliceParts + i; }
  DEVICE int tail_dim() const { return kValueDims + slice_ * kTailDims; }
  DEVICE int own_key() const { return first_key_ + lane_id() / 4; }
  // Only the very last part of "v4" differs from the rest.
  DEVICE bool is_fp8(int i) const {
    return kPacked && (holds_fp8(kParts - kSliceParts + i) || slice_ < kSlices - 1);
  }

  template <Element kFp8>
  DEVICE void add_fp8(Scores& scores, const Shared& shared, const Stage& stage,
                      TileAddress<kPitch> keys, int i) const {
    Scores raw = {};
    multiply_keys<kFp8>(raw, keys.along(part(i) * kPartDims), parts_[i]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float scale = stage.scales[part(i)][own_key() + c / 2 * 8];
#pragma unroll
      for (int n = 0; n < kRowGroups; ++n) {
        const float factor = shared.query_factors[part(i)][8 * n + lane_id() % 4 * 2 + c % 2];
        scores[n][c] = fmaf(raw[n][c] * factor, scale, scores[n][c]);
      }
    }
  }

  unsigned slice_, first_key_;
  QueryTile<kPartDims> parts_[kSliceParts][kRowGroups];
};

// The running softmax of the thread's row. It sums only its own keys until the end.
struct Softmax {
  float top = kLowest, sum = 0;

  // The row sees the tile's first `visible` keys.
  DEVICE void weigh(Shared& shared, const Stage& stage, float scale, int visible) {
    const int r = threadIdx.x / kRowThreads, first = threadIdx.x % kRowThreads * 4;
    float4 total = *reinterpret_cast<const float4*>(stage.biases + first);
#pragma unroll
    for (const auto& shares : shared.scores) {
      add_scaled(total, *reinterpret_cast<const float4*>(shares + r * kScorePitch + first), scale);
    }
    float s[4] = {total.x, total.y, total.z, total.w}, new_top = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!kSparse && first + i >= visible) s[i] = -kInfinity;
      new_top = fmaxf(new_top, s[i]);
    }
#pragma unroll
    for (int reach = 1; reach < kRowThreads; reach *= 2) {
      new_top = fmaxf(new_top, __shfl_xor_sync(kAllLanes, new_top, reach));
    }
    const float rescale = fast_exp2(top - new_top);
    top = new_top;
#pragma unroll
    for (float& score : s) score = fast_exp2(score - top);
    sum = fmaf(sum, rescale, (s[0] + s[1]) + (s[2] + s[3]));
    *reinterpret_cast<float4*>(shared.weights + r * kWeightPitch + first) = {s[0], s[1], s[2],
                                                                             s[3]};
    if (first == 0) shared.rescales[r] = rescale;
  }

  // Returns the row's top and sum, and begins afresh.
  DEVICE float2 finish() {
#pragma unroll
    for (int reach = 1; reach < kRowThreads; reach *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, reach);
    }
    const float2 end = {top, sum};
    *this = {};
    return end;
  }
};

// The weights of 16 keys, as the B operand.
template <bool kFp8>
DEVICE void load_weights(const Shared& shared, const Stage& stage, int part, int first_key,
                         uint2 (&weights)[kRowGroups]) {
  const auto pair_of = [&](int n, int key) {
    const float* row = shared.weights + (8 * n + lane_id() / 4) * kWeightPitch;
    float2 p = *reinterpret_cast<const float2*>(row + key);
    if constexpr (kFp8) {
      const float2 scales = *reinterpret_cast<const float2*>(stage.scales[part] + key);
      p = {p.x * scales.x, p.y * scales.y};
    }
    return pack<kWide>(p.x, p.y);
  };
  const int key = first_key + lane_id() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) weights[n] = {pair_of(n, key), pair_of(n, key + 8)};
}

// Of the lane's two rows in group n.
DEVICE float2 own_factors(const float* of_rows, int n) {
  return *reinterpret_cast<const float2*>(of_rows + 8 * n + lane_id() % 4 * 2);
}

// A warp's part of the output.
class Output {
 public:
  DEVICE void rescale(const float* factors_of_rows) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const float2 factors = own_factors(factors_of_rows, n);
      if (!__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) continue;
#pragma unroll
      for (Half& half : halves_) half.rescale(n, factors);
    }
  }

  // Adds a step's values, and calls `done(h)` as soon as half h has them.
  template <bool kFp8, class Done>
  DEVICE void add_values(const Shared& shared, const Stage& stage, int part, bool fnuz, Done done) {
    const auto values =
        values_in<kPitch>(shared_address(stage.records)).along(row_offset(part * kPartDims));
    uint2 weights[kStep / 16][kRowGroups];
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i)
      load_weights<kFp8>(shared, stage, part, 16 * i, weights[i]);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int i = 0; i < kStep / 16; ++i) {
        if constexpr (kFp8) {
          halves_[h].add_fp8<kWide>(values.along(h * kHalfDims).down(16 * i), weights[i],
                                    ValuesAsBfloat16{fnuz});
        } else {
          halves_[h].add<kWide>(values.along(2 * h * kHalfDims).down(16 * i), weights[i]);
        }
      }
      done(h);
    }
  }

  // Adds half h of a tile's output to this one, which has been rescaled.
  DEVICE void fold(const Output& tile, int h, const Shared& shared) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      const float2 added = own_factors(shared.added, n);
#pragma unroll
      for (int i = 0; i < kHalfDims / 4; ++i) {
        float& sum = halves_[h].sums[i / 4][n][i % 4];
        sum = fmaf(tile.halves_[h].sums[i / 4][n][i % 4], i % 2 ? added.y : added.x, sum);
      }
    }
  }

  DEVICE void clear(int h) { halves_[h] = {}; }

  template <int kRowPitch>
  DEVICE void store(int h, float* rows, bool from_fp8, int live_rows = kRows) const {
    halves_[h].store<kRowPitch>(rows + h * kHalfDims, from_fp8, live_rows);
  }

 private:
  static constexpr int kHalfDims = kPartDims / 2;
  using Half = OutputTile<kHalfDims, kRowGroups>;

  Half halves_[2];
};

// Through shared memory, so that each row leaves in whole sectors.
DEVICE void write_rows(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, const Shared& shared) {
  const int r = threadIdx.x / kRowWorkers, first_dim = threadIdx.x % kRowWorkers * 4;
  if (r >= rows.live_rows(args, request)) return;
  const Normaliser normaliser(shared.tops_and_sums[r].x, shared.tops_and_sums[r].y);
  shared.outlets[r].writer(args, split, normaliser.lse2, first_dim == 0).write([&](auto store) {
#pragma unroll
    for (int i = 0; i < kValueDims; i += 4 * kRowWorkers) {
      const int dim = first_dim + i;
      const float4 sums = *reinterpret_cast<const float4*>(shared.outputs + r * kOutputPitch + dim);
      store(dim, scaled(sums, normaliser.factor));
    }
  });
}

DEVICE void attend(const Args& args, const Schedule<kSparse>& schedule, const Request& request,
                   const Split& split, const RowTile& rows, int warp, Shared& shared) {
  const LatentKeys keys(args, request, split);
  const int steps = steps_of(request, split);
  const RingLoader loader(args, keys, steps, warp, shared.ring);

  // Start every read that depends only on the schedule before waiting for any.
  const WideIndex found = loader.look_up();
  // Spare rows repeat the last live one, and are never written.
  const auto row_of = [&](int r) {
    return rows.row(args, request, min(r, rows.live_rows(args, request) - 1));
  };
  // Queries pass through the stage that is filled last.
  char* queries = shared.ring.stages[kStages - 1].records;
  copy_query(row_of(threadIdx.x / kRowWorkers).query(args), queries);
  loader.start(found);
  if (warp == kWarps - 1) record_splits(args, schedule, request, split);
  if (warp == kWarps - 2 && lane_id() < kRows && !(kFolds && split.spread))
    shared.outlets[lane_id()] = {args, split, row_of(lane_id()), 0};
  const Scorer scorer(args, warp, queries, shared);

  const bool has_row = warp < kRows * kRowThreads / 32;
  const bool has_fp8 = kPacked && (kFormat == Format::kV32 || holds_fp8(warp));
  const int visible =
      kSparse ? 0
              : visible_keys(args, request, row_of(threadIdx.x / kRowThreads)) - keys.first_key(0);
  Softmax softmax;
  OutputFold fold;
  Output output, folded;
  const auto spread_rows = [&](int step) {
    TileOutput* first = TileOutput::of(args, split.number + step / kTileSteps, rows.first_row);
    __builtin_assume(__isGlobal(first));
    return first;
  };
#pragma unroll 1
  for (int step = 0, slot = 0, previous = kStages - 1; step < steps; ++step) {
    Stage& stage = shared.ring.stages[slot];
    loader.advance(step, stage, shared.ring.stages[previous]);
    scorer.score(stage, keys.is_fnuz(step), shared);
    __syncthreads();
    const bool folds = kFolds && ((step + 1u) % kTileSteps == 0 || step == steps - 1);
    if (has_row) {
      softmax.weigh(shared, stage, args.scale * kLog2e, visible - step * kStep);
      if (folds) {
        const int r = threadIdx.x / kRowThreads;
        const float2 end = softmax.finish();
        const auto weights = fold.add(end);
        if (threadIdx.x % kRowThreads == 0) {
          shared.kept[r] = weights.kept, shared.added[r] = weights.added;
          if (split.spread && r < rows.live_rows(args, request))
            spread_rows(step)[r].top_and_sum = end;
        }
      }
    } else {
      loader.look_ahead(step, stage);
    }
    __syncthreads();
    if (!kFolds || kTileSteps > 1) output.rescale(shared.rescales);
    if (folds) folded.rescale(shared.kept);
    const auto fold_half = [&](int h) {
      if (!folds) return;
      if (split.spread) {
        constexpr int kRowPitch = sizeof(TileOutput) / sizeof(float);
        output.store<kRowPitch>(h, spread_rows(step)->sums + warp * kPartDims, has_fp8,
                                rows.live_rows(args, request));
      } else {
        folded.fold(output, h, shared);
      }
      output.clear(h);
    };
    has_fp8 ? output.add_values<true>(shared, stage, warp, keys.is_fnuz(step), fold_half)
            : output.add_values<false>(shared, stage, warp, false, fold_half);
    previous = slot;
    slot = slot == kStages - 1 ? 0 : slot + 1;
  }

  if (has_row) {
    const float2 end = kFolds ? float2{fold.top, fold.sum} : softmax.finish();
    if (threadIdx.x % kRowThreads == 0) shared.tops_and_sums[threadIdx.x / kRowThreads] = end;
  }
  __syncthreads();
  if (kFolds && split.spread) return;
#pragma unroll
  for (int h = 0; h < 2; ++h)
    (kFolds ? folded : output).store<kOutputPitch>(h, shared.outputs + warp * kPartDims, has_fp8);
  __syncthreads();
  write_rows(args, request, split, rows, shared);
  __syncthreads();
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = warp_id();
  specialised<true>(args, [&](const Args& args) {
    for_each_split<kSparse>(
        args,
        [&](auto& schedule, auto& request, auto& split, auto& rows) {
          attend(args, schedule, request, split, rows, warp, shared);
        },
        [&](const Walk<kSparse>& walk) -> auto& {
          __syncwarp();
          if (lane_id() == 0) shared.walks[warp] = walk;
          __syncwarp();
          return shared.walks[warp];
        });
  });
}
