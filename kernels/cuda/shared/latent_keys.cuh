// Finds the keys of `mla_decode` and `sparse_decode`, and describes their bytes.
#pragma once

#include "cuda/ptx/streaming.cuh"
#include "cuda/shared/latent_config.cuh"
#include "cuda/shared/paging.cuh"
#include "cuda/shared/tiles.cuh"

DEVICE int steps_of(const Request& request, const Split& split) {
  if (kTileSteps == 1) return split.tiles();
  // The last tile ends with its keys.
  const int left = split.extra_tiles ? ceil_div(request.extra, kStep) +
                                           (split.main_tiles - split.first_extra_tile) * kTileSteps
                                     : ceil_div(request.end, kStep) - split.first_tile * kTileSteps;
  return min(split.tiles() * kTileSteps, left);
}

// The factor of an exponent byte. That of byte 0 is subnormal.
DEVICE float power_of_two(uint32_t exponent) {
  return __uint_as_float(max(exponent << 23, 1u << 22));
}

// A dense cache is read once. Its keys leave L2 first, so that partial results stay for the merge
// and are never written to memory. Listed keys are often another row's too.
template <int kBytes, bool kUnalignedCache, Fetch kListed = Fetch::kDirect>
DEVICE void copy_key(uint32_t to, const char* from, bool present) {
  if constexpr (kUnalignedCache) {
    copy_unaligned(to, from, kBytes, present);
  } else if constexpr (kSparse) {
    copy_async<kBytes, kListed>(to, from, present);
  } else {
    copy_streaming<kBytes>(to, from, present);
  }
}

// A step's table entries or slots, in shared memory.
struct TileEntries {
  int lows[kStep], highs[kStep];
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

  DEVICE bool in_extra(int step) const { return kSparse && step >= split_.main_tiles * kTileSteps; }
  DEVICE bool is_fnuz(int step) const {
    return in_extra(step) ? args_.flags & kExtraFnuz : args_.flags & kMainFnuz;
  }

  // The kernels of "v41" read "v41_fp4" too, since a call may have one of each.
  DEVICE bool is_fp4(int step) const {
    return kFormat == Format::kV41 && args_.flags & (in_extra(step) ? kExtraFp4 : kMainFp4);
  }

  DEVICE int first_key(int step) const {
    return kStep *
           (step + kTileSteps * (in_extra(step) ? split_.first_extra_tile - split_.main_tiles
                                                : split_.first_tile));
  }

  // Starts reading the page id or the slot of key `i` of a step.
  DEVICE WideIndex look_up(int step, int i) const {
    if constexpr (!kSparse) {
      const int key = first_key(step) + i;
      return {table_.look_up(args_, key), table_.look_up_high_word(args_, key)};
    }
    return is_listed(step, i) ? WideIndex::load(entry(step, i), 0, is_int64(step)) : WideIndex{};
  }

  // look_up() through shared memory, for the reason that shared/paging.cuh gives.
  DEVICE void copy_entry(int step, int i, TileEntries& to) const {
    if constexpr (!kSparse) {
      const int key = first_key(step) + i;
      table_.copy_entry(args_, key, i, to.lows);
      if (table_.has_high_word(args_, key)) table_.copy_entry(args_, key, i, to.highs, 1);
      return;
    }
    if (!is_listed(step, i)) return;
    copy_async<4>(shared_address(to.lows + i), entry(step, i), true);
    if (is_int64(step)) copy_async<4>(shared_address(to.highs + i), entry(step, i) + 4, true);
  }

  DEVICE WideIndex copied_entry(int step, int i, const TileEntries& from) const {
    if constexpr (!kSparse) {
      const int key = first_key(step) + i;
      return {table_.copied_page(args_, key, i, from.lows),
              table_.has_high_word(args_, key) ? table_.copied_page(args_, key, i, from.highs) : 0};
    }
    return is_listed(step, i) ? WideIndex{from.lows[i], is_int64(step) ? from.highs[i] : 0}
                              : WideIndex{};
  }

  DEVICE LatentKey locate(int step, int i, WideIndex found) const {
    const Args& a = args_;
    if constexpr (!kSparse) {
      return {locate_key(a, a.k, kStrideBytes * a.k_page_stride, kStrideBytes * a.k_token_stride,
                         found.high ? kNoPage : found.low, first_key(step) + i)};
    }
    const bool extra = in_extra(step);
    const unsigned page_size = extra ? a.extra_page_size : a.page_size;
    const bool present = found.is_below((extra ? a.extra_pages : a.pages) * page_size);
    const unsigned page = page_of(found.low, extra ? a.extra_page_magic : a.page_magic,
                                  extra ? a.extra_page_shift : a.page_shift);
    const unsigned within = found.low - page * page_size;
    const char* base = (extra ? a.extra : a.k) +
                       page * (extra ? a.extra_page_stride : a.k_page_stride) * kStrideBytes;
    if constexpr (kFormat == Format::kV4) {
      return {{base + uint64_t{within} * kRecordBytes, present},
              base + uint64_t{page_size} * kRecordBytes + uint64_t{within} * kV4ScaleBytes};
    }
    const char* record =
        base + within * (extra ? a.extra_token_stride : a.k_token_stride) * kStrideBytes;
    return {{record, present}, record + (is_fp4(step) ? kFp8Dims / 2 : kFp8Dims)};
  }

 private:
  DEVICE bool is_int64(int step) const {
    return in_extra(step) ? args_.flags & kExtraIndicesInt64 : args_.flags & kMainIndicesInt64;
  }

  DEVICE bool is_listed(int step, int i) const {
    return step < split_.tiles() * kTileSteps &&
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
  return args.flags & kCausal ? request.position_of(row.token) + 1 : request.end;
}
