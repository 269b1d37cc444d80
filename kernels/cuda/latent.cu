// The split kernel of `mla_decode` and `sparse_decode` for up to 16 rows a block.
//
// 512 output dims are too many for one warp's registers, so the warps share a tile's keys and
// divide its dims. Each copies and reads only its own slice; they meet to add up the scores.
// fp8 is widened in registers. Its scales multiply the scores and the weights, never each value.
#include "entry.cuh"
#include "latent_keys.cuh"
#include "split_results.cuh"
#include "tiles.cuh"

namespace {

constexpr int kStages = XSPLIT_STAGES;
constexpr int kWarps = XSPLIT_THREADS / 32;
constexpr int kRowGroups = kRows / 8;
constexpr int kKeyGroups = kTile / 16;
constexpr bool kPacked = kFormat != Format::kPlain;
static_assert((kWarps == 4 || kWarps == 8) && kTile == 32 && (kRows == 8 || kRows == 16));

// A warp's slice: parts of 64 value dims, and for the first four, 16 of the dims that only keys
// have.
constexpr int kPartDims = 64;
constexpr int kSliceDims = kValueDims / kWarps;
constexpr int kParts = kSliceDims / kPartDims;
constexpr int kTailDims = 16;

// A row is the token's record.
constexpr int kPitch = kRecordBytes + (kFormat == Format::kV32 ? 0 : 16);
constexpr int kStageBytes = kTile * kPitch;
static_assert(kPitch % 32 == 16, "ldmatrix needs an odd pitch in 16-byte units");

// In the softmax, eight threads share a row, with four keys each.
constexpr int kRowThreads = kTile / 4;
constexpr int kScorePitch = kTile + 4, kWeightPitch = kTile + 8, kOutputPitch = kValueDims + 4;

// What a warp keeps beside each stage of the ring, with an entry for each key.
struct alignas(16) StageNotes {
  WideIndex next_found[kTile];           // for the step that will refill the stage
  uint32_t scales[kPacked ? kTile : 1];  // the word of the cache that holds the slice's
  uint32_t present;
};

struct alignas(16) Shared {
  union {
    char ring[kStages * kStageBytes];
    float outputs[kRows * kOutputPitch];
  };
  float scores[kWarps][kRows * kScorePitch];
  float weights[kRows * kWeightPitch];
  float rescales[kRows];
  float2 tops_and_sums[kRows];
  StageNotes notes[kWarps][kStages];
};

using Scores = float[kKeyGroups][kRowGroups][4];

struct Slice {
  int warp;

  DEVICE int first_dim(int part) const { return warp * kSliceDims + part * kPartDims; }
  DEVICE int tail_dim() const { return kValueDims + warp * kTailDims; }
  DEVICE bool has_tail() const { return kKeyDims > kValueDims && (kWarps == 4 || warp < 4); }
  // Only the very last part of "v4" differs from the rest.
  DEVICE bool is_fp8(int part) const {
    return kPacked && (kFormat == Format::kV32 || part < kParts - 1 || warp < kWarps - 1);
  }

  DEVICE float scale(const StageNotes& notes, int key, int part) const {
    if constexpr (kFormat == Format::kV32) return __uint_as_float(notes.scales[key]);
    return power_of_two(notes.scales[key] >> (warp * kParts + part) % 4 * 8 & 0xff);
  }

  // Lane i brings key i.
  DEVICE void copy(uint32_t stage, StageNotes& notes, LatentKey key, bool unaligned) const {
    const auto copy_bytes = [&]<int kBytes>(int first) {
      copy_rows<kBytes, kPitch>(stage + first, key.record, first, unaligned);
    };
    const uint32_t present = __ballot_sync(kAllLanes, key.record.present);
    if (lane_id() == 0) notes.present = present;
    const int first = record_offset(first_dim(0));
    if constexpr (kPacked) {
      copy_bytes.operator()<kSliceDims>(first);
      if (!is_fp8(kParts - 1)) copy_bytes.operator()<kPartDims>(first + kSliceDims);
      constexpr int kWordDims = kFormat == Format::kV4 ? 256 : 128;
      const uint32_t word = shared_address(notes.scales + lane_id());
      const char* scales = key.scales + first_dim(0) / kWordDims * 4;
      if (unaligned) {
        copy_row_unaligned(word, scales, 4, key.record.present);
      } else {
        copy_async<4>(word, scales, key.record.present);
      }
    } else {
      copy_bytes.operator()<2 * kSliceDims>(first);
    }
    if (has_tail()) copy_bytes.operator()<2 * kTailDims>(record_offset(tail_dim()));
  }
};

struct Queries {
  QueryTile<kPartDims> parts[kParts][kRowGroups];
  QueryTile<kTailDims> tail[kRowGroups];
  float2 factors[kParts][kRowGroups];  // undo the scaling to float16, for rows 2t and 2t + 1

  DEVICE void load(int n, const char* row, Slice slice) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      parts[part][n].load(row, slice.first_dim(part), slice.is_fp8(part));
    }
    if (slice.has_tail()) tail[n].load(row, slice.tail_dim(), false);
  }

  DEVICE void prepare_for_fp8(const Args& args, Slice slice) {
#pragma unroll
    for (int i = 0; i < kParts * kRowGroups; ++i) {
      const int part = i % kParts, n = i / kParts, lane = lane_id() % 4 * 8;
      const float factor = slice.is_fp8(part) ? parts[part][n].rescale_to_float16(args) : 1;
      factors[part][n] = {__shfl_sync(kAllLanes, factor, lane),
                          __shfl_sync(kAllLanes, factor, lane + 4)};
    }
  }
};

template <Element kFp8>
DEVICE void add_fp8_scores(Scores& scores, const char* stage, const StageNotes& notes, Slice slice,
                           int part, const Queries& queries) {
  const uint32_t keys = shared_address(stage) + keys_offset<kPitch>() + slice.first_dim(part);
#pragma unroll
  for (int m = 0; m < kKeyGroups; ++m) {
    float raw[kRowGroups][4] = {};
    multiply_keys<kFp8>(raw, keys + 16 * m * kPitch, queries.parts[part]);
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float scale = slice.scale(notes, 16 * m + lane_id() / 4 + c / 2 * 8, part);
#pragma unroll
      for (int n = 0; n < kRowGroups; ++n) {
        const float2 factors = queries.factors[part][n];
        scores[m][n][c] = fmaf(raw[n][c] * (c % 2 ? factors.y : factors.x), scale, scores[m][n][c]);
      }
    }
  }
}

// The slice's share of every score of a tile.
DEVICE void score_slice(const char* stage, const StageNotes& notes, Slice slice,
                        const Queries& queries, bool fnuz, float* shares) {
  Scores scores = {};
  const auto add_wide_scores = [&](int dim, const auto& tiles) {
    const uint32_t keys = shared_address(stage) + keys_offset<kPitch>() + record_offset(dim);
#pragma unroll
    for (int m = 0; m < kKeyGroups; ++m)
      multiply_keys<kWide>(scores[m], keys + 16 * m * kPitch, tiles);
  };
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (!slice.is_fp8(part)) {
      add_wide_scores(slice.first_dim(part), queries.parts[part]);
    } else if (fnuz) {
      add_fp8_scores<Element::kE4m3fnuz>(scores, stage, notes, slice, part, queries);
    } else {
      add_fp8_scores<Element::kE4m3fn>(scores, stage, notes, slice, part, queries);
    }
  }
  if (slice.has_tail()) add_wide_scores(slice.tail_dim(), queries.tail);
  shares += lane_id() % 4 * 2 * kScorePitch + lane_id() / 4;
#pragma unroll
  for (int i = 0; i < 4 * kKeyGroups * kRowGroups; ++i) {
    const int c = i % 4, n = i / 4 % kRowGroups, m = i / 4 / kRowGroups;
    shares[(8 * n + c % 2) * kScorePitch + 16 * m + c / 2 * 8] = scores[m][n][c];
  }
}

// The running softmax of the thread's row. It sums only its own keys until the end.
struct Softmax {
  float top = kLowest, sum = 0;

  // `visible` has a bit for each key of the tile.
  DEVICE void weigh(Shared& shared, float scale, uint32_t visible) {
    const int r = threadIdx.x / kRowThreads, first = threadIdx.x % kRowThreads * 4;
    float4 total = {};
#pragma unroll
    for (const auto& shares : shared.scores) {
      add_scaled(total, *reinterpret_cast<const float4*>(shares + r * kScorePitch + first), scale);
    }
    float s[4] = {total.x, total.y, total.z, total.w}, new_top = top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!(visible >> first & 1 << i)) s[i] = -kInfinity;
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

  DEVICE void store(Shared& shared) {
#pragma unroll
    for (int reach = 1; reach < kRowThreads; reach *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, reach);
    if (threadIdx.x % kRowThreads == 0)
      shared.tops_and_sums[threadIdx.x / kRowThreads] = {top, sum};
  }
};

using Output = OutputTile<kPartDims, kRowGroups>[kParts];

DEVICE void add_values(Output& output, const Shared& shared, const char* stage,
                       const StageNotes& notes, Slice slice, bool fnuz) {
  const int g = lane_id() / 4, pair = lane_id() % 4 * 2;
#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) {
    const float2 factors = *reinterpret_cast<const float2*>(shared.rescales + 8 * n + pair);
    if (__any_sync(kAllLanes, factors.x != 1 || factors.y != 1)) {
#pragma unroll
      for (auto& part : output) part.rescale(n, factors);
    }
  }
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const auto add_part = [&]<bool kFp8>() {
#pragma unroll
      for (int m = 0; m < kKeyGroups; ++m) {
        const auto weights_of = [&](int n, int key) {
          float2 p =
              *reinterpret_cast<const float2*>(shared.weights + (8 * n + g) * kWeightPitch + key);
          if (kFp8)
            p = {p.x * slice.scale(notes, key, part), p.y * slice.scale(notes, key + 1, part)};
          return pack<kWide>(p.x, p.y);
        };
        uint2 weights[kRowGroups];
#pragma unroll
        for (int n = 0; n < kRowGroups; ++n) {
          weights[n] = {weights_of(n, 16 * m + pair), weights_of(n, 16 * m + pair + 8)};
        }
        const uint32_t values = shared_address(stage) + values_offset<kPitch>() + 16 * m * kPitch +
                                record_offset(slice.first_dim(part));
        if constexpr (kFp8) {
          output[part].add_fp8<kWide>(values, weights, ValuesAsBfloat16{fnuz});
        } else {
          output[part].add<kWide>(values, weights);
        }
      }
    };
    slice.is_fp8(part) ? add_part.operator()<true>() : add_part.operator()<false>();
  }
}

DEVICE void attend(const Args& args, const Schedule<kSparse>& schedule, const Request& request,
                   const Split& split, const RowTile& rows, Slice slice, Shared& shared) {
  const LatentKeys keys(args, request, split);
  const auto copy = [&](int step, WideIndex found, int slot) {
    if (step < split.tiles()) {
      StageNotes& notes = shared.notes[slice.warp][slot];
      slice.copy(shared_address(shared.ring) + slot * kStageBytes, notes,
                 keys.locate(step, lane_id(), found), args.flags & kUnaligned);
      keys.copy_entry(step + kStages, lane_id(), notes.next_found[lane_id()]);
    }
    commit_copies();
  };

  // Start every read that depends only on the schedule before waiting for any.
  WideIndex found[kStages];
#pragma unroll
  for (int step = 0; step < kStages; ++step) found[step] = keys.look_up(step, lane_id());
  // Spare rows repeat the last live one, and are never written.
  const int last_row = rows.live_rows(args, request) - 1;
  Queries queries;
#pragma unroll
  for (int n = 0; n < kRowGroups; ++n) {
    const Row row = rows.row(args, request, min(8 * n + lane_id() / 4, last_row));
    queries.load(n, row.query(args), slice);
  }
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    copy(step, found[0], step);
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i) found[i] = found[i + 1];
  }
  if (slice.warp == kWarps - 1) record_splits(args, schedule, request, split);
  const Row own_row =
      rows.row(args, request, min(static_cast<int>(threadIdx.x) / kRowThreads, last_row));
  constexpr int kRowWriters = XSPLIT_THREADS / kRows;
  const int written = threadIdx.x / kRowWriters, first_dim = threadIdx.x % kRowWriters * 4;
  const Row written_row = rows.row(args, request, min(written, last_row));
  const RowExtras extras(args, written_row.head, 0);
  if constexpr (kPacked) queries.prepare_for_fp8(args, slice);

  const bool has_row = slice.warp < kRows * kRowThreads / 32;
  Softmax softmax;
  Output output;
#pragma unroll 1
  for (int step = 0, slot = 0; step < split.tiles(); ++step) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
    const char* stage = shared.ring + slot * kStageBytes;
    const StageNotes& notes = shared.notes[slice.warp][slot];
    score_slice(stage, notes, slice, queries, keys.is_fnuz(step), shared.scores[slice.warp]);
    __syncthreads();
    if (has_row) {
      uint32_t visible = notes.present;
      if constexpr (!kSparse) {
        const int count = visible_keys(args, request, own_row) - keys.first_key(step);
        visible &= (1ull << clamp(count, 0, kTile)) - 1;
      }
      softmax.weigh(shared, args.scale * kLog2e, visible);
    }
    __syncthreads();
    add_values(output, shared, stage, notes, slice, keys.is_fnuz(step));

    __syncwarp();
    copy(step + kStages, keys.copied_entry(step + kStages, lane_id(), notes.next_found[lane_id()]),
         slot);
    slot = slot == kStages - 1 ? 0 : slot + 1;
  }

  // Through shared memory, so that each row leaves in whole sectors.
  __syncthreads();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    output[part].store<kOutputPitch>(shared.outputs + slice.first_dim(part), slice.is_fp8(part));
  }
  if (has_row) softmax.store(shared);
  __syncthreads();
  if (written <= last_row) {
    const Normaliser normaliser(shared.tops_and_sums[written].x, shared.tops_and_sums[written].y);
    const auto* dims =
        reinterpret_cast<const float4*>(shared.outputs + written * kOutputPitch + first_dim);
    writer_for(args, split, written_row, extras, normaliser.lse2, first_dim == 0)
        .write([&](auto store) {
#pragma unroll
          for (int i = 0; i < kValueDims / 4; i += kRowWriters)
            store(first_dim + 4 * i, scaled(dims[i], normaliser.factor));
        });
  }
  __syncthreads();
}

}  // namespace

DECLARE_SHARED(Shared);

KERNEL {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const Slice slice{warp_id()};
  specialised<true>(args, [&](const Args& args) {
    for_each_split<kSparse>(args, [&](auto& schedule, auto& request, auto& split, auto& rows) {
      attend(args, schedule, request, split, rows, slice, shared);
    });
  });
}
