// A decoded instruction, and the table that gives each opcode its meaning.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;

constexpr int kLanes = 64;
template <class T>
using PerLane = std::array<T, kLanes>;
using Lanes = PerLane<u32>;

// The kernel did something that has no defined result on the hardware.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Operand {
  // By the letter that disassembly.py writes. Accumulation registers follow the vector ones.
  enum Kind : char { kScalar = 's', kVector = 'v', kInteger = 'i', kReal = 'r', kOff = 'o' };
  Kind kind;
  int index, count;
  u64 bits;  // of a constant; a real one is a float
  bool negate, absolute, sign_extend;
};

// The bytes of a register that an SDWA instruction reads or writes.
enum Select { kByte0, kByte1, kByte2, kByte3, kWord0, kWord1, kDword };

struct Wave;
struct Instruction;
using Handler = void (*)(Wave&, const Instruction&);

// What the result of a load waits on. Scalar loads share LDS's counter, but return in any order.
enum Queue { kNoQueue, kGlobalQueue, kLdsQueue, kScalarQueue, kQueues };

struct Opcode {
  Handler run;
  Queue fills = kNoQueue;  // the queue through which its first operand is loaded
};

struct Instruction {
  Opcode opcode;
  u64 address;
  std::vector<Operand> operands;
  std::vector<int> dpp_sources;  // the lane that each lane reads, or -1
  // Modifiers, under the disassembler's names. A list such as op_sel has one bit an operand.
  int target = 0, offset = 0, offset0 = 0, offset1 = 0, offen = 0, lds = 0;
  int vmcnt = -1, lgkmcnt = -1;
  int op_sel = 0, op_sel_hi = -1, neg_lo = 0, neg_hi = 0, clamp = 0, bitop3 = 0;
  int row_mask = 15, bank_mask = 15, bound_ctrl = 0;
  int dst_sel = kDword, dst_preserve = 0, src0_sel = kDword, src1_sel = kDword;
};

using Opcodes = std::map<std::string, Opcode>;
void add_scalar_opcodes(Opcodes&);
void add_integer_opcodes(Opcodes&);
void add_float_opcodes(Opcodes&, bool fnuz);
void add_cross_lane_opcodes(Opcodes&);
void add_memory_opcodes(Opcodes&);
