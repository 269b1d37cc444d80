// Fills the stages of latent_wgmma/kernel.cu. Each of the eight warps that hold the output brings
// eight rows, and eight neighbouring lanes move 128 bytes of a row at a time.
//
// fp8 dims are copied as they are, and widened in place.
#pragma once

#include "cuda/latent_wgmma/ring.cuh"
#include "cuda/latent_wgmma/widening.cuh"

namespace latent_wgmma {

// A key's fp8 dims and then its scales wait in its row of these panels. Widening runs through the
// panels twice as fast, and overwrites only what it has read.
constexpr int kFirstRawPanel = 3;
constexpr int kRawBytes = kFormat == Format::kV32 ? kWideOffset : kFp8Dims;

DEVICE unsigned own_chunk() { return threadIdx.x % 8; }
DEVICE unsigned first_row_of_warp() { return (threadIdx.x - kGroupThreads) / 32 * 8; }
// The lane's two rows, within its warp's. A half-warp's differ in their swizzle's top bit.
DEVICE unsigned row_in_warp(int i) { return lane_id() / 8 % 2 * 4 + lane_id() / 16 + 2 * i; }

// The place of the lane's chunk of row i, in a stage's first panel.
DEVICE uint32_t own_offset(int i) {
  return (panel_offset(first_row_of_warp() + row_in_warp(0), own_chunk()) ^ 32 * i) + 256 * i;
}

// A stage's address plus own_offset(), in the form that copy_streaming() needs.
DEVICE uint32_t own_address(uint32_t stage, int i) {
  if (kSparse) return stage + own_offset(i);  // which takes fewer registers
  const uint32_t first = stage + (first_row_of_warp() + row_in_warp(0)) * 128 + 16 * own_chunk();
  return (first ^ 16 * row_in_warp(i)) + 256 * i;
}

DEVICE const char* of_lane(const char* own, unsigned lane) {
  return reinterpret_cast<const char*>(
      __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), lane));
}

DEVICE void load_queries(const Args& args, const Request& request, const RowTile& rows,
                         RingMemory& shared, int stage) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int r = first_row_of_warp() + row_in_warp(i);
    const char* from = opaque(rows.row(args, request, r).query(args) + 16 * own_chunk());
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      const char* panel =
          p < kValuePanels ? shared.stages[stage] + p * kPanelBytes : shared.query_tail;
      copy_async<16>(shared_address(panel) + own_offset(i), from + 128 * p,
                     r < rows.live_rows(args, request));
    }
  }
  shared.filled[stage].await_copies();
  shared.filled[stage].arrive();
}

// Where a warp's keys of four steps lie. Each eight lanes hold those of one step.
class WarpKeys {
 public:
  static constexpr int kSteps = 4;

  DEVICE static WideIndex look_up(const LatentKeys& keys, const RingMemory& shared,
                                  int first_step) {
    return keys.look_up(first_step + lane_id() / 8, own_key(shared));
  }

  DEVICE WarpKeys() {}
  DEVICE WarpKeys(const LatentKeys& keys, const RingMemory& shared, int first_step,
                  WideIndex found) {
    const LatentKey key = keys.locate(first_step + lane_id() / 8, own_key(shared), found);
    record_ = key.record.present ? key.record.bytes : nullptr;
    scales_ = key.scales;
  }

  // Each row's copies are one group.
  DEVICE void copy(const Args& args, RingMemory& shared, unsigned step, int stage) const {
    const unsigned first_lane = step % kSteps * 8;
    const uint8_t present = __ballot_sync(kAllLanes, record_ != nullptr) >> first_lane;
    if (lane_id() == 0) shared.present[stage][first_row_of_warp() / 8] = present;
    const uint32_t to = shared_address(shared.stages[stage]);
    args.flags& kUnaligned ? copy_rows<true>(to, first_lane) : copy_rows<false>(to, first_lane);
    if constexpr (!kWidens) {
      shared.filled[stage].await_copies();
      shared.filled[stage].arrive();
    }
  }

 private:
  DEVICE static int own_key(const RingMemory& shared) {
    const unsigned thread = shared.thread() - kGroupThreads;
    return thread / 32 * 8 + thread % 8;
  }

  // Every other "v32" record begins amid a sector, and keeps that place: see TileAddress.
  DEVICE static int lead_of(const char* record) {
    return kFormat == Format::kV32 ? reinterpret_cast<uint64_t>(record) & 16 : 0;
  }

  template <bool kUnalignedCache>
  DEVICE void copy_rows(uint32_t stage, unsigned first_lane) const {
#pragma unroll(kUnalignedCache ? 1 : 2)
    for (int i = 0; i < 2; ++i) {
      const char* record = of_lane(record_, first_lane + row_in_warp(i));
      const auto copy_bytes = [&](auto bytes, uint32_t to, const char* from) {
        copy_key<bytes, kUnalignedCache>(to, from, record);
      };
      const uint32_t to = own_address(stage, i), raw = to + kFirstRawPanel * kPanelBytes;
      // No register is free for the lead, but the lane's first chunk is until it is widened.
      if (kFormat == Format::kV32) store_shared(to, uint32_t(lead_of(record)));
      const int first = 16 * own_chunk() - lead_of(record);
      const char* from = opaque(record + first);
#pragma unroll(kUnalignedCache ? 1 : kPanels)
      for (int byte = 0; byte < kRawBytes; byte += 128) {
        if ((byte > 0 || first >= 0) && (byte + 128 <= kRawBytes || first + byte < kRawBytes))
          copy_bytes(Constant<16>{}, raw + byte / 128 * kPanelBytes, from + byte);
      }
      if constexpr (kFormat == Format::kV4) {
        const char* scales = of_lane(scales_, first_lane + row_in_warp(i));
        if (first == kRawBytes % 128)
          copy_bytes(Constant<8>{}, raw + kRawBytes / 128 * kPanelBytes, scales);
      }
      from += lead_of(record) + kWideOffset;
#pragma unroll(kUnalignedCache ? 1 : kPanels)
      for (int p = kFp8Panels; p < kPanels; ++p)
        copy_bytes(Constant<16>{}, to + p * kPanelBytes, from + 128 * (p - kFp8Panels));
      if (kWidens) commit_copies();
    }
  }

  const char *record_, *scales_;
};

// Widens row i of the lane, whose warp has waited for its copies.
template <Element kType>
DEVICE void widen_row(uint32_t stage, int i) {
  const uint32_t own = stage + own_offset(i),
                 row = (own ^ 16 * own_chunk()) + kFirstRawPanel * kPanelBytes;
  const unsigned lead = kFormat == Format::kV32 ? load_shared_word(own) : 0;
  const auto raw = [=](unsigned byte) { return (row ^ byte % 128) + byte / 128 * kPanelBytes; };
  const uint32_t halves[2] = {raw(lead + 8 * own_chunk()), raw(lead + 8 * own_chunk() + 64)};
  const uint32_t scales = raw(lead + kFp8Dims);
  struct Raw {
    uint2 halves[2];
    uint32_t scales;
  };
  const auto load = [&](int j) {
    return Raw{{load_shared_pair(halves[0] + j * kPanelBytes),
                load_shared_pair(halves[1] + j * kPanelBytes)},
               load_shared_word(scales + scale_offset(2 * j))};
  };
  Raw next = load(0);
#pragma unroll
  for (int j = 0; j < kValuePanels / 2; ++j) {
    const Raw now = next;
    if (j + 1 < kValuePanels / 2) next = load(j + 1);
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int panel = 2 * j + half;
      if (panel >= kFp8Panels) continue;
      store_shared(own + panel * kPanelBytes,
                   widen_eight<kType>(now.halves[half], scale_of(now.scales, panel)));
    }
  }
}

DEVICE void widen_row(uint32_t stage, int i, bool fnuz) {
  fnuz ? widen_row<Element::kE4m3fnuz>(stage, i) : widen_row<Element::kE4m3fn>(stage, i);
}

// Keeps a split's steps coming: step s is copied once step s - 3 has been added.
class Feed {
 public:
  // The queries count as step -1.
  DEVICE Feed(const Args& args, RingMemory& shared, Turn turn)
      : args_(args),
        shared_(shared),
        keys_(args, shared.walk.request, shared.walk.split),
        steps_(steps_of(shared.walk.request, shared.walk.split)) {
    const WideIndex first = WarpKeys::look_up(keys_, shared, 0);
    found_ = WarpKeys::look_up(keys_, shared, WarpKeys::kSteps);
    load_queries(args, shared.walk.request, shared.walk.rows, shared, turn.stage());
    located_ = WarpKeys(keys_, shared, 0, first);
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      turn = turn.next();
      if (step == kStages - 1) {
        // The first step is widened before the last is asked for, which takes the queries' stage.
        widen_both(0, turn.next().stage());
        shared.weighed[turn.stage()].wait(turn.phase() ^ 1);
      }
      copy(step, turn.stage());
    }
  }

  DEVICE int steps() const { return steps_; }

  // Asks for a step. Steps must come in order.
  DEVICE void copy(int step, int stage) {
    if (step >= steps_) {
      if (kWidens) commit_copies(), commit_copies();
      return;
    }
    if (step > 0 && step % WarpKeys::kSteps == 0) {
      located_ = WarpKeys(keys_, shared_, step, found_);
      found_ = WarpKeys::look_up(keys_, shared_, step + WarpKeys::kSteps);
    }
    located_.copy(args_, shared_, step, stage);
  }

  // Widens one of the lane's two rows of a step, after which one more step has been copied.
  template <int kRow>
  DEVICE void widen(int step, int stage) const {
    if (!kWidens || step >= steps_) return;
    wait_for_copies<3 - kRow>();
    __syncwarp();
    widen_row(shared_address(shared_.stages[stage]), kRow, keys_.is_fnuz(step));
    if (kRow == 1) shared_.filled[stage].arrive();
  }

  // The same for both rows, in half the code.
  DEVICE void widen_both(int step, int stage) const {
    if (!kWidens || step >= steps_) return;
    wait_for_copies<2>();
    __syncwarp();
    NO_UNROLL for (int row = 0; row < 2; ++row) {
      widen_row(shared_address(shared_.stages[stage]), row, keys_.is_fnuz(step));
    }
    shared_.filled[stage].arrive();
  }

 private:
  const Args& args_;
  RingMemory& shared_;
  const LatentKeys keys_;
  const int steps_;
  WarpKeys located_;
  WideIndex found_;  // of the steps after those
};

}  // namespace latent_wgmma
