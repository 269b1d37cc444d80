// Turns a function of one lane's values into a vector instruction, with all its modifiers.
#pragma once

#include <tuple>
#include <utility>

#include "wave.h"

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float> || std::is_same_v<T, f16>;

inline std::pair<int, int> offset_and_width(int select) {
  return select < kWord0 ? std::pair(8 * select, 8) : std::pair(16 * (select - kWord0), 16);
}

// The lanes that write a result. DPP turns off some of those that exec leaves on.
inline u64 writing_lanes(const Wave& wave, const Instruction& op) {
  u64 mask = wave.exec();
  for (size_t lane = 0; lane < op.dpp_sources.size(); ++lane) {
    int from = op.dpp_sources[lane];
    bool has_source = op.bound_ctrl || (from >= 0 && wave.exec() >> from & 1);
    bool selected = op.row_mask >> lane / 16 & op.bank_mask >> lane / 4 % 4 & 1;
    if (!has_source || !selected) mask &= ~(u64{1} << lane);
  }
  return mask;
}

// The low word of source `number`, after DPP, SDWA and op_sel.
[[gnu::noinline]] inline Lanes source_word(const Wave& wave, const Instruction& op,
                                           const Operand& from, int number, bool half) {
  Lanes words = wave.word(from);
  if (half && from.kind == Operand::kReal) words.fill(to_bits(f16(from_bits<float>(from.bits))));
  if (number == 0 && !op.dpp_sources.empty()) {
    const Lanes own = words;
    for (int lane = 0; lane < kLanes; ++lane) {
      int source = op.dpp_sources[lane];
      words[lane] = source >= 0 && wave.exec() >> source & 1 ? own[source] : 0;
    }
  }
  int select = number == 0 ? op.src0_sel : number == 1 ? op.src1_sel : kDword;
  if (half && op.op_sel >> number & 1) select = kWord1;
  if (select != kDword) {
    auto [offset, width] = offset_and_width(select);
    for (u32& word : words) {
      word = from.sign_extend ? signed_field(word, offset, width)
                              : unsigned_field(word, offset, width);
    }
  }
  return words;
}

// Source `number` of an instruction whose sources begin at operand `first`.
template <class T>
[[gnu::noinline]] PerLane<T> source(const Wave& wave, const Instruction& op, int number,
                                    int first = 1) {
  const Operand& from = op.operands.at(first + number);
  Lanes low = source_word(wave, op, from, number, sizeof(T) == 2);
  if (from.negate || from.absolute) {
    const u32 sign = sizeof(T) == 2 ? 0x8000 : 0x80000000;
    const u32 keep = from.absolute ? ~sign : ~0u, flip = from.negate ? sign : 0;
    for (u32& word : low) word = (word & keep) ^ flip;
  }
  const Lanes high = sizeof(T) == 8 ? wave.word(from, 1) : Lanes{};
  PerLane<T> values;
  for (int lane = 0; lane < kLanes; ++lane) {
    values[lane] = from_bits<T>(low[lane] | u64{high[lane]} << 32);
  }
  return values;
}

template <class T>
[[gnu::noinline]] void set_result(Wave& wave, const Instruction& op, PerLane<T> values) {
  if (op.clamp) {
    if constexpr (!kIsFloat<T>) throw Fault("this integer opcode's clamp is not emulated");
    for (T& value : values) value = value > T(0) ? std::min(value, T(1)) : T(0);
  }
  const int index = op.operands[0].index;
  const u64 mask = writing_lanes(wave, op);
  Lanes words;
  for (int lane = 0; lane < kLanes; ++lane) words[lane] = to_bits(values[lane]);
  if (op.dst_sel != kDword) {
    auto [offset, width] = offset_and_width(op.dst_sel);
    const u32 field = ((1u << width) - 1) << offset, kept = op.dst_preserve ? ~field : 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      words[lane] = (words[lane] << offset & field) | (wave.vgpr[index][lane] & kept);
    }
  }
  wave.set_word(index, words, mask);
  if constexpr (sizeof(T) == 8) {
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = to_bits(values[lane]) >> 32;
    wave.set_word(index + 1, words, mask);
  }
}

// A comparison: one bit a lane, and zero for the lanes that are off.
inline void set_result(Wave& wave, const Instruction& op, const PerLane<bool>& values) {
  u64 mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= u64{values[lane]} << lane;
  wave.set_scalar(op.operands[0], mask & wave.exec());
}

template <class F, class R, class... Sources, size_t... kNumbers>
void run_lanewise(Wave& wave, const Instruction& op, std::index_sequence<kNumbers...>) {
  const std::tuple sources{source<Sources>(wave, op, kNumbers)...};
  PerLane<R> results;
  for (int lane = 0; lane < kLanes; ++lane) results[lane] = F{}(get<kNumbers>(sources)[lane]...);
  set_result(wave, op, results);
}

template <class F, class R, class... Sources>
Opcode lanewise_of(R (F::*)(Sources...) const) {
  return {[](Wave& wave, const Instruction& op) {
    run_lanewise<F, R, Sources...>(wave, op, std::index_sequence_for<Sources...>{});
  }};
}

template <class F>
Opcode lanewise(F) {
  return lanewise_of(&F::operator());
}

// As `lanewise`, for an instruction whose last source is its own destination.
template <class F>
Opcode accumulating(F) {
  return {[](Wave& wave, const Instruction& op) {
    Instruction spelled_out = op;
    spelled_out.operands.push_back(op.operands[0]);
    lanewise(F{}).run(wave, spelled_out);
  }};
}

// One half of a packed instruction's source: 16 bits of a register, or one register of a pair.
template <class T>
[[gnu::noinline]] PerLane<T> packed_source(const Wave& wave, const Instruction& op, int number,
                                           bool high) {
  const Operand& from = op.operands.at(1 + number);
  const int part = (high ? op.op_sel_hi : op.op_sel) >> number & 1;
  const u32 flip = ((high ? op.neg_hi : op.neg_lo) >> number & 1u) << (8 * sizeof(T) - 1);
  Lanes words = wave.word(from, sizeof(T) == 4 ? part : 0);
  if (std::is_same_v<T, f16> && from.kind == Operand::kReal) {
    words.fill(to_bits(f16(from_bits<float>(from.bits))));
  }
  PerLane<T> values;
  for (int lane = 0; lane < kLanes; ++lane) {
    values[lane] = from_bits<T>((sizeof(T) == 2 ? words[lane] >> 16 * part : words[lane]) ^ flip);
  }
  return values;
}

template <class F, class T, size_t... kNumbers>
void run_packed(Wave& wave, const Instruction& op, std::index_sequence<kNumbers...>) {
  PerLane<std::conditional_t<sizeof(T) == 2, u32, u64>> results{};
  for (int half = 0; half < 2; ++half) {
    const std::array sources{packed_source<T>(wave, op, kNumbers, half)...};
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] |= u64{to_bits(T(F{}(sources[kNumbers][lane]...)))} << 8 * sizeof(T) * half;
    }
  }
  set_result(wave, op, results);
}

template <class F, class R, class T, class... Rest>
Opcode packed_of(R (F::*)(T, Rest...) const) {
  return {[](Wave& wave, const Instruction& op) {
    run_packed<F, T>(wave, op, std::index_sequence_for<T, Rest...>{});
  }};
}

template <class F>
Opcode packed(F) {
  return packed_of(&F::operator());
}
