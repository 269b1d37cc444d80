// The split kernel of `mla_decode` and `sparse_decode` for up to 32 rows a block.
//
// 512 output dims are too many for one warp's registers, so eight warps share each step. For the
// scores a warp takes half of the keys and a quarter of the dims; for the output, an eighth of the
// dims. fp8 is widened in registers. Its scales multiply scores and weights, and not each value.
#include "cuda/fold/tile_output.cuh"
#include "cuda/latent_mma/folding.cuh"
#include "cuda/latent_mma/scorer.cuh"
#include "cuda/latent_mma/softmax.cuh"

namespace latent_mma {

using fold::TileOutput;
static_assert(!kFolds || kRows * sizeof(TileOutput) == kSpreadBytes);

// Copies the thread's share of its row's query.
DEVICE void copy_query(const char* row, char* queries) {
  const int first = threadIdx.x % kRowWorkers * 16;
  const uint32_t to = shared_address(queries) + threadIdx.x / kRowWorkers * kQueryPitch + first;
#pragma unroll
  for (int byte = 0; byte < 2 * kKeyDims; byte += 16 * kRowWorkers) {
    if (first + byte < 2 * kKeyDims) copy_async<16>(to + byte, row + first + byte, true);
  }
}

// The output passes through shared memory, so that each row leaves in whole sectors.
DEVICE void write_rows(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, const StepMemory& shared) {
  const int r = threadIdx.x / kRowWorkers, first_dim = threadIdx.x % kRowWorkers * 4;
  if (r >= rows.live_rows(args, request)) return;
  const Normaliser normaliser(shared.maxima_and_sums[r].x, shared.maxima_and_sums[r].y);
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
                   const Split& split, const RowTile& rows, int warp, StepMemory& shared) {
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

  const bool has_row = warp < kRowsAtOnce * kRowThreads / kLanes;
  const bool has_fp8 = kFp8Dims >= kValueDims || (kPacked && holds_fp8(warp));
  const Values values(warp);
  int visible[kOwnRows];
  UNROLL for (int n = 0; n < kOwnRows; ++n) {
    visible[n] =
        kSparse ? 0 : visible_keys(args, request, row_of(softmax_row(n))) - keys.first_key(0);
  }
  Softmax softmax;
  Output output;  // where the kernel folds, of this tile alone
  fold::OutputFold tiles;
  FoldedOutput folded(shared);
  const auto spread_rows = [&](int step) {
    TileOutput* first = TileOutput::of(args, split.number + step / kTileSteps, rows.first_row);
    __builtin_assume(__isGlobal(first));
    return first;
  };
  Stage* const stages = shared.ring.stages;
  if (kLoadsAside && steps > 0) loader.await(0, stages[0], stages[kStages - 1]);
#pragma unroll 1
  for (int step = 0, slot = 0, previous = kStages - 1; step < steps; ++step) {
    Stage& stage = stages[slot];
    const int next = slot == kStages - 1 ? 0 : slot + 1;
    if (!kLoadsAside) loader.await(step, stage, stages[previous]);
    scorer.score(stage, keys.is_fnuz(step), keys.is_fp4(step), shared);
    __syncthreads();
    const bool folds = kFolds && ((step + 1u) % kTileSteps == 0 || step == steps - 1);
    bool rescales = false;
    if (has_row) {
      rescales = softmax.weigh(shared, stage, [&](int n) { return visible[n] - step * kStep; });
      if (folds) {
        const int r = softmax_row();
        const float2 end = softmax.finish();
        const auto weights = tiles.add(end);
        if (threadIdx.x % kRowThreads == 0) {
          shared.kept[r] = weights.kept, shared.added[r] = weights.added;
          if (split.spread && r < rows.live_rows(args, request))
            spread_rows(step)[r].max_and_sum = end;
        }
      }
    } else {
      loader.work_aside(step, stages[previous], stages[next]);
    }
    // A folding kernel's maxima rise in too many steps for a vote to pay.
    if constexpr (kFolds) {
      __syncthreads();
      output.rescale(shared.rescales);
    } else if (!__syncthreads_and(!rescales)) {
      output.rescale(shared.rescales);
    }
    const auto fold_half = [&](int h) {
      if (!folds) return;
      if (split.spread) {
        constexpr int kRowPitch = sizeof(TileOutput) / sizeof(float);
        output.store<kRowPitch>(h, spread_rows(step)->sums + warp * kPartDims, has_fp8,
                                rows.live_rows(args, request));
      } else {
        folded.add_half(h, output, shared);
      }
      output.clear(h);
    };
    if (keys.is_fp4(step)) {
      output.add_values<Stored::kFp4>(shared, stage, values, false, fold_half);
    } else if (has_fp8) {
      output.add_values<Stored::kFp8>(shared, stage, values, keys.is_fnuz(step), fold_half);
    } else {
      output.add_values<Stored::kWide>(shared, stage, values, false, fold_half);
    }
    previous = slot, slot = next;
  }

  UNROLL for (int n = 0; n < kOwnRows && has_row; ++n) {
    const float2 end = kFolds ? float2{tiles.running_max, tiles.sum} : softmax.finish(n);
    if (threadIdx.x % kRowThreads == 0) shared.maxima_and_sums[softmax_row(n)] = end;
  }
  __syncthreads();
  if (kFolds && split.spread) return;
  if (kFolds) folded.copy_to(output);
#pragma unroll
  for (int h = 0; h < 2; ++h)
    output.store<kOutputPitch>(h, shared.outputs + warp * kPartDims, has_fp8);
  __syncthreads();
  write_rows(args, request, split, rows, shared);
  __syncthreads();
}

}  // namespace latent_mma

DECLARE_SHARED(latent_mma::StepMemory);

KERNEL(args) {
  using namespace latent_mma;
  StepMemory& shared = *reinterpret_cast<StepMemory*>(dynamic_shared);
  const int warp = warp_id();
  for_each_split<kSparse>(
      args,
      [&](const Args& args, auto& schedule, auto& request, auto& split, auto& rows)
          INLINED { attend(args, schedule, request, split, rows, warp, shared); },
      ParkInWarp<kSparse>{shared.walks[warp]});
}
