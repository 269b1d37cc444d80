// Opcodes that move data between registers and memory.
#include "wave.h"

namespace {

// Where in a register a value narrower than 32 bits goes.
enum Narrow { kZeroExtended, kSignExtended, kHighHalf };

// What one lane moves.
template <int kBytes, Narrow kNarrow = kZeroExtended>
struct Piece {
  static constexpr int kSize = kBytes, kWords = (kBytes + 3) / 4;
  u32 words[kWords] = {};

  static Piece of(const Wave& wave, int index, int lane) {
    Piece piece;
    for (int word = 0; word < kWords; ++word) piece.words[word] = wave.vgpr[index + word][lane];
    if (kNarrow == kHighHalf) piece.words[0] >>= 16;
    return piece;
  }

  // With ECC on, as on these GPUs, a load into half a register clears the other half.
  void put(Wave& wave, int index, int lane) {
    if (kNarrow == kSignExtended) words[0] = signed_field(words[0], 0, 8 * kBytes);
    if (kNarrow == kHighHalf) words[0] <<= 16;
    for (int word = 0; word < kWords; ++word) wave.vgpr[index + word][lane] = words[word];
  }
};

template <int kWords>
void scalar_load(Wave& wave, const Instruction& op) {
  const u64 address = wave.scalar(op.operands[1]) + wave.scalar(op.operands[2]) + op.offset;
  if (address % 4) throw Fault("a scalar load is not aligned");
  const void* from = wave.global->at(address, 4 * kWords, false);
  std::memcpy(&wave.sgpr[op.operands[0].index], from, 4 * kWords);
  wave.issue_load(kScalarQueue, op.operands[0]);
}

constexpr u64 kDropped = ~u64{0} - 1;  // a buffer access past its range reads zero, writes nothing

struct Global {
  static constexpr int kStoreAddress = 0, kStoreData = 1;

  static u64 address(const Wave& wave, const Instruction& op, int first, int lane, int) {
    const Operand &vector = op.operands[first], &base = op.operands.back();
    const u64 high = base.kind == Operand::kOff ? u64{wave.vgpr[vector.index + 1][lane]} << 32
                                                : wave.scalar(base);
    return high + wave.vgpr[vector.index][lane] + op.offset;
  }
};

struct Buffer {
  static constexpr int kStoreAddress = 1, kStoreData = 0;

  static u64 address(const Wave& wave, const Instruction& op, int first, int lane, int size) {
    const int descriptor = op.operands[first + 1].index;
    if (wave.sgpr[descriptor + 1] >> 31) throw Fault("a swizzled buffer is not emulated");
    const u64 offset = u64{op.offen ? wave.vgpr[op.operands[first].index][lane] : 0} + op.offset;
    if (offset + size > wave.sgpr[descriptor + 2]) return kDropped;
    return (wave.pair(descriptor) << 16 >> 16) + u32(wave.scalar(op.operands[first + 2])) + offset;
  }
};

// With `lds`, the lanes' pieces go side by side to the LDS address in m0, not to a register.
template <class Space, class P>
void load(Wave& wave, const Instruction& op) {
  for_each_lane(wave.exec(), [&](int lane) {
    P piece;
    const u64 address = Space::address(wave, op, op.lds ? 0 : 1, lane, P::kSize);
    if (address != kDropped) {
      std::memcpy(piece.words, wave.global->at(address, P::kSize, false), P::kSize);
    }
    if (!op.lds) return piece.put(wave, op.operands[0].index, lane);
    const u32 to = wave.sgpr[kM0] + op.offset + lane * sizeof piece;
    wave.lds->write(wave.id, kGlobalQueue, wave.issued[kGlobalQueue] + 1, to, sizeof piece, &piece);
  });
  wave.issue_load(kGlobalQueue, op.lds ? Operand{} : op.operands[0]);
}

template <class Space, class P>
void store(Wave& wave, const Instruction& op) {
  for_each_lane(wave.exec(), [&](int lane) {
    const u64 address = Space::address(wave, op, Space::kStoreAddress, lane, P::kSize);
    if (address == kDropped) return;
    const P piece = P::of(wave, op.operands[Space::kStoreData].index, lane);
    std::memcpy(wave.global->at(address, P::kSize, true), piece.words, P::kSize);
  });
  ++wave.issued[kGlobalQueue];
}

// An instruction moves one piece at `offset`, or two at offset0 and offset1 times kUnit.
template <int kUnit>
u32 lds_offset(const Instruction& op, int number) {
  return kUnit ? (number ? op.offset1 : op.offset0) * kUnit : op.offset;
}

template <class P, int kUnit = 0>
void lds_read(Wave& wave, const Instruction& op) {
  const Lanes addresses = wave.word(op.operands[1]);
  for (int number = 0; number < (kUnit ? 2 : 1); ++number) {
    for_each_lane(wave.exec(), [&](int lane) {
      P piece;
      wave.lds->read(wave.id, addresses[lane] + lds_offset<kUnit>(op, number), P::kSize, &piece);
      piece.put(wave, op.operands[0].index + number * P::kWords, lane);
    });
  }
  wave.issue_load(kLdsQueue, op.operands[0]);
}

template <class P, int kUnit = 0>
void lds_write(Wave& wave, const Instruction& op) {
  const Lanes addresses = wave.word(op.operands[0]);
  const u32 ticket = ++wave.issued[kLdsQueue];
  for (int number = 0; number < (kUnit ? 2 : 1); ++number) {
    for_each_lane(wave.exec(), [&](int lane) {
      const P piece = P::of(wave, op.operands[1 + number].index, lane);
      const u32 address = addresses[lane] + lds_offset<kUnit>(op, number);
      wave.lds->write(wave.id, kLdsQueue, ticket, address, P::kSize, &piece);
    });
  }
}

// Each 16 lanes read a matrix of 16 columns row by row, and each lane receives one column.
template <class T>
void lds_read_transposed(Wave& wave, const Instruction& op) {
  constexpr int kRows = 8 / sizeof(T);
  if (~wave.exec()) throw Fault("a transposing read needs every lane");
  T matrices[kLanes / 16][kRows][16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const u32 address = wave.vgpr[op.operands[1].index][lane] + op.offset;
    if (address % 8) throw Fault("a transposing read is not aligned");
    wave.lds->read(wave.id, address, 8, reinterpret_cast<u8*>(matrices) + 8 * lane);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    std::array<T, kRows> column;
    for (int row = 0; row < kRows; ++row) column[row] = matrices[lane / 16][row][lane % 16];
    std::bit_cast<Piece<8>>(column).put(wave, op.operands[0].index, lane);
  }
  wave.issue_load(kLdsQueue, op.operands[0]);
}

// Global memory and LDS name each size differently. An empty name is an opcode that does not exist.
template <class P>
void add_size(Opcodes& table, const std::string& global_load, const std::string& global_store,
              const std::string& lds_load, const std::string& lds_store) {
  table["global_load_" + global_load] = {load<Global, P>, kGlobalQueue};
  table["buffer_load_" + global_load] = {load<Buffer, P>, kGlobalQueue};
  table["ds_read_" + lds_load] = {lds_read<P>, kLdsQueue};
  if (global_store.empty()) return;
  table["global_store_" + global_store] = {store<Global, P>};
  table["buffer_store_" + global_store] = {store<Buffer, P>};
  table["ds_write_" + lds_store] = {lds_write<P>};
}

template <int kBytes>
void add_lds_pairs(Opcodes& table) {
  const std::string bits = std::to_string(8 * kBytes);
  table["ds_read2_b" + bits] = {lds_read<Piece<kBytes>, kBytes>, kLdsQueue};
  table["ds_read2st64_b" + bits] = {lds_read<Piece<kBytes>, 64 * kBytes>, kLdsQueue};
  table["ds_write2_b" + bits] = {lds_write<Piece<kBytes>, kBytes>};
  table["ds_write2st64_b" + bits] = {lds_write<Piece<kBytes>, 64 * kBytes>};
}

}  // namespace

void add_memory_opcodes(Opcodes& table) {
  table["s_load_dword"] = {scalar_load<1>, kScalarQueue};
  table["s_load_dwordx2"] = {scalar_load<2>, kScalarQueue};
  table["s_load_dwordx4"] = {scalar_load<4>, kScalarQueue};
  table["s_load_dwordx8"] = {scalar_load<8>, kScalarQueue};
  table["s_load_dwordx16"] = {scalar_load<16>, kScalarQueue};
  add_size<Piece<1>>(table, "ubyte", "byte", "u8", "b8");
  add_size<Piece<2>>(table, "ushort", "short", "u16", "b16");
  add_size<Piece<4>>(table, "dword", "dword", "b32", "b32");
  add_size<Piece<8>>(table, "dwordx2", "dwordx2", "b64", "b64");
  add_size<Piece<12>>(table, "dwordx3", "dwordx3", "b96", "b96");
  add_size<Piece<16>>(table, "dwordx4", "dwordx4", "b128", "b128");
  add_size<Piece<1, kSignExtended>>(table, "sbyte", "", "i8", "");
  add_size<Piece<2, kSignExtended>>(table, "sshort", "", "i16", "");
  add_size<Piece<1, kHighHalf>>(table, "ubyte_d16_hi", "byte_d16_hi", "u8_d16_hi", "b8_d16_hi");
  add_size<Piece<2, kHighHalf>>(table, "short_d16_hi", "short_d16_hi", "u16_d16_hi", "b16_d16_hi");
  add_lds_pairs<4>(table);
  add_lds_pairs<8>(table);
  table["ds_read_b64_tr_b8"] = {lds_read_transposed<u8>, kLdsQueue};
  table["ds_read_b64_tr_b16"] = {lds_read_transposed<u16>, kLdsQueue};
}
