// The state of one wave: its registers, and the loads that it has not yet waited for.
#pragma once

#include <algorithm>
#include <bit>

#include "memory.h"

constexpr int kVcc = 106, kM0 = 124, kExec = 126, kScalarRegisters = 128;
constexpr int kVectorRegisters = 512;
constexpr u32 kPoison = 0xFFFFFFFF;  // NaN in every float format but e4m3fnuz

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };
  struct Load {
    Queue queue;
    u32 ticket;
  };

  int id;
  GlobalMemory* global;
  Lds* lds;
  u64 image_base;
  size_t next;  // an index into the program
  State state;
  bool scc;
  std::array<u32, kScalarRegisters> sgpr;
  alignas(64) std::array<Lanes, kVectorRegisters> vgpr;
  // Each queue numbers its operations from 1. A load's data arrives at once, but its registers are
  // off limits until an s_waitcnt covers its ticket.
  std::array<u32, kQueues> issued, landed;
  std::array<Load, kScalarRegisters + kVectorRegisters> loads;

  u64 pair(int index) const { return sgpr[index] | u64{sgpr[index + 1]} << 32; }
  void set_pair(int index, u64 value) { sgpr[index] = value, sgpr[index + 1] = value >> 32; }
  u64 exec() const { return pair(kExec); }

  u64 scalar(const Operand& from) const {
    if (from.kind == Operand::kVector) throw Fault("a vector register in a scalar operand");
    if (from.kind != Operand::kScalar) return from.bits;
    return from.count > 1 ? pair(from.index) : sgpr[from.index];
  }

  void set_scalar(const Operand& to, u64 value) {
    sgpr[to.index] = value;
    if (to.count > 1) sgpr[to.index + 1] = value >> 32;
  }

  // One 32-bit word of any operand.
  Lanes word(const Operand& from, int number = 0) const {
    if (from.kind == Operand::kVector) return vgpr[from.index + number];
    Lanes same;
    same.fill(scalar(from) >> 32 * number);
    return same;
  }

  void set_word(int index, const Lanes& values, u64 mask) {
    Lanes& to = vgpr[index];
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = mask >> lane & 1 ? values[lane] : to[lane];
  }

  std::span<Load> loads_of(const Operand& operand) {
    int first = operand.index + (operand.kind == Operand::kVector ? kScalarRegisters : 0);
    return {&loads[first], static_cast<size_t>(operand.count)};
  }

  void require_landed(const Instruction& instruction) {
    // Loads of an ordered queue may overwrite each other.
    Queue may_follow = instruction.lds ? kNoQueue : instruction.opcode.fills;
    for (const Operand& operand : instruction.operands) {
      for (Load load : loads_of(operand)) {
        if (load.ticket > landed[load.queue] &&
            (load.queue != may_follow || load.queue == kScalarQueue)) {
          throw Fault("missing wait: a register is used before its load has landed");
        }
      }
      may_follow = kNoQueue;
    }
  }

  void issue_load(Queue queue, const Operand& to) {
    std::ranges::fill(loads_of(to), Load{queue, ++issued[queue]});
  }

  void wait(Queue queue, u32 in_flight) {
    if (issued[queue] > in_flight)
      landed[queue] = std::max(landed[queue], issued[queue] - in_flight);
    lds->land(id, landed);
  }
};

template <class F>
void for_each_lane(u64 mask, F visit) {
  for (; mask; mask &= mask - 1) visit(std::countr_zero(mask));
}

// The low bits of `bits` as a T, and back.
template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<u32>(bits));
  } else if constexpr (std::is_same_v<T, f16>) {
    return std::bit_cast<f16>(static_cast<u16>(bits));
  } else {
    return static_cast<T>(bits);
  }
}

inline u32 to_bits(float value) { return std::bit_cast<u32>(value); }
inline u32 to_bits(f16 value) { return std::bit_cast<u16>(value); }
template <std::integral T>
auto to_bits(T value) {
  return static_cast<std::make_unsigned_t<T>>(value);
}

inline u32 unsigned_field(u32 value, u32 offset, u32 width) {
  return value >> offset & ((u64{1} << width) - 1);
}

inline i32 signed_field(i32 value, u32 offset, u32 width) {
  return width ? static_cast<i64>(u64(value >> offset) << (64 - width)) >> (64 - width) : 0;
}
