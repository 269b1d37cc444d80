// Finds the keys of `mla_decode` and `sparse_decode`, and brings a wave's slice of them to LDS.
#pragma once

#include "fp8.h"
#include "paging.h"
#include "tiles.h"

enum class Format { kPlain, kV4, kV32 };

constexpr Format kFormat = Format::XSPLIT_FORMAT;
constexpr int kKeyDims = XSPLIT_DIMS;
constexpr int kValueDims = 512;
static_assert(kFormat == Format::kPlain || (kSparse && kQuery == Element::kBfloat16));
static_assert(2 * kKeyDims <= kZeroBytes);

// A wave's slice is a quarter of the value dims, and a quarter of the dims that only keys have.
constexpr int kSliceDims = kValueDims / kWaves;
constexpr int kTailDims = (kKeyDims - kValueDims) / kWaves;
using SliceStage = Stage<kSliceDims + kTailDims>;

constexpr int kV4RecordBytes = 576, kV4ScaleBytes = 8;
constexpr int kV32ScaleOffset = 512, kV32TailOffset = 528;

// An entry of the page table or of an index list. Nothing waits for its load until it is read.
struct Entry {
  u32 low, high;
};

struct LatentKey {
  const char *record, *scales;  // zeros, if it is not present
  bool present;
};

// The tiles of a split, as steps: those of the main cache, then those of the extra one.
class LatentKeys {
 public:
  DEVICE LatentKeys(const Args& args, const Request& request, const Split& split)
      : args_(args), request_(request), split_(split), table_(args, request, split) {}

  DEVICE bool is_fnuz(int step) const {
    return args_.flags & (in_extra(step) ? kExtraFnuz : kMainFnuz);
  }

  DEVICE int first_key(int step) const {
    return kTile * (step + (in_extra(step) ? split_.first_extra_tile - split_.main_tiles
                                           : split_.first_tile));
  }

  // Starts reading the page id or the slot of key `i` of a step.
  DEVICE Entry look_up(int step, int i) const {
    const u32 key = first_key(step) + i;
    if constexpr (!kSparse) return {table_.look_up(key), 0};
    const bool extra = in_extra(step), listed = is_listed(step, i);
    const bool int64 = args_.flags & (extra ? kExtraIndicesInt64 : kMainIndicesInt64);
    const char* list = index_address(extra ? args_.extra_indices : args_.main_indices,
                                     extra ? request_.extra_origin : request_.origin, int64);
    const char* entry = index_address(list, key, int64);
    return {load<u32>(or_zeros(listed, entry)), load<u32>(or_zeros(listed & int64, entry + 4))};
  }

  DEVICE LatentKey locate(int step, int i, Entry entry) const {
    const Args& a = args_;
    if constexpr (!kSparse) {
      const Place place = table_.locate(first_key(step) + i, entry.low);
      return {place.in(a.k, 2 * a.k_page_stride, 2 * a.k_token_stride), nullptr, place.present};
    }
    const bool extra = in_extra(step);
    const u32 page_size = extra ? a.extra_page_size : a.page_size;
    const u32 slots = (extra ? a.extra_pages : a.pages) * page_size;
    const u32 page = page_of(entry.low, extra ? a.extra_page_magic : a.page_magic,
                             extra ? a.extra_page_shift : a.page_shift);
    const Place place{page, entry.low - page * page_size,
                      bool(is_listed(step, i) & (entry.high == 0) & (entry.low < slots))};
    constexpr int kElementBytes = kFormat == Format::kPlain ? 2 : 1;
    const char* cache = extra ? a.extra : a.k;
    const u64 page_stride = kElementBytes * (extra ? a.extra_page_stride : a.k_page_stride);
    if constexpr (kFormat == Format::kV4) {
      const char* scales = cache + u64{page_size} * kV4RecordBytes;
      return {place.in(cache, page_stride, kV4RecordBytes),
              place.in(scales, page_stride, kV4ScaleBytes), place.present};
    }
    const u64 token_stride = kElementBytes * (extra ? a.extra_token_stride : a.k_token_stride);
    const char* record = place.in(cache, page_stride, token_stride);
    return {record, record + kV32ScaleOffset, place.present};
  }

 private:
  DEVICE bool in_extra(int step) const { return kSparse && step >= split_.main_tiles; }

  DEVICE bool is_listed(int step, int i) const {
    const int length = step >= split_.tiles() ? 0 : in_extra(step) ? request_.extra : request_.end;
    return i < length - first_key(step);
  }

  const Args& args_;
  const Request& request_;
  const Split& split_;
  PageTable table_;
};

// A wave's slice of one key group, on its way from the cache.
class Slice {
 public:
  DEVICE void start(const LatentKey& key) {
    constexpr int kSliceBytes = kFormat == Format::kPlain ? 2 * kSliceDims : kSliceDims;
    const char* part = key.record + kSliceBytes * wave_id() + 16 * loaded_part();
    UNROLL for (int i = 0; i < kSliceBytes / kLoadBytes; ++i) parts_[i] =
        load<u32x4>(part + kLoadBytes * i);
    if constexpr (kFormat == Format::kV4) {
      parts_[2] = load<u32x4>(or_zeros(ends_in_bfloat16(), part + 2 * kLoadBytes));
      scales_ = load<u32>(key.scales + wave_id() / 2 * 4);
    }
    if constexpr (kFormat == Format::kV32) scales_ = load<u32>(key.scales + 4 * wave_id());
    if constexpr (kTailDims > 0) {
      constexpr int kTailOffset = kFormat == Format::kV32 ? kV32TailOffset : 2 * kValueDims;
      tail_ = load<u32x2>(key.record + kTailOffset + 2 * kTailDims * wave_id() + 8 * loaded_part());
    }
  }

  template <Element kFp8>
  DEVICE void land(SliceStage& stage, int k) const {
    if constexpr (kFormat == Format::kPlain) {
      UNROLL for (int i = 0; i < 4; ++i) stage.put(k, i, parts_[i]);
    } else if constexpr (kFormat == Format::kV32) {
      const float factor = bit_cast<float>(scales_) * kShortfall<kFp8>;
      UNROLL for (int i = 0; i < 2; ++i) {
        stage.put(k, i, parts_[i], [&](u32 bytes) { return widen_and_round<kFp8>(bytes, factor); });
      }
    } else {
      land_v4_group<kFp8>(stage, k, 0);
      if (ends_in_bfloat16()) {
        stage.put(k, 2, parts_[1]);
        stage.put(k, 3, parts_[2]);
      } else {
        land_v4_group<kFp8>(stage, k, 1);
      }
    }
    if constexpr (kTailDims > 0)
      stage.at<u32x2>(loaded_key(k), kSliceDims + 4 * loaded_part()) = tail_;
  }

 private:
  // The last 64 dims of a "v4" key take two loads, not one.
  DEVICE static bool ends_in_bfloat16() { return wave_id() == kWaves - 1; }

  template <Element kFp8>
  DEVICE void land_v4_group(SliceStage& stage, int k, int i) const {
    const u32 exponent = scales_ >> 8 * (wave_id() % 2 * 2 + i) & 255;
    // Exponent 0 stands for a subnormal.
    const float power = bit_cast<float>(max(exponent << 23, 1u << 22)) * kShortfall<kFp8>;
    stage.put(k, i, parts_[i], [&](u32 bytes) { return widen<kFp8, kQuery>(bytes, power); });
  }

  u32x4 parts_[4];
  u32x2 tail_;
  u32 scales_;
};
