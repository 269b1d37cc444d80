// Finds the keys of `mla_decode` and `sparse_decode`, and brings a wave's slice of them to LDS.
#pragma once

#include "hip/isa/fp8.h"
#include "hip/latent_mma/config.h"
#include "hip/shared/paging.h"

namespace latent_mma {

using SliceStage = Stage<kSliceDims + kTailDims>;

constexpr int kV4RecordBytes = kRecordOf<Format::kV4>.record_bytes;
constexpr int kV4ScaleBytes = kRecordOf<Format::kV4>.scale_bytes;
constexpr int kV32ScaleOffset = kRecordOf<Format::kV32>.code_bytes;
constexpr int kV32TailOffset = kRecordOf<Format::kV32>.tail_offset;

constexpr int kRecordPlane = 0, kScalePlane = 1;  // only "v4" has the second

DEVICE Plane own_plane(const Args& args, bool extra) {
  constexpr u64 kElementBytes = kFormat == Format::kPlain ? 2 : 1;
  Plane plane{extra ? args.extra : args.k,
              kElementBytes * (extra ? args.extra_page_stride : args.k_page_stride),
              kElementBytes * (extra ? args.extra_token_stride : args.k_token_stride)};
  if constexpr (kFormat == Format::kV4) {
    const bool scales = sought_plane() == kScalePlane;
    plane.origin += scales * u64{Paging::of(args, extra).size} * kV4RecordBytes;
    plane.token_stride = scales ? kV4ScaleBytes : kV4RecordBytes;
  }
  return plane;
}

// The two kinds of keys walk over the tiles of a split, and on past its end, where no key is
// present. `next` finds the lane's key of a tile, and starts reading where the next tile's lies.

class PagedKeys {
 public:
  DEVICE PagedKeys(const Args& args, const Request& request, const Split& split)
      : table_(args, request, split),
        plane_(own_plane(args, false)),
        key_(split.first_tile * kTile + sought_key()),
        lookup_(table_.look_up(key_)) {}

  DEVICE const char* next(Presence& presence) {
    const Place place = table_.checked(lookup_);
    presence = {ballot(place.present)};
    lookup_ = table_.look_up(key_ += kTile);
    return plane_.at(place);
  }

 private:
  PageTable table_;
  Plane plane_;
  int key_;
  PageTable::Lookup lookup_;
};

// The tiles of the main list, and then those of the extra one.
class ListedKeys {
 public:
  DEVICE ListedKeys(const Args& args, const Request& request, const Split& split)
      : request_(request),
        split_(split),
        plane_(own_plane(args, false)),
        paging_(Paging::of(args, false)) {
    open_list(args, false);
    look_up();
  }

  DEVICE const char* next(Presence& presence) {
    if (__builtin_expect(tile_++ == split_.main_tiles, false)) {
      const Args& args = arguments();
      plane_ = own_plane(args, true), paging_ = Paging::of(args, true);
    }
    const u32 slot = entry_.low;
    const bool present = listed_ && entry_.below(paging_.pages * paging_.size);
    presence = {ballot(present)};
    look_up();
    return plane_.at({paging_.page_of(slot), paging_.within(slot), present});
  }

 private:
  DEVICE void open_list(const Args& args, bool extra) {
    const int first = kTile * (extra ? split_.first_extra_tile : split_.first_tile);
    const int tiles = extra ? split_.extra_tiles : split_.main_tiles;
    int64_ = args.flags & (extra ? kExtraIndicesInt64 : kMainIndicesInt64);
    list_ = index_address(extra ? args.extra_indices : args.main_indices,
                          (extra ? request_.extra_origin : request_.origin) + first, int64_);
    left_ = min((extra ? request_.extra : request_.end) - first, kTile * tiles);
  }

  DEVICE void look_up() {
    if (__builtin_expect(tile_ == split_.main_tiles, false)) open_list(arguments(), true);
    listed_ = sought_key() < left_;
    entry_ = Entry::start(index_address(list_, sought_key(), int64_), listed_, int64_);
    list_ = index_address(list_, kTile, int64_);
    left_ -= kTile;
  }

  const Request& request_;
  const Split& split_;
  Plane plane_;
  Paging paging_;
  const char* list_;
  bool int64_;
  int tile_ = 0, left_;
  Entry entry_;
  bool listed_;
};

using LatentKeys = Conditional<kSparse, ListedKeys, PagedKeys>;

// A wave's slice of one key group, on its way from the cache.
class Slice {
 public:
  DEVICE void start(const char* found, int k) {
    const char* record = shared_find(found, k, kRecordPlane);
    constexpr int kSliceBytes = kFormat == Format::kPlain ? 2 * kSliceDims : kSliceDims;
    const char* part = record + kSliceBytes * wave_id() + 16 * loaded_part();
    UNROLL for (int i = 0; i < kSliceBytes / kLoadBytes; ++i) {
      parts_[i] = load<u32x4>(part + kLoadBytes * i);
    }
    if constexpr (kFormat == Format::kV4) {
      parts_[2] = load<u32x4>(or_zeros(ends_in_bfloat16(), part + 2 * kLoadBytes));
      scales_ = load<u32>(shared_find(found, k, kScalePlane) + wave_id() / 2 * 4);
    }
    if constexpr (kFormat == Format::kV32) {
      scales_ = load<u32>(record + kV32ScaleOffset + 4 * wave_id());
    }
    if constexpr (kTailDims > 0) {
      constexpr int kTailOffset = kFormat == Format::kV32 ? kV32TailOffset : 2 * kValueDims;
      tail_ = load<u32x2>(record + kTailOffset + 2 * kTailDims * wave_id() + 8 * loaded_part());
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
    if constexpr (kTailDims > 0) {
      stage.at<u32x2>(loaded_key(k), kSliceDims + 4 * loaded_part()) = tail_;
    }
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

}  // namespace latent_mma
