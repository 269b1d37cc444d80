// The warpgroup of latent_wide.cu that brings tiles of 64 keys into swizzled panels of 16-bit dims.
#pragma once

#include "hopper_ptx.cuh"
#include "latent_keys.cuh"
#include "tiles.cuh"

constexpr int kPanels = kKeyDims / 64;
constexpr int kFp8Panels = kFp8Dims / 64;
constexpr int kGroupThreads = 128;

// Two tiles, so that one is filled while the other is used.
struct TileRing {
  char panels[2][kPanels * kPanelBytes];
};

struct RingState {
  float biases[2][kTile];  // 0, or -inf for a key that is absent
  PhaseBarrier full[2], empty[2];
};

// `words` little-endian words at any address.
template <int kWords>
DEVICE uint4 load_unaligned(const char* from) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kWords; ++i) words[i / 4] |= static_cast<uint8_t>(from[i]) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

// A quarter of one key: 16 dims of every panel. Four neighbouring lanes hold the whole.
class KeyQuarter {
 public:
  // fp8 waits in registers, so that its trip from memory is over before its tile is free.
  DEVICE void fetch(LatentKey key, bool unaligned) {
    key_ = key;
    if (unaligned) return;
    const bool present = key.record.present;
    if constexpr (kFp8Panels > 0) {
      const auto* chunks = reinterpret_cast<const uint4*>(key.record.bytes) + quarter();
#pragma unroll
      for (int p = 0; p < kFp8Panels; ++p) fp8_[p] = present ? __ldcg(chunks + 4 * p) : uint4{};
      if constexpr (kFormat == Format::kV32) {
        scales_ = present ? __ldcg(reinterpret_cast<const uint4*>(key.scales)) : uint4{};
      } else {
        const uint2 exponents =
            present ? __ldcg(reinterpret_cast<const uint2*>(key.scales)) : uint2{};
        scales_ = {exponents.x, exponents.y};
      }
    }
#pragma unroll
    for (int byte = kWideOffset; byte < kRecordBytes; byte += 4 * 128) {
      const int own = byte + quarter() * 128;
      if (present && own < kRecordBytes + 112)
        prefetch_to_l2(key.record.bytes + min(own, kRecordBytes - 1));
    }
  }

  DEVICE void deliver(uint32_t tile, int row, bool fnuz, bool unaligned) {
    if (unaligned) return deliver_unaligned(tile, row, fnuz);
#pragma unroll
    for (int i = 0; i < 2 * (kPanels - kFp8Panels); ++i) {
      copy_async<16>(
          tile + (kFp8Panels + i / 2) * kPanelBytes + panel_offset(row, i % 2 * 4 + quarter()),
          key_.record.bytes + kWideOffset + 16 * quarter() + 64 * i, key_.record.present);
    }
    if constexpr (kFp8Panels > 0) {
      const auto widen_all = [&]<Element kType>() {
#pragma unroll
        for (int p = 0; p < kFp8Panels; ++p)
          widen<kType>(fp8_[p], scale(p), tile + p * kPanelBytes, row);
      };
      fnuz ? widen_all.operator()<Element::kE4m3fnuz>() : widen_all.operator()<Element::kE4m3fn>();
    }
  }

  DEVICE bool present() const { return key_.record.present; }

 private:
  DEVICE static int quarter() { return lane_id() % 4; }

  DEVICE float scale(int panel) const {
    if constexpr (kFormat == Format::kV4) {
      return power_of_two((panel < 4 ? scales_.x : scales_.y) >> panel % 4 * 8 & 0xff);
    }
    return __uint_as_float(panel < 2   ? scales_.x
                           : panel < 4 ? scales_.y
                           : panel < 6 ? scales_.z
                                       : scales_.w);
  }

  template <Element kType>
  DEVICE static void widen(uint4 bytes, float scale, uint32_t panel, int row) {
    const auto scaled_pair = [=](uint32_t pair) {
      return pack<kWide>(float16_to_float(pair) * scale, float16_to_float(pair >> 16) * scale);
    };
    const auto chunk = [=](uint32_t a, uint32_t b) {
      return uint4{scaled_pair(widen_to_float16<kType, false>(a)),
                   scaled_pair(widen_to_float16<kType, true>(a)),
                   scaled_pair(widen_to_float16<kType, false>(b)),
                   scaled_pair(widen_to_float16<kType, true>(b))};
    };
    store_shared(panel + panel_offset(row, 2 * quarter()), chunk(bytes.x, bytes.y));
    store_shared(panel + panel_offset(row, 2 * quarter() + 1), chunk(bytes.z, bytes.w));
  }

  DEVICE void deliver_unaligned(uint32_t tile, int row, bool fnuz) {
    const auto chunk_at = [&](int offset) {
      return present() ? load_unaligned<4>(key_.record.bytes + offset + 16 * quarter()) : uint4{};
    };
    if constexpr (kFp8Panels > 0) {
      scales_ = present() ? load_unaligned<kFormat == Format::kV4 ? 2 : 4>(key_.scales) : uint4{};
#pragma unroll 1
      for (int p = 0; p < kFp8Panels; ++p) {
        const uint4 bytes = chunk_at(64 * p);
        fnuz ? widen<Element::kE4m3fnuz>(bytes, scale(p), tile + p * kPanelBytes, row)
             : widen<Element::kE4m3fn>(bytes, scale(p), tile + p * kPanelBytes, row);
      }
    }
#pragma unroll 1
    for (int i = 0; i < 2 * (kPanels - kFp8Panels); ++i) {
      store_shared(
          tile + (kFp8Panels + i / 2) * kPanelBytes + panel_offset(row, i % 2 * 4 + quarter()),
          chunk_at(kWideOffset + 64 * i));
    }
  }

  LatentKey key_;
  uint4 fp8_[kFp8Panels > 0 ? kFp8Panels : 1], scales_;
};

// Fills the ring with a split's tiles. `filled` counts the block's tiles across splits.
template <bool kUnalignedCache>
DEVICE void load_split(const Args& args, const Request& request, const Split& split, TileRing& ring,
                       RingState& state, unsigned& filled) {
  const LatentKeys keys(args, request, split);
  const auto row_of = [](int half) { return threadIdx.x % kGroupThreads / 4 + 32 * half; };
  KeyQuarter quarters[2] = {};
  WideIndex found[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) found[half] = keys.look_up(0, row_of(half));

#pragma unroll 1
  for (int step = -1; step < split.tiles(); ++step) {
    const int slot = filled % 2;
    if (step >= 0) state.empty[slot].wait((filled / 2 + 1) % 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(half);
      if (step >= 0) {
        quarters[half].deliver(shared_address(ring.panels[slot]), row, keys.is_fnuz(step),
                               kUnalignedCache);
        if (lane_id() % 4 == 0) state.biases[slot][row] = quarters[half].present() ? 0 : -kInfinity;
      }
    }
    if (step >= 0) {
      state.full[slot].await_copies();
      state.full[slot].arrive();
      ++filled;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      quarters[half].fetch(keys.locate(step + 1, row_of(half), found[half]), kUnalignedCache);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) found[half] = keys.look_up(step + 2, row_of(half));
  }
}
