// Opcodes that move values between lanes, the matrix instructions among them.
#include <cmath>

#include "lanewise.h"

namespace {

// Element `index` of a lane's part of a matrix.
float bf16_element(const Lanes* words, int lane, int index) {
  return from_bits<float>(words[index / 2][lane] >> index % 2 * 16 << 16);
}

float f16_element(const Lanes* words, int lane, int index) {
  return from_bits<f16>(words[index / 2][lane] >> index % 2 * 16);
}

float f32_element(const Lanes* words, int lane, int index) {
  return from_bits<float>(words[index][lane]);
}

// D = A B + C, for square D. Each group of kSide lanes holds a run of A's columns and of B's rows,
// and the groups take turns at holding four rows of C and D. Exec does not apply.
template <int kSide, int kDepth, float (*element)(const Lanes*, int, int)>
void matrix_multiply(Wave& wave, const Instruction& op) {
  constexpr int kGroups = kLanes / kSide, kRun = kDepth / kGroups, kWords = kSide / kGroups;
  float a[kDepth][kSide], b[kDepth][kSide];
  for (int k = 0; k < kDepth; ++k) {
    for (int i = 0; i < kSide; ++i) {
      a[k][i] = element(&wave.vgpr[op.operands[1].index], k / kRun * kSide + i, k % kRun);
      b[k][i] = element(&wave.vgpr[op.operands[2].index], k / kRun * kSide + i, k % kRun);
    }
  }
  const Operand& c = op.operands[3];
  std::array<Lanes, kWords> d;
  for (int word = 0; word < kWords; ++word) {
    auto sums = std::bit_cast<PerLane<float>>(wave.word(c, c.count ? word : 0));
    for (int k = 0; k < kDepth; ++k) {
      for (int group = 0; group < kGroups; ++group) {
        const float left = a[k][(word / 4 * kGroups + group) * 4 + word % 4];
        for (int j = 0; j < kSide; ++j) sums[group * kSide + j] += left * b[k][j];
      }
    }
    d[word] = std::bit_cast<Lanes>(sums);
  }
  std::ranges::copy(d, &wave.vgpr[op.operands[0].index]);
}

template <int kSide, int kDepth>
void add_half_matrices(Opcodes& table) {
  const std::string side = std::to_string(kSide);
  const std::string name = "v_mfma_f32_" + side + "x" + side + "x" + std::to_string(kDepth);
  table[name + "_bf16"] = {matrix_multiply<kSide, kDepth, bf16_element>};
  table[name + "_f16"] = {matrix_multiply<kSide, kDepth, f16_element>};
}

// Through the LDS crossbar, without touching LDS. A lane that is off supplies zero.
void gather(Wave& wave, const Instruction& op, const Lanes& sources) {
  const Lanes values = wave.word(op.operands.back());
  Lanes results;
  for (int lane = 0; lane < kLanes; ++lane) {
    results[lane] = wave.exec() >> sources[lane] & 1 ? values[sources[lane]] : 0;
  }
  wave.set_word(op.operands[0].index, results, wave.exec());
  wave.issue_load(kLdsQueue, op.operands[0]);
}

void backward_permute(Wave& wave, const Instruction& op) {
  Lanes sources = wave.word(op.operands[1]);
  for (u32& source : sources) source = (source + op.offset) / 4 % kLanes;
  gather(wave, op, sources);
}

void swizzle(Wave& wave, const Instruction& op) {
  if (op.offset >= 0xC000) throw Fault("this swizzle mode is not emulated");
  const int keep = op.offset & 31, set = op.offset >> 5 & 31, flip = op.offset >> 10 & 31;
  Lanes sources;
  for (int lane = 0; lane < kLanes; ++lane) {
    sources[lane] = op.offset & 0x8000 ? (lane & ~3) | (op.offset >> lane % 4 * 2 & 3)
                                       : ((lane & (32 | keep)) | set) ^ flip;
  }
  gather(wave, op, sources);
}

// The odd runs of kRun lanes in one register change places with the even runs of the other.
template <int kRun>
void swap_runs(Wave& wave, const Instruction& op) {
  if (~wave.exec()) throw Fault("a lane swap with lanes turned off is not emulated");
  Lanes &odd = wave.vgpr[op.operands[0].index], &even = wave.vgpr[op.operands[1].index];
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane & kRun) std::swap(odd[lane], even[lane - kRun]);
  }
}

template <int kShift>
void count_lanes_below(Wave& wave, const Instruction& op) {
  const Lanes masks = source<u32>(wave, op, 0);
  Lanes counts = source<u32>(wave, op, 1);
  for (int lane = 0; lane < kLanes; ++lane) {
    counts[lane] += std::popcount(masks[lane] & u32(((u64{1} << lane) - 1) >> kShift));
  }
  set_result(wave, op, counts);
}

}  // namespace

void add_cross_lane_opcodes(Opcodes& table) {
  add_half_matrices<16, 16>(table);
  add_half_matrices<16, 32>(table);
  add_half_matrices<32, 8>(table);
  add_half_matrices<32, 16>(table);
  table["v_mfma_f32_16x16x4_f32"] = {matrix_multiply<16, 4, f32_element>};
  table["v_mfma_f32_32x32x2_f32"] = {matrix_multiply<32, 2, f32_element>};
  table["ds_bpermute_b32"] = {backward_permute, kLdsQueue};
  table["ds_swizzle_b32"] = {swizzle, kLdsQueue};
  table["v_permlane16_swap_b32"] = {swap_runs<16>};
  table["v_permlane32_swap_b32"] = {swap_runs<32>};
  table["v_mbcnt_lo_u32_b32"] = {count_lanes_below<0>};
  table["v_mbcnt_hi_u32_b32"] = {count_lanes_below<32>};
  table["v_readfirstlane_b32"] = {[](Wave& wave, const Instruction& op) {
    const int lane = std::countr_zero(wave.exec()) % kLanes;
    wave.set_scalar(op.operands[0], wave.word(op.operands[1])[lane]);
  }};
  table["v_readlane_b32"] = {[](Wave& wave, const Instruction& op) {
    const int lane = wave.scalar(op.operands[2]) % kLanes;
    wave.set_scalar(op.operands[0], wave.word(op.operands[1])[lane]);
  }};
  table["v_writelane_b32"] = {[](Wave& wave, const Instruction& op) {
    const int lane = wave.scalar(op.operands[2]) % kLanes;
    wave.vgpr[op.operands[0].index][lane] = wave.scalar(op.operands[1]);
  }};
}
