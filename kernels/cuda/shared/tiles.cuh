// Tiles of keys in shared memory, and their products on the tensor cores.
//
// Keys lie on the M axis of mma.m16n8k16 and query rows on N, so rows are padded to 8, not to 64.
// A lane therefore holds scores of keys g and g + 8, and outputs of two dims, for rows 2t and 2t
// + 1.
#pragma once

#include "common/operands.h"
#include "cuda/ptx/sm90.cuh"
#include "cuda/shared/e4m3fn.cuh"

constexpr bool is_fp8(Element type) { return type > Element::kFloat16; }

// Whether a format is widened by place_e4m3fn(), for want of an instruction.
template <Element kType>
constexpr bool kPlaced = kType == Element::kE4m3fn && !kConvertsE4m3fn;

// Bytes 0 and 1 of `word`, or 2 and 3, as exactly the same values in float16.
template <Element kType, bool kHigh>
DEVICE uint32_t widen_to_float16(uint32_t word) {
  if constexpr (kPlaced<kType>) {
    const uint32_t placed = place_e4m3fn(permute_bytes(word, kHigh ? 0x4342 : 0x4140));
    return multiply_pairs<Element::kFloat16>(placed, 0x5c005c00);
  } else if constexpr (kType == Element::kE4m3fn) {
    return convert_e4m3fn_to_float16<kHigh>(word);
  } else if constexpr (kType == Element::kE5m2) {
    return permute_bytes(word, kHigh ? 0x3424 : 0x1404);
  } else {
    static_assert(kType == Element::kE4m3fnuz);
    // In float16's fields the bits mean 2^-7 of the value. What would be -0 is this format's NaN.
    const uint32_t bits = permute_bytes(word, kHigh ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80;
    const uint32_t is_nan = bits & ~((bits & 0x7fff7fff) + 0x7fff7fff) & 0x80008000;
    return multiply_pairs<Element::kFloat16>(bits | permute_bytes(is_nan, 0xbb99), 0x58005800);
  }
}

// The same over kShortfall, which the caller puts right once, in the sum of many products.
template <Element kType>
constexpr float kShortfall = kPlaced<kType> ? kPlacedE4m3fnShortfall : 1;

template <Element kType, bool kHigh>
DEVICE uint32_t widen_short(uint32_t word) {
  if constexpr (kPlaced<kType>) {
    return place_e4m3fn(permute_bytes(word, kHigh ? 0x4342 : 0x4140));
  } else {
    return widen_to_float16<kType, kHigh>(word);
  }
}

// Two bytes of either e4m3 format as bfloat16, times 2^-120 (e4m3fn) or 2^-119. NaN is lost.
template <int kLowByte, int kHighByte>
DEVICE uint32_t e4m3_bits_as_bfloat16(uint32_t word) {
  constexpr uint32_t kSignExtended = 0x8080 + 0x1100 * kHighByte + 0x11 * kLowByte;
  return permute_bytes(word, kSignExtended) << 4 & 0x87f087f0;
}

// An address in rows of kPitch bytes. Eight rows must put the same 16 bytes in different banks, so
// each row permutes its chunks within 128 bytes. Padding the rows would do too, but a copy whose
// sectors straddle those of shared memory fetches each twice. Only odd pitches stay unpermuted.
template <int kPitch>
struct TileAddress {
  static constexpr bool kPermuted = kPitch % 64 == 0;
  static_assert(kPitch == 64 || kPitch % 128 == 0 || kPitch % 32 == 16);
  uint32_t bits;

  DEVICE static unsigned permutation(unsigned row) {
    return !kPermuted ? 0 : kPitch == 64 ? row / 2 % 4 * 16 : row % 8 * 16;
  }

  // `tile` is a multiple of 128.
  DEVICE static TileAddress of(uint32_t tile, unsigned row, unsigned chunk) {
    return {tile + (row * kPitch + (16 * chunk ^ permutation(row)))};
  }

  // Neither move may carry out of a row's permuted bits, or of the row's number modulo 8.
  DEVICE TileAddress along(unsigned bytes) const {
    return {kPermuted ? (bits ^ bytes % 128) + bytes / 128 * 128 : bits + bytes};
  }
  DEVICE TileAddress down(unsigned rows) const {
    return {(bits ^ permutation(rows)) + rows * kPitch};
  }
};

// Copies from a cache that allows no wide loads.
DEVICE void copy_unaligned(uint32_t to, const char* from, int bytes, bool present) {
#pragma unroll 1
  for (int i = 0; i < bytes; i += 4) {
    uint32_t word = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) word |= present ? static_cast<uint8_t>(from[i + j]) << 8 * j : 0;
    store_shared(to + i, word);
  }
}

// Copies kCount rows of kBytes. Lane kFirstLane + i brings the source of row i.
template <int kBytes, int kPitch = kBytes, int kCount = kLanes, int kFirstLane = 0>
DEVICE void copy_rows(uint32_t tile, Source own, bool unaligned) {
  if (unaligned) {
    const unsigned row = lane_id() - kFirstLane;
    const auto to = TileAddress<kPitch>::of(tile, row, 0);
#pragma unroll 1
    for (int i = 0; i < kBytes && row < kCount; i += 16)
      copy_unaligned(to.along(i).bits, own.bytes + i, 16, own.present);
    return;
  }
  constexpr int kRowLanes = kBytes % 128 == 0 ? 8 : 4, kSteps = kCount * kRowLanes / kLanes;
  // Short rows are copied with their neighbours, with which they may share a line. Otherwise a
  // lane's own rows are neighbours, so that shuffles within its group of lanes reach all 32.
  constexpr int kApart = kBytes == 64 ? kLanes / kRowLanes : 1;
  const int first_row = lane_id() / kRowLanes * (kApart > 1 ? 1 : kSteps),
            chunk = lane_id() % kRowLanes;
  const uint32_t present = __ballot_sync(kAllLanes, own.present) >> (kFirstLane + first_row);
  const auto to = TileAddress<kPitch>::of(tile, first_row, chunk);
#pragma unroll
  for (int row = 0; row < kSteps * kApart; row += kApart) {
    const auto source = reinterpret_cast<uint64_t>(own.bytes);
    const auto from = kCount == kLanes && kApart == 1
                          ? __shfl_sync(kAllLanes, source, row, kRowLanes)
                          : __shfl_sync(kAllLanes, source, kFirstLane + first_row + row);
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += 16 * kRowLanes) {
      copy_async<16>(to.down(row).along(byte).bits,
                     reinterpret_cast<const char*>(from) + 16 * chunk + byte, present & 1 << row);
    }
  }
}

// fp8 keys widen to float16, whose range is too narrow for a bfloat16 query. This is the power of
// two that makes a row fit.
struct QueryFit {
  int shift = 0;

  // `magnitudes` has two of the row's largest, in each of the four lanes that hold it.
  DEVICE QueryFit(const Args& args, uint32_t magnitudes) {
    uint32_t largest = max(magnitudes >> 16, magnitudes & 0xffff);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
    if (queries_are_bfloat16(args)) shift = min(127 + 14 - static_cast<int>(largest >> 7), 100);
  }

  DEVICE float factor() const { return __int_as_float((127 + shift) << 23); }
  DEVICE float inverse() const { return __int_as_float((127 - shift) << 23); }
};

// kDims of eight query rows, as the B operand. `row` is that of lane / 4.
template <int kDims>
struct QueryTile {
  uint2 steps[kDims / 16];

  // For fp8 keys a lane takes four neighbouring dims, since that is how ldmatrix deals out bytes.
  DEVICE void load(const char* row, int dim, bool for_fp8) {
    row += 2 * dim + lane_id() % 4 * (for_fp8 ? 8 : 4);
#pragma unroll
    for (int i = 0; i < kDims / 16; ++i) {
      const auto* words = reinterpret_cast<const uint32_t*>(row + 32 * i);
      steps[i] = for_fp8 ? *reinterpret_cast<const uint2*>(words) : uint2{words[0], words[4]};
    }
  }

  DEVICE uint32_t magnitudes(uint32_t earlier = 0) const {
    UNROLL for (const uint2& step : steps) {
      earlier = __vimax3_u16x2(earlier, step.x & 0x7fff7fff, step.y & 0x7fff7fff);
    }
    return earlier;
  }

  template <Element kType>
  DEVICE void rescale(const Args& args, QueryFit fit) {
    if (!queries_are_bfloat16(args)) return;
    const auto convert = [=](uint32_t& pair) {
      pair = pack<kType>(__uint_as_float(pair << 16) * fit.factor(),
                         __uint_as_float(pair & 0xffff0000) * fit.factor());
    };
    UNROLL for (uint2& step : steps) convert(step.x), convert(step.y);
  }

  // Returns the factor that undoes it.
  DEVICE float rescale_to_float16(const Args& args) {
    const QueryFit fit(args, magnitudes());
    rescale<Element::kFloat16>(args, fit);
    return fit.inverse();
  }
};

// The lane's ldmatrix address within 16 keys, in the order in which mma takes the matrices.
template <int kPitch>
DEVICE TileAddress<kPitch> keys_in(uint32_t tile) {
  return TileAddress<kPitch>::of(tile, lane_id() % 16, lane_id() / 16);
}

template <int kPitch>
DEVICE TileAddress<kPitch> values_in(uint32_t tile) {
  return TileAddress<kPitch>::of(tile, lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
}

// scores += keys[16 x kDims] * queries. `keys` comes from keys_in(), and `queries(n, i)` is
// step i of the QueryTile of row group n.
template <Element kType, int kDims, int kRowGroups, class Queries>
DEVICE void multiply_keys(float (&scores)[kRowGroups][4], auto keys, Queries queries) {
  constexpr bool kFp8 = kType > Element::kFloat16;
  const auto scale_scores = [&](float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kRowGroups; ++i) scores[i / 4][i % 4] *= factor;
  };
  if constexpr (kPlaced<kType>) scale_scores(1 / kShortfall<kType>);
  const auto multiply = [&](uint4 tile, int step) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) {
      mma<kFp8 ? Element::kFloat16 : kType>(scores[n], tile, queries(n, step));
    }
  };
#pragma unroll
  for (int i = 0; i < kDims / (kFp8 ? 32 : 16); ++i) {
    const uint4 m = load_matrices(keys.along(32 * i).bits);
    if constexpr (kFp8) {
      const auto widen = [](uint32_t upper, uint32_t lower) {
        return uint4{widen_short<kType, false>(upper), widen_short<kType, false>(lower),
                     widen_short<kType, true>(upper), widen_short<kType, true>(lower)};
      };
      multiply(widen(m.x, m.y), 2 * i);
      multiply(widen(m.z, m.w), 2 * i + 1);
    } else {
      multiply(m, i);
    }
  }
  if constexpr (kPlaced<kType>) scale_scores(kShortfall<kType>);
}

// Widens transposed fp8 values. A word holds dims (2g, 2g + 1) of key 2t, then of key 2t + 1;
// the result is the two keys of dim 2g, and those of dim 2g + 1.
template <Element kType>
struct ValuesAsFloat16 {
  DEVICE uint2 operator()(uint32_t word, int = 0) const {
    word = permute_bytes(word, 0x3120);
    return {widen_to_float16<kType, false>(word), widen_to_float16<kType, true>(word)};
  }
};

// The same over kShortfall.
template <Element kType>
struct ShortValues {
  DEVICE uint2 operator()(uint32_t word, int = 0) const {
    if constexpr (kPlaced<kType>)
      return {place_e4m3fn(word & 0x00ff00ff), place_e4m3fn(permute_bytes(word, 0x4341))};
    return ValuesAsFloat16<kType>{}(word);
  }
};

// For values that are keys too: a NaN that this loses has already spoilt the score. `factors` are
// those of the two keys, and make up for what e4m3_bits_as_bfloat16() falls short by.
DEVICE uint2 values_as_bfloat16(uint32_t word, uint32_t factors) {
  return {multiply_pairs<Element::kBfloat16>(e4m3_bits_as_bfloat16<0, 2>(word), factors),
          multiply_pairs<Element::kBfloat16>(e4m3_bits_as_bfloat16<1, 3>(word), factors)};
}

// kDims of the unnormalised output of kRowGroups * 8 rows.
template <int kDims, int kRowGroups>
struct OutputTile {
  float sums[kDims / 16][kRowGroups][4] = {};

  DEVICE void rescale(int n, float2 factors) {
#pragma unroll
    for (auto& step : sums) {
      step[n][0] *= factors.x, step[n][1] *= factors.y;
      step[n][2] *= factors.x, step[n][3] *= factors.y;
    }
  }

  // Adds values[16 keys x kDims] * weights. `values` comes from values_in().
  template <Element kType>
  DEVICE void add(auto values, const uint2 (&weights)[kRowGroups]) {
#pragma unroll
    for (int i = 0; i < kDims / 16; ++i) {
      multiply<kType>(i, load_matrices_transposed(values.along(32 * i).bits), weights);
    }
  }

  // Of `widen(word, i)`'s matrices, the odd have the later 16 dims, and the last two the later
  // keys.
  template <Element kType, class Widen>
  DEVICE void add_fp8(auto values, const uint2 (&weights)[kRowGroups], Widen widen) {
#pragma unroll
    for (int i = 0; i < kDims / 32; ++i) {
      const uint4 m = load_matrices_transposed(values.along(32 * i).bits);
      const uint2 x = widen(m.x, 0), y = widen(m.y, 1), z = widen(m.z, 2), w = widen(m.w, 3);
      multiply<kType>(2 * i, {x.x, x.y, z.x, z.y}, weights);
      multiply<kType>(2 * i + 1, {y.x, y.y, w.x, w.y}, weights);
    }
  }

  // Into rows of kPitch floats; a pitch of 4 modulo 16 avoids bank conflicts.
  template <int kPitch>
  DEVICE void store(float* rows, bool from_fp8, int live_rows = 8 * kRowGroups) const {
    const int g = lane_id() / 4, second = from_fp8 ? 1 : 8;
    rows += lane_id() % 4 * 2 * kPitch + (from_fp8 ? 2 * g : g);
#pragma unroll
    for (int i = 0; i < kDims / 16; ++i) {
#pragma unroll
      for (int n = 0; n < kRowGroups; ++n) {
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          if (live_rows == 8 * kRowGroups || lane_id() % 4 * 2 + 8 * n + c % 2 < live_rows)
            rows[(8 * n + c % 2) * kPitch + 16 * i + c / 2 * second] = sums[i][n][c];
        }
      }
    }
  }

  // Adds a tile of 16 dims, as the A operand, times the weights.
  template <Element kType>
  DEVICE void multiply(int step, uint4 tile, const uint2 (&weights)[kRowGroups]) {
#pragma unroll
    for (int n = 0; n < kRowGroups; ++n) mma<kType>(sums[step][n], tile, weights[n]);
  }
};
