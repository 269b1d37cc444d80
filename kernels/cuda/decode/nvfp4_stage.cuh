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
  // Scales are raised by as much as float16 holds, so that few products are subnormal.
  static constexpr float kValueShortfall = 128;

  // Each lane finds one key and its value.
  class Planes {
   public:
    DEVICE Planes(const Args& args, int kv_head)
        : keys_(args.k + kv_head * args.k_head_stride),
          values_(args.v + kv_head * args.v_head_stride),
          key_scales_(args.k_block_scales + kv_head * args.k_block_scales_head_stride),
          value_scales_(args.v_block_scales + kv_head * args.v_block_scales_head_stride) {}

    // Returns whether the lane's key is read.
    DEVICE bool copy(const Args& a, int page, int key, Nvfp4Stage& to) const {
      const bool unaligned = a.flags & kUnaligned;
      const auto find = [&](const char* plane, uint64_t page_stride, uint64_t token_stride) {
        return locate_key(a, plane, page_stride, token_stride, page, key);
      };
      const auto copy_scales = [&](RowScales& own, Source from) {
        unaligned ? copy_unaligned(shared_address(&own), from.bytes, sizeof own, from.present)
                  : copy_async<sizeof own>(shared_address(&own), from.bytes, from.present);
      };
      const Source row = find(keys_, a.k_page_stride, a.k_token_stride);
      copy_rows<kPitch>(shared_address(to.keys_), row, unaligned);
      copy_scales(to.key_scales_[lane_id()],
                  find(key_scales_, a.k_block_scales_page_stride, a.k_block_scales_token_stride));
      copy_rows<kPitch>(shared_address(to.values_),
                        find(values_, a.v_page_stride, a.v_token_stride), unaligned);
      copy_scales(to.value_scales_[lane_id()],
                  find(value_scales_, a.v_block_scales_page_stride, a.v_block_scales_token_stride));
      return row.present;
    }

   private:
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
      const uint32_t above = raised<false>(permute_bytes(upper.words[i], own_blocks));
      const uint32_t below = raised<false>(permute_bytes(lower.words[i], own_blocks));
      const auto multiply = [&](int step, uint4 a, uint4 b) {
        UNROLL for (int n = 0; n < kRowGroups; ++n) {
          mma<kProduct>(scores[n], {a.x, b.x, a.y, b.y}, queries(n, step));
          mma<kProduct>(scores[n], {a.z, b.z, a.w, b.w}, queries(n, step + 1));
        }
      };
      multiply(4 * i, widen(m.x, twice<0>(above)), widen(m.y, twice<0>(below)));
      multiply(4 * i + 2, widen(m.z, twice<1>(above)), widen(m.w, twice<1>(below)));
    }
    UNROLL for (int i = 0; i < 4 * kRowGroups; ++i) scores[i / 4][i % 4] *= kValueShortfall;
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
      add(4 * i, widen(m.x, raised<false>(first)), widen(m.z, raised<false>(second)));
      add(4 * i + 2, widen(m.y, raised<true>(first)), widen(m.w, raised<true>(second)));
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

  // Two block scales, times 2^14 / kValueShortfall.
  template <bool kHigh>
  DEVICE static uint32_t raised(uint32_t bytes) {
    return multiply_pairs<kProduct>(widen_to_float16<Element::kE4m3fn, kHigh>(bytes), 0x58005800);
  }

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
