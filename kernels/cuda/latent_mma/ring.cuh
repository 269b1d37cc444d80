// The ring of key tiles of latent_mma/kernel.cu.
//
// A key arrives in three moves, each some tiles ahead of the next: a warp copies its table entry,
// then turns that into its address, and eight neighbouring lanes copy its record as it is.
#pragma once

#include <algorithm>

#include "cuda/latent_mma/scales.cuh"

namespace latent_mma {

DEVICE constexpr int row_offset(int dim) {
  return dim < kFp8Dims ? dim : kWideOffset + kWideShift + 2 * (dim - kFp8Dims);
}

struct alignas(16) KeyAddress {
  const char *record, *scales;  // an absent key has no record
};

// The queries pass through a stage too.
constexpr int kKeyBytes = kStep * kPitch, kQueryBytes = kRows * kQueryPitch;
constexpr int kStageBytes = std::max(kKeyBytes, kQueryBytes);

struct alignas(128) Stage {
  char records[kStageBytes];
  float biases[kStep];  // 0, or -inf for a key that is absent
  Scales scales;
};

// Finding a tile's addresses has a long latency, so the last warps each find another's at once.
constexpr int kLocators = kWarps / 2;
static_assert(kStages <= kLocators);

struct Ring {
  Stage stages[kStages];
  KeyAddress addresses[kWarps][kStep];  // by step, modulo their number
  TileEntries entries[kLocators];
};

class RingLoader {
 public:
  DEVICE RingLoader(const Args& args, const LatentKeys& keys, int steps, int warp, Ring& ring)
      : args_(args),
        keys_(keys),
        steps_(steps),
        warp_(warp),
        ring_(ring),
        address_(kept(key() * sizeof(KeyAddress))),
        chunk_(kept(key() * kPitch + 16 * part())),
        scale_(key(), part()) {}

  // Starts the read that start() needs.
  DEVICE WideIndex look_up() const { return keys_.look_up(warp_, lane_id()); }

  // Asks for a tile in every stage but the last, and waits for the block's earlier copies.
  DEVICE void start(WideIndex found) const {
    if (warp_ < steps_) locate(warp_, found);
    commit_copies();
    __syncthreads();
#pragma unroll(kLoadsAside ? 1 : kStages)
    for (int step = 0; step < kStages - 1; ++step) {
      if (loads()) fill(step, ring_.stages[step]);
      if (step == 0 && locates()) copy_entries(warp_ + kLocators);
      commit_copies();
    }
    wait_for_copies<kStages - 1>();
    __syncthreads();
  }

  // Where the loaders do not work aside, or before the first step: makes a step's tile ready.
  DEVICE void await(int step, Stage& stage, Stage& previous) const {
    if (loads()) receive(step, stage);
    __syncthreads();
    if (kLoadsAside) return;
    fill(step + kStages - 1, previous);
    commit_copies();
  }

  // The work of the other warps while the first take a step's softmax.
  DEVICE void work_aside(int step, Stage& previous, Stage& next) const {
    if (kLoadsAside && loads()) fill(step + kStages - 1, previous);
    const int later = step + 1 + warp_;
    if (unsigned(step) % kLocators == kLocators - 1 && locates() && later < steps_) {
      locate(later, keys_.copied_entry(later, lane_id(), entries()));
      __syncwarp();
      copy_entries(later + kLocators);
    }
    if (!kLoadsAside || !loads() || step + 1 == steps_) return;
    commit_copies();
    receive(step + 1, next);
  }

 private:
  static constexpr int kKeysAtOnce = kLoaders * kLanes / kParts;

  DEVICE static unsigned key() { return threadIdx.x / kParts % kKeysAtOnce; }
  DEVICE static unsigned part() { return threadIdx.x % kParts; }
  DEVICE bool loads() const { return !kLoadsAside || warp_ >= kFirstLoader; }
  DEVICE bool locates() const { return warp_ >= kWarps - kLocators; }
  DEVICE TileEntries& entries() const { return ring_.entries[warp_ - (kWarps - kLocators)]; }

  DEVICE void copy_entries(int step) const {
    if (step < steps_) keys_.copy_entry(step, lane_id(), entries());
  }

  DEVICE void locate(unsigned step, WideIndex found) const {
    const LatentKey source = keys_.locate(step, lane_id(), found);
    ring_.addresses[step % kWarps][lane_id()] = {
        source.record.present ? source.record.bytes : nullptr, source.scales};
  }

  // Here and below, the thread's key is the one `down` rows after key().
  DEVICE void receive(int step, Stage& stage) const {
    wait_for_copies<kStages - 2>();
    UNROLL for (int down = 0; down < kStep; down += kKeysAtOnce) {
      if constexpr (kPacked) scale_.down(down).unpack(stage.scales, part(), keys_.is_fp4(step));
      if (keys_.is_fp4(step)) widen_codes(stage, down);
    }
  }

  DEVICE void fill(int step, Stage& stage) const {
    if (step >= steps_) return;
    const bool fp4 = keys_.is_fp4(step);
    // Shared memory answers in order, so no read may come behind a copy.
    KeyAddress sources[kStep / kKeysAtOnce];
    UNROLL for (int down = 0; down < kStep; down += kKeysAtOnce) {
      sources[down / kKeysAtOnce] =
          at<KeyAddress>(ring_.addresses[unsigned(step) % kWarps][down], address_);
    }
    UNROLL for (int down = 0; down < kStep; down += kKeysAtOnce) {
      const KeyAddress source = sources[down / kKeysAtOnce];
      args_.flags& kUnaligned ? copy<true>(source, stage, down, fp4)
                              : copy<false>(source, stage, down, fp4);
    }
  }

  template <bool kUnalignedCache>
  DEVICE void copy(KeyAddress source, Stage& stage, int down, bool fp4) const {
    const bool present = source.record;
    const auto copy_bytes = [&](auto bytes, uint32_t to, const char* from) {
      // Half of the records with an odd pitch begin amid a sector.
      constexpr Fetch kFetch = kPitch % 32 ? Fetch::kThroughL1 : Fetch::kDirect;
      copy_key<bytes, kUnalignedCache, kFetch>(to, from, present);
    };
    // TileAddress::of(), with the permutation last for the sake of copy_streaming().
    using Address = TileAddress<kPitch>;
    const Address to = {(shared_address(stage.records) + down * kPitch + chunk_) ^
                        Address::permutation(address_ / sizeof(KeyAddress))};
    const char* from = opaque(source.record + 16 * part());
    if (fp4) {
      UNROLL for (int i = 0; i < 2; ++i) {
        copy_bytes(Constant<16>{}, shared_address(stage.records) + widened_chunk(down, i),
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
      copy_bytes(Constant<4>{}, scale_.down(down).landing(stage.scales),
                 source.scales + ScaleSlot::source(part(), fp4));
    }
    if (part() == 0) at<float>(stage.biases[down], address_ / 4) = present ? 0 : -kInfinity;
  }

  // A thread's chunk `i` of 4-bit codes lands in the first of the two that it fills as fp8.
  DEVICE static unsigned widened_chunk(int down, int i) {
    return TileAddress<kPitch>::of(0, key() + down, 2 * (part() + kParts * i)).bits;
  }

  DEVICE static void widen_codes(Stage& stage, int down) {
    UNROLL for (int i = 0; i < 2; ++i) {
      const uint4 codes = at<uint4>(stage.records, widened_chunk(down, i));
      const auto store = [&](unsigned chunk, uint2 low, uint2 high) {
        at<uint4>(stage.records, chunk) = {low.x, low.y, high.x, high.y};
      };
      store(widened_chunk(down, i), codes_as_e4m3fn(codes.x), codes_as_e4m3fn(codes.y));
      store(widened_chunk(down, i) + 16, codes_as_e4m3fn(codes.z), codes_as_e4m3fn(codes.w));
    }
  }

  const Args& args_;
  const LatentKeys& keys_;
  int steps_, warp_;
  Ring& ring_;
  unsigned address_, chunk_;  // the thread's offsets within a tile's addresses and records
  ScaleSlot scale_;
};

}  // namespace latent_mma
