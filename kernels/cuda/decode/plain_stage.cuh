// A warp's step of a 16-bit or an fp8 cache: 16 keys, and then their values.
#pragma once

#include "cuda/decode/config.cuh"
#include "cuda/shared/paging.cuh"

namespace decode {

template <Element kType>
class PlainStage {
 public:
  // The factors by which scores and outputs come out too small.
  static constexpr float kKeyShortfall = 1, kValueShortfall = kShortfall<kType>;

  // Lanes 0 to 15 each find a key, and the others its value.
  class Planes {
   public:
    DEVICE Planes(const Args& args, int kv_head) {
      const bool is_key = lane_id() < kWarpKeys;
      const long long head_stride = is_key ? args.k_head_stride : args.v_head_stride;
      head_ = (is_key ? args.k : args.v) + kv_head * head_stride * kElementBytes;
      page_stride_ = (is_key ? args.k_page_stride : args.v_page_stride) * kElementBytes;
      token_stride_ = (is_key ? args.k_token_stride : args.v_token_stride) * kElementBytes;
    }

    // Returns whether the lane's key is read.
    DEVICE bool copy(const Args& args, int page, int key, PlainStage& to) const {
      const Source row = locate_key(args, head_, page_stride_, token_stride_, page, key);
      const bool unaligned = args.flags & kUnaligned;
      if constexpr (kKeyDims == kValueDims) {
        copy_rows<kKeyBytes>(shared_address(to.keys_), row, unaligned);
      } else {
        copy_rows<kKeyBytes, kKeyPitch, kWarpKeys>(shared_address(to.keys_), row, unaligned);
        copy_rows<kValuePitch, kValuePitch, kWarpKeys, kWarpKeys>(shared_address(to.values_), row,
                                                                  unaligned);
      }
      return row.present;
    }

   private:
    const char* head_;
    uint64_t page_stride_, token_stride_;
  };

  DEVICE static void load_queries(QueryTile<kKeyDims>& tile, const char* row) {
    tile.load(row, 0, kWidens);
  }

  template <class Queries>
  DEVICE void score(int, Queries queries, Scores& scores) const {
    multiply_keys<kType, kKeyDims>(scores, keys_in<kKeyPitch>(shared_address(keys_)), queries);
  }

  DEVICE void add_values(int, const Weights& weights, Output& output) const {
    const auto values = values_in<kValuePitch>(shared_address(values_));
    if constexpr (kWidens) {
      output.add_fp8<kProduct>(values, weights, ShortValues<kType>{});
    } else {
      output.add<kProduct>(values, weights);
    }
  }

  DEVICE static void store(const Output& output, float* rows) {
    output.store<kOutputPitch>(rows, kWidens);
  }

 private:
  static constexpr int kElementBytes = kBitsOf<kType> / 8, kKeyBytes = kKeyDims * kElementBytes;
  static constexpr int kKeyPitch = kKeyBytes == 64 ? 64 : (kKeyBytes + 127) / 128 * 128;
  static constexpr int kValuePitch = kValueDims * kElementBytes;
  static_assert(kElementBytes > 0 && kWarpKeys == kRunKeys);

  char keys_[kWarpKeys * kKeyPitch], values_[kWarpKeys * kValuePitch];
};

}  // namespace decode
