// The scalar ALU and control flow.
#include "wave.h"

namespace {

// F takes the sources and SCC, which it may set.
template <class F, class R, class A>
Opcode alu_of(R (F::*)(A, bool&) const) {
  return {[](Wave& wave, const Instruction& op) {
    wave.set_scalar(op.operands[0], F{}(wave.scalar(op.operands[1]), wave.scc));
  }};
}

// With two operands, as in s_addk_i32, the destination is the first source too.
template <class F, class R, class A, class B>
Opcode alu_of(R (F::*)(A, B, bool&) const) {
  return {[](Wave& wave, const Instruction& op) {
    const Operand* last = &op.operands.back();
    wave.set_scalar(op.operands[0], F{}(wave.scalar(last[-1]), wave.scalar(last[0]), wave.scc));
  }};
}

template <class F>
Opcode alu(F) {
  return alu_of(&F::operator());
}

template <class T>
T noting_nonzero(T value, bool& scc) {
  scc = value != 0;
  return value;
}

u32 noting_carry(u64 value, bool& scc) {
  scc = value >> 32;
  return value;
}

i32 noting_overflow(i64 value, bool& scc) {
  scc = value != static_cast<i32>(value);
  return value;
}

template <class F>
void add_logic(Opcodes& table, const std::string& name, F) {
  table["s_" + name + "_b32"] =
      alu([](u32 a, u32 b, bool& scc) { return noting_nonzero<u32>(F{}(a, b), scc); });
  table["s_" + name + "_b64"] =
      alu([](u64 a, u64 b, bool& scc) { return noting_nonzero(F{}(a, b), scc); });
  table["s_" + name + "_saveexec_b64"] = {[](Wave& wave, const Instruction& op) {
    const u64 before = wave.exec();
    wave.set_pair(kExec, noting_nonzero(F{}(wave.scalar(op.operands[1]), before), wave.scc));
    wave.set_scalar(op.operands[0], before);
  }};
}

template <class T, class F>
Opcode comparison(F) {
  return {[](Wave& wave, const Instruction& op) {
    wave.scc = F{}(T(wave.scalar(op.operands[0])), T(wave.scalar(op.operands[1])));
  }};
}

template <class T>
void add_typed(Opcodes& table, const std::string& type) {
  for (std::string prefix : {"s_cmp_", "s_cmpk_"}) {
    table[prefix + "eq_" + type] = comparison<T>(std::equal_to{});
    table[prefix + "lg_" + type] = comparison<T>(std::not_equal_to{});
    table[prefix + "lt_" + type] = comparison<T>(std::less{});
    table[prefix + "le_" + type] = comparison<T>(std::less_equal{});
    table[prefix + "gt_" + type] = comparison<T>(std::greater{});
    table[prefix + "ge_" + type] = comparison<T>(std::greater_equal{});
  }
  table["s_min_" + type] = alu([](T a, T b, bool& scc) { return (scc = a < b) ? a : b; });
  table["s_max_" + type] = alu([](T a, T b, bool& scc) { return (scc = a > b) ? a : b; });
}

template <class T>
void add_bitwise(Opcodes& table) {
  static constexpr int kBits = 8 * sizeof(T);
  using Signed = std::make_signed_t<T>;
  const std::string bits = std::to_string(kBits);
  table["s_mov_b" + bits] = alu([](T a, bool&) { return a; });
  table["s_not_b" + bits] = alu([](T a, bool& scc) { return noting_nonzero(~a, scc); });
  table["s_brev_b" + bits] =
      alu([](T a, bool&) { return __builtin_bitreverse64(a) >> (64 - kBits); });
  table["s_cselect_b" + bits] = alu([](T a, T b, bool& scc) { return scc ? a : b; });
  table["s_lshl_b" + bits] =
      alu([](T a, u32 n, bool& scc) { return noting_nonzero(a << n % kBits, scc); });
  table["s_lshr_b" + bits] =
      alu([](T a, u32 n, bool& scc) { return noting_nonzero(a >> n % kBits, scc); });
  table["s_ashr_i" + bits] =
      alu([](Signed a, u32 n, bool& scc) { return noting_nonzero(a >> n % kBits, scc); });
  table["s_bfm_b" + bits] =
      alu([](u32 width, u32 at, bool&) { return ((T{1} << width % kBits) - 1) << at % kBits; });
  auto field = []<class V>(V value, u32 where, bool& scc) {
    const int width = std::min<int>(where >> 16 & 127, kBits), spare = kBits - width;
    return noting_nonzero<V>(width ? V(T(value >> where % kBits) << spare) >> spare : 0, scc);
  };
  using Field = decltype(field);
  table["s_bfe_u" + bits] = alu([](T a, u32 b, bool& scc) { return Field{}(a, b, scc); });
  table["s_bfe_i" + bits] = alu([](Signed a, u32 b, bool& scc) { return Field{}(a, b, scc); });
  table["s_bitset0_b" + bits] = alu([](T a, u32 n, bool&) { return a & ~(T{1} << n % kBits); });
  table["s_bitset1_b" + bits] = alu([](T a, u32 n, bool&) { return a | T{1} << n % kBits; });
  table["s_bitcmp0_b" + bits] = comparison<T>([](T a, T n) { return !(a >> n % kBits & 1); });
  table["s_bitcmp1_b" + bits] = comparison<T>([](T a, T n) { return a >> n % kBits & 1; });
  table["s_bcnt1_i32_b" + bits] =
      alu([](T a, bool& scc) { return noting_nonzero(std::popcount(a), scc); });
  table["s_ff1_i32_b" + bits] = alu([](T a, bool&) { return a ? std::countr_zero(a) : -1; });
  table["s_flbit_i32_b" + bits] = alu([](T a, bool&) { return a ? std::countl_zero(a) : -1; });
}

void add_arithmetic(Opcodes& table) {
  table["s_add_u32"] = alu([](u32 a, u32 b, bool& scc) { return noting_carry(u64{a} + b, scc); });
  table["s_sub_u32"] = alu([](u32 a, u32 b, bool& scc) { return noting_carry(u64{a} - b, scc); });
  table["s_addc_u32"] =
      alu([](u32 a, u32 b, bool& scc) { return noting_carry(u64{a} + b + scc, scc); });
  table["s_subb_u32"] =
      alu([](u32 a, u32 b, bool& scc) { return noting_carry(u64{a} - b - scc, scc); });
  table["s_add_i32"] = table["s_addk_i32"] =
      alu([](i32 a, i32 b, bool& scc) { return noting_overflow(i64{a} + b, scc); });
  table["s_sub_i32"] =
      alu([](i32 a, i32 b, bool& scc) { return noting_overflow(i64{a} - b, scc); });
  table["s_mul_i32"] = table["s_mulk_i32"] = alu([](u32 a, u32 b, bool&) { return a * b; });
  table["s_mul_hi_u32"] = alu([](u32 a, u32 b, bool&) { return u64{a} * b >> 32; });
  table["s_mul_hi_i32"] = alu([](i32 a, i32 b, bool&) { return i64{a} * b >> 32; });
  table["s_abs_i32"] = alu([](i32 a, bool& scc) { return noting_nonzero(a < 0 ? -a : a, scc); });
  table["s_movk_i32"] = alu([](i32 a, bool&) { return a; });
  table["s_sext_i32_i8"] = alu([](int8_t a, bool&) { return i32{a}; });
  table["s_sext_i32_i16"] = alu([](i16 a, bool&) { return i32{a}; });
  table["s_pack_ll_b32_b16"] = alu([](u16 a, u32 b, bool&) { return a | b << 16; });
  table["s_pack_lh_b32_b16"] = alu([](u16 a, u32 b, bool&) { return a | (b & 0xFFFF0000); });
  table["s_pack_hh_b32_b16"] = alu([](u32 a, u32 b, bool&) { return a >> 16 | (b & 0xFFFF0000); });
  [&]<int... kShift>(std::integer_sequence<int, kShift...>) {
    ((table["s_lshl" + std::to_string(kShift) + "_add_u32"] =
          alu([](u32 a, u32 b, bool& scc) { return noting_carry((u64{a} << kShift) + b, scc); })),
     ...);
  }(std::integer_sequence<int, 1, 2, 3, 4>{});
}

template <class F>
Opcode branch(F) {
  return {[](Wave& wave, const Instruction& op) {
    if (F{}(wave)) wave.next = op.target;
  }};
}

void add_control(Opcodes& table) {
  table["s_branch"] = branch([](Wave&) { return true; });
  table["s_cbranch_scc0"] = branch([](Wave& wave) { return !wave.scc; });
  table["s_cbranch_scc1"] = branch([](Wave& wave) { return wave.scc; });
  table["s_cbranch_vccz"] = branch([](Wave& wave) { return !wave.pair(kVcc); });
  table["s_cbranch_vccnz"] = branch([](Wave& wave) { return wave.pair(kVcc); });
  table["s_cbranch_execz"] = branch([](Wave& wave) { return !wave.exec(); });
  table["s_cbranch_execnz"] = branch([](Wave& wave) { return wave.exec(); });
  table["s_getpc_b64"] = {[](Wave& wave, const Instruction& op) {
    wave.set_scalar(op.operands[0], wave.image_base + op.address + 4);
  }};
  table["s_barrier"] = {[](Wave& wave, const Instruction&) { wave.state = Wave::kAtBarrier; }};
  table["s_endpgm"] = {[](Wave& wave, const Instruction&) { wave.state = Wave::kEnded; }};
  table["s_trap"] = {[](Wave&, const Instruction&) { throw Fault("the kernel trapped"); }};
  table["s_nop"] = table["s_setprio"] = {[](Wave&, const Instruction&) {}};
  table["s_waitcnt"] = {[](Wave& wave, const Instruction& op) {
    if (op.vmcnt >= 0) wave.wait(kGlobalQueue, op.vmcnt);
    if (op.lgkmcnt >= 0) wave.wait(kLdsQueue, op.lgkmcnt);
    if (op.lgkmcnt == 0) wave.wait(kScalarQueue, 0);
  }};
}

}  // namespace

void add_scalar_opcodes(Opcodes& table) {
  add_logic(table, "and", [](u64 a, u64 b) { return a & b; });
  add_logic(table, "or", [](u64 a, u64 b) { return a | b; });
  add_logic(table, "xor", [](u64 a, u64 b) { return a ^ b; });
  add_logic(table, "andn2", [](u64 a, u64 b) { return a & ~b; });
  add_logic(table, "orn2", [](u64 a, u64 b) { return a | ~b; });
  add_logic(table, "nand", [](u64 a, u64 b) { return ~(a & b); });
  add_logic(table, "nor", [](u64 a, u64 b) { return ~(a | b); });
  add_logic(table, "xnor", [](u64 a, u64 b) { return ~(a ^ b); });
  add_typed<i32>(table, "i32");
  add_typed<u32>(table, "u32");
  table["s_cmp_eq_u64"] = comparison<u64>(std::equal_to{});
  table["s_cmp_lg_u64"] = comparison<u64>(std::not_equal_to{});
  add_bitwise<u32>(table);
  add_bitwise<u64>(table);
  add_arithmetic(table);
  add_control(table);
}
