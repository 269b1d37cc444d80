// Brings 64 dims of a warp's 32 keys into half of a panel, for fold/weights.cu.
#pragma once

#include "cuda/latent_wgmma/widening.cuh"

namespace fold {

using namespace latent_wgmma;

// Codes and then scales wait in the half panel, until widen_values() overwrites them.
constexpr int kCodeBytes = 64, kScalesInPanel = kLanes * kCodeBytes;

DEVICE bool is_coded(int panel) { return panel < kFp8Panels; }

DEVICE void copy_values(const Args& args, uint32_t to, LatentKey key, int panel) {
  const bool unaligned = args.flags & kUnaligned, present = key.record.present;
  if (!is_coded(panel)) {
    const char* from = key.record.bytes + kWideOffset + 128 * (panel - kFp8Panels);
    return copy_rows<128>(to, {from, present}, unaligned);
  }
  copy_rows<kCodeBytes>(to, {key.record.bytes + kCodeBytes * panel, present}, unaligned);
  const uint32_t place = to + kScalesInPanel + 4 * lane_id();
  const char* scale = key.scales + scale_offset(panel);
  unaligned ? copy_unaligned(place, scale, 4, present) : copy_async<4>(place, scale, present);
}

// Once the warp's copies have landed. Each lane takes one key.
template <Element kType>
DEVICE void widen_values(uint32_t half_panel, int panel) {
  __syncwarp();
  const auto from = TileAddress<kCodeBytes>::of(half_panel, lane_id(), 0);
  uint4 codes[kCodeBytes / 16];
  UNROLL for (int i = 0; i < kCodeBytes / 16; ++i) {
    codes[i] = load_shared_words(from.along(16 * i).bits);
  }
  const float scale =
      scale_of(load_shared_word(half_panel + kScalesInPanel + 4 * lane_id()), panel);
  __syncwarp();
  const auto to = TileAddress<128>::of(half_panel, lane_id(), 0);
  UNROLL for (int i = 0; i < kCodeBytes / 16; ++i) {
    store_shared(to.along(32 * i).bits, widen_eight<kType>({codes[i].x, codes[i].y}, scale));
    store_shared(to.along(32 * i + 16).bits, widen_eight<kType>({codes[i].z, codes[i].w}, scale));
  }
}

}  // namespace fold
