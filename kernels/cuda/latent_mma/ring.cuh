// The ring of key tiles of latent_mma/kernel.cu.
//
// A key arrives in three moves, each some tiles ahead of the next: one warp copies its table entry,
// one turns that into its address, and eight neighbouring lanes copy its record as it is.
#pragma once

#include "cuda/latent_mma/scales.cuh"

namespace latent_mma {

DEVICE constexpr int row_offset(int dim) {
  return dim < kFp8Dims ? dim : kWideOffset + kWideShift + 2 * (dim - kFp8Dims);
}

struct alignas(16) KeyAddress {
  const char *record, *scales;  // an absent key has no record
};

struct alignas(128) Stage {
  char records[kStep * kPitch];
  KeyAddress next[kStep];  // of the tile that the stage takes next
  float biases[kStep];     // 0, or -inf for a key that is absent
  Scales scales;
};

struct Ring {
  Stage stages[kStages];
  TileEntries entries[kWarps];  // by step, modulo their number
};

class RingLoader {
 public:
  DEVICE RingLoader(const Args& args, const LatentKeys& keys, int steps, int warp, Ring& ring)
      : args_(args),
        keys_(keys),
        steps_(steps),
        warp_(warp),
        ring_(ring),
        next_(kept(key() * sizeof(KeyAddress))),
        chunk_(kept(key() * kPitch + 16 * part())),
        scale_(key(), part()) {}

  // Starts the read that start() needs.
  DEVICE WideIndex look_up() const {
    return warp_ < kStages ? keys_.look_up(warp_, lane_id()) : WideIndex{};
  }

  // Asks for a tile in every stage but the last, and waits for the block's earlier copies.
  DEVICE void start(WideIndex found) const {
    if (warp_ < kStages) locate(warp_, found, ring_.stages[warp_]);
    commit_copies();
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) {
      fill(step, ring_.stages[step]);
      if (step == 0 && warp_ < kStages) copy_entries(warp_ + kStages);
      commit_copies();
    }
    wait_for_copies<kStages - 1>();
    __syncthreads();
  }

  // Waits for a step's tile, and asks for another in the stage of the step before.
  DEVICE void advance(int step, Stage& stage, Stage& previous) const {
    wait_for_copies<kStages - 2>();
    if constexpr (kPacked) scale_.unpack(stage.scales, part(), keys_.is_fp4(step));
    if (keys_.is_fp4(step)) widen_codes(stage);
    __syncthreads();
    fill(step + kStages - 1, previous);
    commit_copies();
  }

  // The work of the last two warps while others take a step's softmax.
  DEVICE void look_ahead(int step, Stage& stage) const {
    const int next = step + kStages;
    if (next >= steps_) return;
    if (warp_ == kWarps - 1) locate(next, keys_.copied_entry(next, lane_id(), entry(next)), stage);
    if (warp_ == kWarps - 2) copy_entries(next + kStages);
  }

 private:
  DEVICE static unsigned key() { return threadIdx.x / kParts; }
  DEVICE static unsigned part() { return threadIdx.x % kParts; }
  DEVICE TileEntries& entry(unsigned step) const { return ring_.entries[step % kWarps]; }
  DEVICE void copy_entries(int step) const { keys_.copy_entry(step, lane_id(), entry(step)); }

  DEVICE void locate(int step, WideIndex found, Stage& stage) const {
    const LatentKey source = keys_.locate(step, lane_id(), found);
    stage.next[lane_id()] = {source.record.present ? source.record.bytes : nullptr, source.scales};
  }

  DEVICE void fill(int step, Stage& stage) const {
    if (step >= steps_) return;
    const bool fp4 = keys_.is_fp4(step);
    args_.flags& kUnaligned ? copy<true>(stage, fp4) : copy<false>(stage, fp4);
  }

  template <bool kUnalignedCache>
  DEVICE void copy(Stage& stage, bool fp4) const {
    const KeyAddress source = at<KeyAddress>(stage.next, next_);
    const bool present = source.record;
    const auto copy_bytes = [&](auto bytes, uint32_t to, const char* from) {
      if constexpr (kUnalignedCache) {
        copy_unaligned(to, from, bytes, present);
      } else {
        copy_key<bytes>(to, from, present);
      }
    };
    // TileAddress::of(), with the permutation last for the sake of copy_streaming().
    using Address = TileAddress<kPitch>;
    const Address to = {(shared_address(stage.records) + chunk_) ^
                        Address::permutation(next_ / sizeof(KeyAddress))};
    const char* from = opaque(source.record + 16 * part());
    if (fp4) {
      UNROLL for (int i = 0; i < 2; ++i) {
        copy_bytes(Constant<16>{}, shared_address(stage.records) + widened_chunk(i),
                   from + 16 * kParts * i);
      }
    } else {
#pragma unroll(kUnalignedCache ? 1 : kPitch)
      for (int byte = 0; byte < kRowBytes; byte += 16 * kParts) {
        const bool is_wide = byte >= kWideOffset;
        if (byte + 16 * part() < (kWideShift && !is_wide ? kWideOffset : kRowBytes))
          copy_bytes(Constant<16>{}, to.along(byte).bits, from + byte - is_wide * kWideShift);
      }
    }
    if constexpr (kPacked) {
      copy_bytes(Constant<4>{}, scale_.landing(stage.scales),
                 source.scales + ScaleSlot::source(part(), fp4));
    }
    if (part() == 0) at<float>(stage.biases, next_ / 4) = present ? 0 : -kInfinity;
  }

  // A thread's chunk `i` of 4-bit codes lands in the first of the two that it fills as fp8.
  DEVICE static unsigned widened_chunk(int i) {
    return TileAddress<kPitch>::of(0, key(), 2 * (part() + kParts * i)).bits;
  }

  DEVICE static void widen_codes(Stage& stage) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const uint4 codes = at<uint4>(stage.records, widened_chunk(i));
      const auto store = [&](unsigned chunk, uint2 low, uint2 high) {
        at<uint4>(stage.records, chunk) = {low.x, low.y, high.x, high.y};
      };
      store(widened_chunk(i), codes_as_e4m3fn(codes.x), codes_as_e4m3fn(codes.y));
      store(widened_chunk(i) + 16, codes_as_e4m3fn(codes.z), codes_as_e4m3fn(codes.w));
    }
  }

  const Args& args_;
  const LatentKeys& keys_;
  int steps_, warp_;
  Ring& ring_;
  unsigned next_, chunk_;  // the thread's offsets within a stage's `next` and `records`
  ScaleSlot scale_;
};

}  // namespace latent_mma
