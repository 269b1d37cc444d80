// Finds the keys of `mla_decode` and `sparse_decode`, and describes their bytes.
#pragma once

#include "cuda/shared/paging.cuh"

constexpr Format kFormat = Format::XSPLIT_FORMAT;
constexpr Element kWide = Element::XSPLIT_WIDE;  // of q, and of the dims that are not fp8
constexpr bool kSparse = XSPLIT_SPARSE;
constexpr int kKeyDims = XSPLIT_DIMS;
constexpr int kValueDims = 512;
// The keys that a block handles at once. Only a folding kernel's tile can be several steps.
constexpr int kStep = XSPLIT_STEP, kTileSteps = kTile / kStep;
static_assert(kTileSteps == 1 || (kFolds && !kSparse));

DEVICE int steps_of(const Request& request, const Split& split) {
  if (kTileSteps == 1) return split.tiles();
  return min(split.main_tiles * kTileSteps,
             ceil_div(request.end, kStep) - split.first_tile * kTileSteps);
}

// float16 weights are 2^15 times their worth. Beside an attention sink they would underflow.
constexpr int kWeightExponent = kWide == Element::kFloat16 ? 15 : 0;

DEVICE float weight_of(float score, float running_max) {
  const float excess = score - running_max;
  return fast_exp2(kWeightExponent ? excess + kWeightExponent : excess);
}

// The score whose weight_of() is 1.
DEVICE float unit_score(float running_max) { return running_max - kWeightExponent; }

// A token's record: kFp8Dims bytes, then for "v32" four multipliers, then the 16-bit dims.
constexpr int kFp8Dims = kRecordOf<kFormat>.coded_dims;
constexpr int kWideOffset = kRecordOf<kFormat>.tail_offset;
constexpr int kRecordBytes = kWideOffset + 2 * (kKeyDims - kFp8Dims);
constexpr int kV4ScaleBytes = kRecordOf<Format::kV4>.scale_bytes;
static_assert(kFormat == Format::kPlain || (kSparse && kWide == Element::kBfloat16));

// The factor of a "v4" exponent byte. Byte 0, which would be 2^-127, gives 0.
DEVICE float power_of_two(uint32_t exponent) { return __uint_as_float(exponent << 23); }

// A step's table entries or slots, in shared memory.
struct TileEntries {
  int lows[kStep], highs[kSparse ? kStep : 1];
};

struct LatentKey {
  Source record;
  const char* scales;
};

// The tiles of a split, as steps: those of the main cache, then those of the extra one.
class LatentKeys {
 public:
  DEVICE LatentKeys(const Args& args, const Request& request, const Split& split)
      : args_(args), request_(request), split_(split), table_(args, request, split) {}

  DEVICE bool in_extra(int step) const { return kSparse && step >= split_.main_tiles; }
  DEVICE bool is_fnuz(int step) const {
    return in_extra(step) ? args_.flags & kExtraFnuz : args_.flags & kMainFnuz;
  }

  DEVICE int first_key(int step) const {
    return kStep * (step + (in_extra(step) ? split_.first_extra_tile - split_.main_tiles
                                           : split_.first_tile * kTileSteps));
  }

  // Starts reading the page id or the slot of key `i` of a step.
  DEVICE WideIndex look_up(int step, int i) const {
    if constexpr (!kSparse) return {table_.look_up(args_, first_key(step) + i), 0};
    return is_listed(step, i) ? WideIndex::load(entry(step, i), 0, is_int64(step)) : WideIndex{};
  }

  // Where look_up() will read, if anywhere.
  DEVICE const char* listed_entry(int step, int i) const {
    return is_listed(step, i) ? entry(step, i) : nullptr;
  }

  // look_up() through shared memory, for the reason that shared/paging.cuh gives.
  DEVICE void copy_entry(int step, int i, TileEntries& to) const {
    if constexpr (!kSparse) return table_.copy_entry(args_, first_key(step) + i, i, to.lows);
    if (!is_listed(step, i)) return;
    copy_async<4>(shared_address(to.lows + i), entry(step, i), true);
    if (is_int64(step)) copy_async<4>(shared_address(to.highs + i), entry(step, i) + 4, true);
  }

  DEVICE WideIndex copied_entry(int step, int i, const TileEntries& from) const {
    if constexpr (!kSparse)
      return {table_.copied_page(args_, first_key(step) + i, i, from.lows), 0};
    return is_listed(step, i) ? WideIndex{from.lows[i], is_int64(step) ? from.highs[i] : 0}
                              : WideIndex{};
  }

  DEVICE LatentKey locate(int step, int i, WideIndex found) const {
    const Args& a = args_;
    if constexpr (!kSparse) {
      return {locate_key(a, a.k, 2 * a.k_page_stride, 2 * a.k_token_stride, found.low,
                         first_key(step) + i)};
    }
    const bool extra = in_extra(step);
    const unsigned page_size = extra ? a.extra_page_size : a.page_size;
    const bool present = found.is_below((extra ? a.extra_pages : a.pages) * page_size);
    const unsigned page = page_of(found.low, extra ? a.extra_page_magic : a.page_magic,
                                  extra ? a.extra_page_shift : a.page_shift);
    const unsigned within = found.low - page * page_size;
    constexpr int kUnit = kFormat == Format::kPlain ? 2 : 1;
    const char* base =
        (extra ? a.extra : a.k) + page * (extra ? a.extra_page_stride : a.k_page_stride) * kUnit;
    if constexpr (kFormat == Format::kV4) {
      return {{base + uint64_t{within} * kRecordBytes, present},
              base + uint64_t{page_size} * kRecordBytes + uint64_t{within} * kV4ScaleBytes};
    }
    const char* record = base + within * (extra ? a.extra_token_stride : a.k_token_stride) * kUnit;
    return {{record, present}, record + kFp8Dims};
  }

 private:
  DEVICE bool is_int64(int step) const {
    return in_extra(step) ? args_.flags & kExtraIndicesInt64 : args_.flags & kMainIndicesInt64;
  }

  DEVICE bool is_listed(int step, int i) const {
    return step < split_.tiles() &&
           first_key(step) + i < (in_extra(step) ? request_.extra : request_.end);
  }

  DEVICE const char* entry(int step, int i) const {
    const bool extra = in_extra(step);
    const long long index = (extra ? request_.extra_origin : request_.origin) + first_key(step) + i;
    return (extra ? args_.extra_indices : args_.main_indices) + index * (is_int64(step) ? 8 : 4);
  }

  const Args& args_;
  const Request& request_;
  const Split& split_;
  PageTable table_;
};

// How many of a request's keys a row of `mla_decode` sees.
DEVICE int visible_keys(const Args& args, const Request& request, const Row& row) {
  const int later_queries = request.first_token + request.q_len - 1 - row.token;
  return request.end - (args.flags & kCausal ? later_queries : 0);
}
