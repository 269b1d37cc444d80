// The warpgroup of latent_wide.cu that brings queries, and tiles of 64 keys, into swizzled panels
// of 16-bit dims. Eight neighbouring lanes move 128 bytes of a row at a time.
#pragma once

#include "hopper_ptx.cuh"
#include "latent_keys.cuh"
#include "tiles.cuh"

constexpr int kPanels = kKeyDims / 64;
constexpr int kFp8Panels = kFp8Dims / 64;
constexpr int kGroupThreads = 128;
constexpr int kHalfDims = kValueDims / 2, kHalfPanels = kHalfDims / 64;

// The halves of a tile are freed and filled apart. Dims that only keys have go with the left one.
DEVICE constexpr int half_of(int panel) { return panel / kHalfPanels % 2; }

struct Panels {
  char queries[kPanels * kPanelBytes];
  char tiles[2][kPanels * kPanelBytes];  // one is filled while the other is used
};

struct RingState {
  alignas(8) uint16_t present[2][4];     // a bit for each key
  PhaseBarrier full[2][2], empty[2][2];  // by tile and half
  PhaseBarrier queries_free;

  DEVICE void init() {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      full[i / 2][i % 2].init(kGroupThreads);
      empty[i / 2][i % 2].init(kGroupThreads);
    }
    queries_free.init(kGroupThreads);
  }
};

// What a block has been through, across splits. It gives each barrier's phase.
struct Progress {
  unsigned tiles : 2 = 0, splits : 1 = 0;
};

DEVICE unsigned group_thread() { return threadIdx.x % kGroupThreads; }
DEVICE unsigned own_chunk() { return threadIdx.x % 8; }

// What an absent key reads. A load under a condition would end in moves that wait for it.
__device__ uint4 zero_record[kRecordBytes / 16];

template <class T, bool kUnalignedSource>
DEVICE T load_bytes(const char* from) {
  if constexpr (!kUnalignedSource) return __ldcg(reinterpret_cast<const T*>(from));
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

// A warp's 16 keys of a tile. Lanes i and 16 + i know where key i is.
class WarpKeys {
 public:
  static constexpr int kOwnRows = 4;

  DEVICE static int found_row() { return group_thread() / 32 * 16 + lane_id() % 16; }
  DEVICE static int row(int i) { return group_thread() / 8 * kOwnRows + i; }

  DEVICE WarpKeys() {}
  DEVICE explicit WarpKeys(LatentKey key)
      : record_(key.record.present ? key.record.bytes : zeros()),
        scales_(key.record.present ? key.scales : zeros()) {}

  DEVICE uint16_t present() const { return __ballot_sync(kAllLanes, record_ != zeros()); }

  // The lane's first 16 bytes of row(i).
  DEVICE const char* record(int i) const { return opaque(of_row(record_, i) + 16 * own_chunk()); }

  DEVICE const char* scales(int i) const { return of_row(scales_, i); }

  // Asks L2 for the record's bytes from `kFirst` to `kEnd`.
  template <int kFirst, int kEnd>
  DEVICE void prefetch() const {
#pragma unroll
    for (int byte = kFirst; byte < kEnd; byte += 256) {
      prefetch_to_l2(record_ + min(byte + lane_id() / 16 * 128, kEnd - 1));
    }
    if (kFormat == Format::kV4) prefetch_to_l2(scales_);
  }

 private:
  DEVICE static const char* zeros() { return reinterpret_cast<const char*>(zero_record); }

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
    const char* record = keys.record(i);
#pragma unroll
    for (int j = 0; j < kLoads; ++j)
      bytes_[j] = load_bytes<uint4, kUnalignedCache>(record + 128 * j);
    scale_ =
        load_bytes<uint32_t, kUnalignedCache>(keys.scales(i) + own_chunk() / kPanelsOfWord * 4);
  }

  template <Element kType, int kHalf>
  DEVICE void widen(uint32_t tile, int row) const {
    // The two halves of the eight lanes begin with opposite chunks, which lie in other banks.
    const int odd = own_chunk() / 4, chunk = own_chunk() % 4 * 2;
    const float own_scale = kFormat == Format::kV4
                                ? power_of_two(scale_ >> own_chunk() % 4 * 8 & 0xff)
                                : __uint_as_float(scale_);
#pragma unroll
    for (int j = kHalf * kLoads / 2; j < (kHalf + 1) * kLoads / 2; ++j) {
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
  static constexpr int kPanelsOfWord = kFormat == Format::kV4 ? 4 : 2;

  DEVICE static unsigned panel(int load) { return 2 * load + own_chunk() / 4; }

  uint4 bytes_[kLoads];
  uint32_t scale_;  // holds that of panel own_chunk()
};

// Copies a row's 16-bit dims, which begin with panel `kFirst`, into the panels of one half.
template <int kFirst, int kHalf, bool kUnalignedRow>
DEVICE void copy_to_panels(uint32_t panels, int row, Source source) {
  panels += panel_offset(row, own_chunk());
#pragma unroll(kUnalignedRow ? 1 : kPanels)
  for (int p = kFirst; p < kPanels; ++p) {
    if (half_of(p) != kHalf) continue;
    const char* from = source.bytes + 128 * (p - kFirst);
    if constexpr (kUnalignedRow) {
      copy_unaligned(panels + p * kPanelBytes, from, 16, source.present);
    } else {
      copy_async<16>(panels + p * kPanelBytes, from, source.present);
    }
  }
}

DEVICE void load_queries(const Args& args, const Request& request, const RowTile& rows,
                         Panels& panels) {
#pragma unroll 1
  for (int r = group_thread() / 8; r < kRows; r += kGroupThreads / 8) {
    const Source query = {opaque(rows.row(args, request, r).query(args) + 16 * own_chunk()),
                          r < rows.live_rows(args, request)};
    copy_to_panels<0, 0, false>(shared_address(panels.queries), r, query);
    copy_to_panels<0, 1, false>(shared_address(panels.queries), r, query);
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

  template <int kHalf>
  DEVICE void deliver(uint32_t tile, bool fnuz) {
#pragma unroll(kUnalignedCache ? 1 : WarpKeys::kOwnRows)
    for (int i = 0; i < WarpKeys::kOwnRows; ++i) {
      copy_to_panels<kFp8Panels, kHalf, kUnalignedCache>(tile, WarpKeys::row(i),
                                                         {keys_.record(i) + kWideOffset, true});
    }
    if constexpr (kFp8Panels > 0)
      fnuz ? widen<Element::kE4m3fnuz, kHalf>(tile) : widen<Element::kE4m3fn, kHalf>(tile);
  }

 private:
  template <Element kType, int kHalf>
  DEVICE void widen(uint32_t tile) {
#pragma unroll(kUnalignedCache ? 1 : WarpKeys::kOwnRows)
    for (int i = 0; i < WarpKeys::kOwnRows; ++i) {
      Fp8Row& row = fp8_[kUnalignedCache ? 0 : i];
      if constexpr (kUnalignedCache) row.fetch<true>(keys_, i);
      row.widen<kType, kHalf>(tile, WarpKeys::row(i));
    }
  }

  WarpKeys keys_;
  Fp8Row fp8_[WarpKeys::kOwnRows];
};

// Fills the ring with a split's tiles. Loads that end in registers are waited for all together, so
// whatever they read is asked of L2 a step earlier.
template <bool kUnalignedCache>
DEVICE void load_split(const Args& args, const Request& request, const Split& split,
                       const RowTile& rows, Panels& panels, RingState& state, Progress& progress) {
  const int steps = split.tiles(), key = WarpKeys::found_row();
  if (steps == 0) return;
  const LatentKeys keys(args, request, split);
  const WideIndex first = keys.look_up(0, key);
  WideIndex found = keys.look_up(1, key);
  state.queries_free.wait(++progress.splits);
  load_queries(args, request, rows, panels);
  WarpKeys next(keys.locate(0, key, first));
  TileLoader<kUnalignedCache> loader;

#pragma unroll 1
  for (int step = 0; step < steps; ++step, ++progress.tiles) {
    const WarpKeys current = next;
    loader.fetch(current);
    next = WarpKeys(keys.locate(step + 1, key, found));
    found = keys.look_up(step + 2, key);
    if constexpr (kFp8Panels > 0) {
      next.prefetch<0, kRecordBytes>();
      if (const char* entry = keys.listed_entry(step + 3, key)) prefetch_to_l2(entry);
    }

    const int slot = progress.tiles % 2;
    const auto fill = [&](auto half, auto then) {
      state.empty[slot][half].wait((progress.tiles / 2 + 1) % 2);
      loader.template deliver<half>(shared_address(panels.tiles[slot]), keys.is_fnuz(step));
      then();
      state.full[slot][half].await_copies();
      state.full[slot][half].arrive();
    };
    fill(Constant<0>{}, [&] {
      const uint16_t present = current.present();
      if (lane_id() == 0) state.present[slot][group_thread() / 32] = present;
      // The right half is freed too late for a trip to memory.
      if constexpr (kFp8Panels == 0) current.prefetch<2 * kHalfDims, 2 * kValueDims>();
    });
    fill(Constant<1>{}, [] {});
  }
}
