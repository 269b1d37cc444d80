// A warp's step of an NVFP4 cache. It has 32 keys, since finding one costs as much as widening it.
//
// No instruction converts 4-bit codes before sm_100. But in float16's sign, lowest two exponent
// bits and top mantissa bit, a code is worth 2^-14 of itself, and its product with a block scale
// is exact. A word's codes come out in pairs four apart, so queries and outputs follow that order.
#pragma once

#include "cuda/decode/config.cuh"
#include "cuda/shared/paging.cuh"

namespace decode {

template <Element kType>
class Nvfp4Stage {
 public:
  static constexpr float kKeyShortfall = 0x1p14f, kValueShortfall = kKeyShortfall;

  // Each lane finds one key and copies its scales. Four neighbouring lanes copy a key's codes.
  class Planes {
   public:
    DEVICE Planes(const Args& a, int kv_head)
        : keys_(opaque(a.k + kv_head * a.k_head_stride + own_byte())),
          values_(opaque(a.v + kv_head * a.v_head_stride + own_byte())),
          key_scales_(opaque(a.k_block_scales + kv_head * a.k_block_scales_head_stride)),
          value_scales_(opaque(a.v_block_scales + kv_head * a.v_block_scales_head_stride)) {}

    // Returns whether the lane's key is read.
    DEVICE bool copy(const Args& a, unsigned page, int key, Nvfp4Stage& to) const {
      const Slot own = {page, place_in_page(a, key)};
      a.flags& kUnaligned ? copy_all<true>(a, own, to) : copy_all<false>(a, own, to);
      return page < a.pages;
    }

   private:
    static constexpr int kRowLanes = 4, kRowsAtOnce = kLanes / kRowLanes;

    struct Slot {
      unsigned page, within;
    };

    DEVICE static int own_byte() { return lane_id() % kRowLanes * 16; }

    template <bool kUnalignedCache>
    DEVICE void copy_all(const Args& a, Slot own, Nvfp4Stage& to) const {
      const auto copy_bytes = [&](auto bytes, uint32_t place, Slot slot, const char* plane,
                                  uint64_t page_stride, uint64_t token_stride) {
        const bool present = slot.page < a.pages;
        if constexpr (kUnalignedCache) {
          copy_unaligned(place, plane + slot.page * page_stride + slot.within * token_stride, bytes,
                         present);
        } else {
          // The host counts a cache as unaligned if a stride needs more than 32 bits.
          const char* page = opaque(plane + multiply_wide(slot.page, page_stride));
          // In a token-major page the rest of a line is that of the next heads.
          copy_async<bytes, Fetch::kWholeLine>(
              place, page + multiply_wide(slot.within, token_stride), present);
        }
      };
      const auto first = TileAddress<kPitch>::of(shared_address(to.keys_), lane_id() / kRowLanes,
                                                 lane_id() % kRowLanes);
#pragma unroll(kUnalignedCache ? 1 : kRowLanes)
      for (int down = 0; down < kWarpKeys; down += kRowsAtOnce) {
        const int row = down + lane_id() / kRowLanes;
        const Slot slot = {from_lane(own.page, row), from_lane(own.within, row)};
        UNROLL for (int byte = 0; byte < kPitch; byte += 16 * kRowLanes) {
          const uint32_t place = first.along(byte).down(down).bits;
          copy_bytes(Constant<16>{}, place, slot, keys_ + byte, a.k_page_stride, a.k_token_stride);
          copy_bytes(Constant<16>{}, place + sizeof to.keys_, slot, values_ + byte, a.v_page_stride,
                     a.v_token_stride);
        }
      }
      constexpr Constant<sizeof(RowScales)> kScaleBytes;
      copy_bytes(kScaleBytes, shared_address(to.key_scales_ + lane_id()), own, key_scales_,
                 a.k_block_scales_page_stride, a.k_block_scales_token_stride);
      copy_bytes(kScaleBytes, shared_address(to.value_scales_ + lane_id()), own, value_scales_,
                 a.v_block_scales_page_stride, a.v_block_scales_token_stride);
    }

    const char *keys_, *values_, *key_scales_, *value_scales_;
  };

  DEVICE static void load_queries(QueryTile<kKeyDims>& tile, const char* row) {
    UNROLL for (int i = 0; i < kKeyDims / 32; ++i) {
      const uint4 dims = reinterpret_cast<const uint4*>(row)[4 * i + lane_id() % 4];
      const auto four_apart = [](uint32_t low, uint32_t high) {
        return uint2{__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)};
      };
      tile.steps[2 * i] = four_apart(dims.x, dims.z),
                     tile.steps[2 * i + 1] = four_apart(dims.y, dims.w);
    }
  }

  // A lane's words are the eight dims from 8t on, of every 32, of keys g and g + 8.
  template <class Queries>
  DEVICE void score(int run, Queries queries, Scores& scores) const {
    const auto keys = keys_in<kPitch>(shared_address(keys_)).down(kRunKeys * run);
    const RowScales* own = key_scales_ + kRunKeys * run + lane_id() / 4;
    const RowScales upper = own[0], lower = own[8];
    const uint32_t own_blocks = lane_id() & 2 ? 0x31 : 0x20;
    UNROLL for (int i = 0; i < kSpans; ++i) {
      const uint4 m = load_matrices(keys.along(32 * i).bits);
      const uint32_t above =
          widen_to_float16<Element::kE4m3fn, false>(permute_bytes(upper.words[i], own_blocks));
      const uint32_t below =
          widen_to_float16<Element::kE4m3fn, false>(permute_bytes(lower.words[i], own_blocks));
      const auto multiply = [&](int step, uint4 a, uint4 b) {
        UNROLL for (int n = 0; n < kRowGroups; ++n) {
          mma<kProduct>(scores[n], {a.x, b.x, a.y, b.y}, queries(n, step));
          mma<kProduct>(scores[n], {a.z, b.z, a.w, b.w}, queries(n, step + 1));
        }
      };
      multiply(4 * i, widen(m.x, twice<0>(above)), widen(m.y, twice<0>(below)));
      multiply(4 * i + 2, widen(m.z, twice<1>(above)), widen(m.w, twice<1>(below)));
    }
  }

  // Transposed, a word is the four dims from 4g on, of every 32, of keys 2t and 2t + 1.
  DEVICE void add_values(int run, const Weights& weights, Output& output) const {
    const auto values = values_in<kPitch>(shared_address(values_)).down(kRunKeys * run);
    const auto* pairs = reinterpret_cast<const PairScales*>(value_scales_ + kRunKeys * run);
    const PairScales early = pairs[lane_id() % 4], late = pairs[4 + lane_id() % 4];
    const uint32_t own_blocks = lane_id() < 16 ? 0x6240 : 0x7351;
    UNROLL for (int i = 0; i < kSpans; ++i) {
      const uint4 m = load_matrices_transposed(values.along(32 * i).bits);
      const uint32_t first =
          __byte_perm(early.rows[0].words[i], early.rows[1].words[i], own_blocks);
      const uint32_t second = __byte_perm(late.rows[0].words[i], late.rows[1].words[i], own_blocks);
      const auto add = [&](int step, uint4 a, uint4 b) {
        output.multiply<kProduct>(step, {a.x, a.y, b.x, b.y}, weights);
        output.multiply<kProduct>(step + 1, {a.z, a.w, b.z, b.w}, weights);
      };
      add(4 * i, widen(m.x, widen_to_float16<Element::kE4m3fn, false>(first)),
          widen(m.z, widen_to_float16<Element::kE4m3fn, false>(second)));
      add(4 * i + 2, widen(m.y, widen_to_float16<Element::kE4m3fn, true>(first)),
          widen(m.w, widen_to_float16<Element::kE4m3fn, true>(second)));
    }
  }

  DEVICE static void store(const Output& output, float* rows) {
    rows += lane_id() % 4 * 2 * kOutputPitch + lane_id() / 4 * 4;
    UNROLL for (int i = 0; i < kValueDims / 16; i += 2) {
      UNROLL for (int r = 0; r < 2 * kRowGroups; ++r) {
        const float *low = output.sums[i][r / 2] + r % 2, *high = output.sums[i + 1][r / 2] + r % 2;
        *reinterpret_cast<float4*>(rows + (r / 2 * 8 + r % 2) * kOutputPitch + 16 * i) = {
            low[0], low[2], high[0], high[2]};
      }
    }
  }

 private:
  // A span is 64 dims: 32 bytes of codes, and a word of scales.
  static constexpr int kPitch = kKeyDims * kBitsOf<kType> / 8, kSpans = kPitch / 32;
  static_assert(kPitch == kValueDims / 2 && kWarpKeys == kLanes);

  struct alignas(4 * kSpans) RowScales {
    uint32_t words[kSpans];
  };

  struct alignas(16) PairScales {
    RowScales rows[2];
  };

  // In this form the assembler makes it an operand's swizzle, and no instruction.
  template <int kHalf>
  DEVICE static uint32_t twice(uint32_t pair) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[kHalf]));
    return pair;
  }

  // Entry j is codes j and j + 4, times the two scales.
  DEVICE static uint4 widen(uint32_t codes, uint32_t scales) {
    // As the high byte of a float16, with stray bits that the last step clears.
    const auto placed = [](uint32_t signs, uint32_t magnitudes) {
      uint32_t bytes;
      asm("lop3.b32 %0, 0x80808080, %1, %2, 0xca;" : "=r"(bytes) : "r"(signs), "r"(magnitudes));
      return bytes;
    };
    const uint32_t even = placed(codes * 16, codes * 2), odd = placed(codes, codes >> 3);
    const auto scaled = [=](uint32_t bits) {
      return multiply_pairs<kProduct>(bits & 0x8e008e00, scales);
    };
    return {scaled(even * 256), scaled(odd * 256), scaled(even), scaled(odd)};
  }

  char keys_[kWarpKeys * kPitch], values_[kWarpKeys * kPitch];
  RowScales key_scales_[kWarpKeys], value_scales_[kWarpKeys];
};

}  // namespace decode
