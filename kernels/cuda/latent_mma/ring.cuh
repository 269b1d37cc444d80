// The ring of key tiles of latent_mma/kernel.cu.
//
// A key arrives in three moves, each some tiles ahead of the next: one warp copies its table entry,
// one turns that into its address, and eight neighbouring lanes copy its record as it is.
#pragma once

#include "cuda/latent_mma/config.cuh"
#include "cuda/shared/latent_keys.cuh"
#include "cuda/shared/tiles.cuh"

namespace latent_mma {

DEVICE constexpr int row_offset(int dim) {
  return dim < kFp8Dims ? dim : kWideOffset + kWideShift + 2 * (dim - kFp8Dims);
}

struct alignas(16) KeyAddress {
  const char *record, *scales;  // an absent key has no record
};

struct alignas(128) Stage {
  char records[kStep * kPitch];
  KeyAddress next[kStep];                         // of the tile that the stage takes next
  float biases[kStep];                            // 0, or -inf for a key that is absent
  float scales[kPacked ? kParts : 1][kStep + 4];  // the padding spreads a key's over the banks
};

struct Ring {
  Stage stages[kStages];
  TileEntries entries[kWarps];  // by step, modulo their number
};

class RingLoader {
 public:
  DEVICE RingLoader(const Args& args, const LatentKeys& keys, int steps, int warp, Ring& ring)
      : args_(args), keys_(keys), steps_(steps), warp_(warp), ring_(ring) {}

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
    if constexpr (kFormat == Format::kV4) {
      float& scale = stage.scales[part()][key()];
      scale = power_of_two(__float_as_uint(scale) >> part() % 4 * 8 & 0xff);
    }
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
    if (step < steps_) args_.flags& kUnaligned ? copy<true>(stage) : copy<false>(stage);
  }

  template <bool kUnalignedCache>
  DEVICE static void copy(Stage& stage) {
    const KeyAddress source = stage.next[key()];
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
    const Address to = {(shared_address(stage.records) + key() * kPitch + 16 * part()) ^
                        Address::permutation(key())};
    const char* from = opaque(source.record + 16 * part());
#pragma unroll(kUnalignedCache ? 1 : kPitch)
    for (int byte = 0; byte < kRowBytes; byte += 16 * kParts) {
      const bool is_wide = byte >= kWideOffset;
      if (byte + 16 * part() < (kWideShift && !is_wide ? kWideOffset : kRowBytes))
        copy_bytes(Constant<16>{}, to.along(byte).bits, from + byte - is_wide * kWideShift);
    }
    if constexpr (kPacked) {
      constexpr int kPartsOfWord = kFormat == Format::kV4 ? 4 : 2;
      copy_bytes(Constant<4>{}, shared_address(&stage.scales[part()][key()]),
                 source.scales + part() / kPartsOfWord * 4);
    }
    if (part() == 0) stage.biases[key()] = present ? 0 : -kInfinity;
  }

  const Args& args_;
  const LatentKeys& keys_;
  int steps_, warp_;
  Ring& ring_;
};

}  // namespace latent_mma
