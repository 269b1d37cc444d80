// The warpgroup of latent_wide.cu that brings queries, and tiles of 64 keys, into swizzled panels
// of 16-bit dims. Eight neighbouring lanes move 128 bytes of a row at a time.
#pragma once

#include "hopper_ptx.cuh"
#include "latent_keys.cuh"
#include "tiles.cuh"

constexpr int kPanels = kKeyDims / 64;
constexpr int kFp8Panels = kFp8Dims / 64;
constexpr int kGroupThreads = 128;

struct Panels {
  char queries[kPanels * kPanelBytes];
  char tiles[2][kPanels * kPanelBytes];  // one is filled while the other is used
};

struct RingState {
  alignas(8) uint16_t present[2][4];  // a bit for each key
  PhaseBarrier full[2], empty[2], queries_free;
};

// What a block has been through, across splits. It gives each barrier's phase.
struct Progress {
  unsigned tiles = 0, splits = 0;
};

DEVICE unsigned group_thread() { return threadIdx.x % kGroupThreads; }
DEVICE unsigned own_chunk() { return threadIdx.x % 8; }

// `kBytes` little-endian bytes at any address.
template <int kBytes>
DEVICE uint4 load_unaligned(const char* from) {
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kBytes; ++i) words[i / 4] |= static_cast<uint8_t>(from[i]) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

// A warp's 16 keys of a tile. Lanes i and 16 + i know where key i is.
class WarpKeys {
 public:
  static constexpr int kOwnRows = 4;

  DEVICE static int found_row() { return group_thread() / 32 * 16 + lane_id() % 16; }
  DEVICE static int row(int i) { return group_thread() / 8 * kOwnRows + i; }

  DEVICE WarpKeys() {}
  DEVICE explicit WarpKeys(LatentKey key)
      : record_(key.record.present ? key.record.bytes : nullptr), scales_(key.scales) {}

  DEVICE uint16_t present() const { return __ballot_sync(kAllLanes, record_ != nullptr); }

  // The lane's first 16 bytes of row(i).
  DEVICE Source record(int i) const {
    const char* bytes = of_row(record_, i);
    return {opaque(bytes + 16 * own_chunk()), bytes != nullptr};
  }

  DEVICE const char* scales(int i) const { return of_row(scales_, i); }

  DEVICE void prefetch() const {
    if (!record_) return;
#if XSPLIT_PREFETCH == 1
#pragma unroll
    for (int byte = 0; byte < kRecordBytes; byte += 256) {
      prefetch_to_l2(record_ + min(byte + lane_id() / 16 * 128, kRecordBytes - 1));
    }
#elif XSPLIT_PREFETCH == 2
    if (lane_id() < 16)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(record_), "n"(kRecordBytes));
#endif
  }

 private:
  DEVICE static const char* of_row(const char* own, int i) {
    const auto bits = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), row(i) % 16);
    return reinterpret_cast<const char*>(bits);
  }

  const char *record_ = nullptr, *scales_ = nullptr;
};

// The lane's fp8 dims of one key. They wait in registers, so that their trip from memory is over
// before their tile is free.
class Fp8Row {
 public:
  template <bool kUnalignedCache>
  DEVICE void fetch(const WarpKeys& keys, int i) {
    const Source record = keys.record(i);
    const char* scale =
        keys.scales(i) + (kFormat == Format::kV4 ? own_chunk() : own_chunk() / 2 * 4);
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const char* from = record.bytes + 128 * j;
      bytes_[j] = {};
      if (record.present && panel(j) < kFp8Panels) {
        bytes_[j] = kUnalignedCache ? load_unaligned<16>(from)
                                    : __ldcg(reinterpret_cast<const uint4*>(from));
      }
    }
    scale_ = 0;
    if (!record.present) return;
    if constexpr (kFormat == Format::kV4) {
      scale_ = __ldcg(reinterpret_cast<const uint8_t*>(scale));
    } else {
      scale_ = kUnalignedCache ? load_unaligned<4>(scale).x
                               : __ldcg(reinterpret_cast<const uint32_t*>(scale));
    }
  }

  template <Element kType>
  DEVICE void widen(uint32_t tile, int row) const {
    // The two halves of the eight lanes begin with opposite chunks, which lie in other banks.
    const int odd = own_chunk() / 4, chunk = own_chunk() % 4 * 2;
    const float own_scale = kFormat == Format::kV4 ? power_of_two(scale_) : __uint_as_float(scale_);
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const float scale = __shfl_sync(kAllLanes, own_scale, panel(j), 8);
      const auto scaled_pair = [=](uint32_t pair) {
        return pack<kWide>(float16_to_float(pair) * scale, float16_to_float(pair >> 16) * scale);
      };
      const auto store = [&](int second, uint32_t a, uint32_t b) {
        store_shared(tile + panel(j) * kPanelBytes + panel_offset(row, chunk + second),
                     uint4{scaled_pair(widen_to_float16<kType, false>(a)),
                           scaled_pair(widen_to_float16<kType, true>(a)),
                           scaled_pair(widen_to_float16<kType, false>(b)),
                           scaled_pair(widen_to_float16<kType, true>(b))});
      };
      const uint4 b = bytes_[j];
      if (panel(j) >= kFp8Panels) continue;
      store(odd, odd ? b.z : b.x, odd ? b.w : b.y);
      store(1 - odd, odd ? b.x : b.z, odd ? b.y : b.w);
    }
  }

 private:
  static constexpr int kLoads = kValueDims / 128;

  DEVICE static unsigned panel(int load) { return 2 * load + own_chunk() / 4; }

  uint4 bytes_[kLoads];
  uint32_t scale_;  // of panel own_chunk()
};

// Copies 16-bit dims of a row into the panels from `kFirst` on.
template <int kFirst, bool kUnalignedRow>
DEVICE void copy_to_panels(uint32_t panels, int row, Source source) {
  panels += panel_offset(row, own_chunk());
#pragma unroll(kUnalignedRow ? 1 : kPanels)
  for (int p = kFirst; p < kPanels; ++p) {
    const char* from = source.bytes + 128 * (p - kFirst);
    if constexpr (kUnalignedRow) {
      copy_row_unaligned(panels + p * kPanelBytes, from, 16, source.present);
    } else {
      copy_async<16>(panels + p * kPanelBytes, from, source.present);
    }
  }
}

DEVICE void load_queries(const Args& args, const Request& request, const RowTile& rows,
                         Panels& panels) {
#pragma unroll 1
  for (int r = group_thread() / 8; r < kRows; r += kGroupThreads / 8) {
    const char* from = opaque(rows.row(args, request, r).query(args) + 16 * own_chunk());
    copy_to_panels<0, false>(shared_address(panels.queries), r,
                             {from, r < rows.live_rows(args, request)});
  }
}

template <bool kUnalignedCache>
class TileLoader {
 public:
  DEVICE void fetch(const WarpKeys& keys) {
    keys_ = keys;
    if constexpr (kFp8Panels > 0 && !kUnalignedCache) {
#pragma unroll
      for (int i = 0; i < WarpKeys::kOwnRows; ++i) fp8_[i].template fetch<false>(keys, i);
    }
  }

  DEVICE void deliver(uint32_t tile, bool fnuz) {
#pragma unroll(kUnalignedCache ? 1 : WarpKeys::kOwnRows)
    for (int i = 0; i < WarpKeys::kOwnRows; ++i) {
      const Source record = keys_.record(i);
      copy_to_panels<kFp8Panels, kUnalignedCache>(tile, WarpKeys::row(i),
                                                  {record.bytes + kWideOffset, record.present});
    }
    if constexpr (kFp8Panels > 0)
      fnuz ? widen<Element::kE4m3fnuz>(tile) : widen<Element::kE4m3fn>(tile);
  }

  DEVICE uint16_t present() const { return keys_.present(); }

 private:
  template <Element kType>
  DEVICE void widen(uint32_t tile) {
#pragma unroll(kUnalignedCache ? 1 : WarpKeys::kOwnRows)
    for (int i = 0; i < WarpKeys::kOwnRows; ++i) {
      Fp8Row& row = fp8_[kUnalignedCache ? 0 : i];
      if constexpr (kUnalignedCache) row.fetch<true>(keys_, i);
      row.widen<kType>(tile, WarpKeys::row(i));
    }
  }

  WarpKeys keys_;
  Fp8Row fp8_[WarpKeys::kOwnRows];
};

// Fills the ring with a split's tiles. A tile is looked up three steps ahead, asked of L2 two steps
// ahead, and fetched one step ahead.
template <bool kUnalignedCache>
DEVICE void load_split(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, Panels& panels, RingState& state, Progress& progress) {
  const int steps = split.tiles();
  if (steps == 0) return;
  const LatentKeys keys(args, request, split);
  const auto locate = [&](int step, WideIndex found) {
    const WarpKeys located(keys.locate(step, WarpKeys::found_row(), found));
    if constexpr (!kUnalignedCache) located.prefetch();
    return located;
  };
  const WideIndex first = keys.look_up(0, WarpKeys::found_row());
  WideIndex found = keys.look_up(1, WarpKeys::found_row());
  WarpKeys next = locate(0, first);
  TileLoader<kUnalignedCache> loader;

#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++progress.tiles) {
    const WideIndex later = keys.look_up(step + 2, WarpKeys::found_row());
    loader.fetch(next);
    next = locate(step + 1, found);
    if (step == 0) {
      state.queries_free.wait(++progress.splits % 2);
      load_queries(args, request, rows, panels);
    }
    const int slot = progress.tiles % 2;
    state.empty[slot].wait((progress.tiles / 2 + 1) % 2);
    loader.deliver(shared_address(panels.tiles[slot]), keys.is_fnuz(step));
    const uint16_t present = loader.present();
    if (lane_id() == 0) state.present[slot][group_thread() / 32] = present;
    state.full[slot].await_copies();
    state.full[slot].arrive();
    found = later;
  }
}
