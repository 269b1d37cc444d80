// The vector ALU's integer and bitwise opcodes.
#include <limits>

#include "lanewise.h"

namespace {

template <class T>
void add_comparisons(Opcodes& table, const std::string& type) {
  table["v_cmp_eq_" + type] = lanewise([](T a, T b) { return a == b; });
  table["v_cmp_ne_" + type] = lanewise([](T a, T b) { return a != b; });
  table["v_cmp_lt_" + type] = lanewise([](T a, T b) { return a < b; });
  table["v_cmp_le_" + type] = lanewise([](T a, T b) { return a <= b; });
  table["v_cmp_gt_" + type] = lanewise([](T a, T b) { return a > b; });
  table["v_cmp_ge_" + type] = lanewise([](T a, T b) { return a >= b; });
}

template <class T>
void add_ordering(Opcodes& table, const std::string& type) {
  using std::max, std::min;
  add_comparisons<T>(table, type);
  table["v_min_" + type] = lanewise([](T a, T b) { return min(a, b); });
  table["v_max_" + type] = lanewise([](T a, T b) { return max(a, b); });
  table["v_min3_" + type] = lanewise([](T a, T b, T c) { return min(min(a, b), c); });
  table["v_max3_" + type] = lanewise([](T a, T b, T c) { return max(max(a, b), c); });
  table["v_med3_" + type] =
      lanewise([](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); });
}

// A sum, which saturates under `clamp`.
template <class T, bool kPacked = false, class F>
Opcode sum(F) {
  return {[](Wave& wave, const Instruction& op) {
    using Limits = std::numeric_limits<T>;
    const auto opcode = [](auto each) {
      if constexpr (kPacked) return packed(each);
      return lanewise(each);
    };
    if (!op.clamp) return opcode([](T a, T b) { return T(F{}(a, b)); }).run(wave, op);
    Instruction plain = op;
    plain.clamp = 0;
    opcode([](T a, T b) {
      return T(std::clamp<i64>(F{}(a, b), Limits::min(), Limits::max()));
    }).run(wave, plain);
  }};
}

// Operand 1 receives the carries, and operand 4, if there is one, supplies them.
template <class F>
Opcode carrying(F) {
  return {[](Wave& wave, const Instruction& op) {
    const Lanes a = source<u32>(wave, op, 0, 2), b = source<u32>(wave, op, 1, 2);
    const u64 carries_in = op.operands.size() > 4 ? wave.scalar(op.operands[4]) : 0;
    u64 carries = 0;
    Lanes results;
    for (int lane = 0; lane < kLanes; ++lane) {
      const u64 wide = F{}(a[lane], b[lane], carries_in >> lane & 1);
      results[lane] = wide;
      carries |= (wide >> 32 & 1) << lane;
    }
    set_result(wave, op, results);
    wave.set_scalar(op.operands[1], carries & wave.exec());
  }};
}

template <class Narrow, class Wide>
void wide_multiply_add(Wave& wave, const Instruction& op) {
  const auto a = source<Narrow>(wave, op, 0, 2), b = source<Narrow>(wave, op, 1, 2);
  auto sums = source<Wide>(wave, op, 2, 2);
  u64 carries = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    carries |= u64{__builtin_add_overflow(Wide{a[lane]} * b[lane], sums[lane], &sums[lane])}
               << lane;
  }
  set_result(wave, op, sums);
  wave.set_scalar(op.operands[1], carries & wave.exec());
}

u32 low24(u32 value) { return unsigned_field(value, 0, 24); }
i64 signed_low24(i32 value) { return signed_field(value, 0, 24); }

void add_arithmetic(Opcodes& table) {
  auto plus = [](i64 a, i64 b) { return a + b; };
  auto minus = [](i64 a, i64 b) { return a - b; };
  auto reversed = [](i64 a, i64 b) { return b - a; };
  table["v_add_u32"] = sum<u32>(plus), table["v_add_u16"] = sum<u16>(plus);
  table["v_sub_u32"] = sum<u32>(minus), table["v_sub_u16"] = sum<u16>(minus);
  table["v_subrev_u32"] = sum<u32>(reversed), table["v_subrev_u16"] = sum<u16>(reversed);
  table["v_add_co_u32"] = table["v_addc_co_u32"] =
      carrying([](u64 a, u64 b, u64 carry) { return a + b + carry; });
  table["v_sub_co_u32"] = table["v_subb_co_u32"] =
      carrying([](u64 a, u64 b, u64 borrow) { return a - b - borrow; });
  table["v_subrev_co_u32"] = table["v_subbrev_co_u32"] =
      carrying([](u64 a, u64 b, u64 borrow) { return b - a - borrow; });
  table["v_add3_u32"] = lanewise([](u32 a, u32 b, u32 c) { return a + b + c; });
  table["v_xad_u32"] = lanewise([](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  table["v_sad_u32"] = lanewise([](u32 a, u32 b, u32 c) { return (a > b ? a - b : b - a) + c; });
  table["v_lshl_add_u32"] = lanewise([](u32 a, u32 n, u32 c) { return (a << n % 32) + c; });
  table["v_lshl_add_u64"] = lanewise([](u64 a, u32 n, u64 c) { return (a << n % 8) + c; });
  table["v_add_lshl_u32"] = lanewise([](u32 a, u32 b, u32 n) { return (a + b) << n % 32; });
  table["v_mul_lo_u16"] = lanewise([](u16 a, u16 b) { return u16(u32{a} * b); });
  table["v_mad_legacy_u16"] = lanewise([](u16 a, u16 b, u16 c) { return u16(u32{a} * b + c); });
  table["v_mul_lo_u32"] = lanewise([](u32 a, u32 b) { return a * b; });
  table["v_mul_hi_u32"] = lanewise([](u32 a, u32 b) { return u32(u64{a} * b >> 32); });
  table["v_mul_hi_i32"] = lanewise([](i32 a, i32 b) { return i32(i64{a} * b >> 32); });
  table["v_mul_u32_u24"] = lanewise([](u32 a, u32 b) { return low24(a) * low24(b); });
  table["v_mul_hi_u32_u24"] =
      lanewise([](u32 a, u32 b) { return u32(u64{low24(a)} * low24(b) >> 32); });
  table["v_mad_u32_u24"] = lanewise([](u32 a, u32 b, u32 c) { return low24(a) * low24(b) + c; });
  table["v_mul_i32_i24"] =
      lanewise([](i32 a, i32 b) { return i32(signed_low24(a) * signed_low24(b)); });
  table["v_mul_hi_i32_i24"] =
      lanewise([](i32 a, i32 b) { return i32(signed_low24(a) * signed_low24(b) >> 32); });
  table["v_mad_i32_i24"] =
      lanewise([](i32 a, i32 b, i32 c) { return i32(signed_low24(a) * signed_low24(b) + c); });
  table["v_mad_u64_u32"] = {wide_multiply_add<u32, u64>};
  table["v_mad_i64_i32"] = {wide_multiply_add<i32, i64>};
  table["v_pk_add_u16"] = sum<u16, true>(plus), table["v_pk_add_i16"] = sum<i16, true>(plus);
  table["v_pk_sub_u16"] = sum<u16, true>(minus), table["v_pk_sub_i16"] = sum<i16, true>(minus);
  table["v_pk_mul_lo_u16"] = packed([](u16 a, u16 b) { return u32{a} * b; });
}

template <class T>
void add_shifts(Opcodes& table) {
  static constexpr int kBits = 8 * sizeof(T);
  using Signed = std::make_signed_t<T>;
  using Count = std::conditional_t<kBits == 16, u16, u32>;
  const std::string bits = std::to_string(kBits);
  auto left = [](Count n, T a) { return T(a << n % kBits); };
  auto right = [](Count n, T a) { return T(a >> n % kBits); };
  auto arithmetic = [](Count n, T a) { return T(Signed(a) >> n % kBits); };
  table["v_lshlrev_b" + bits] = lanewise(left);
  table["v_lshrrev_b" + bits] = lanewise(right);
  table["v_ashrrev_i" + bits] = lanewise(arithmetic);
  if constexpr (kBits == 16) {
    table["v_pk_lshlrev_b16"] = packed(left);
    table["v_pk_lshrrev_b16"] = packed(right);
    table["v_pk_ashrrev_i16"] = packed(arithmetic);
  }
}

u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 select = selectors >> shift & 255;
    const bool ones = select < 12 ? bytes >> (16 * (select & 3) + 15) & 1 : select > 12;
    result |= (select < 8 ? bytes >> 8 * select & 255 : 255 * ones) << shift;
  }
  return result;
}

template <class T>
void truth_table(Wave& wave, const Instruction& op) {
  const auto a = source<T>(wave, op, 0), b = source<T>(wave, op, 1), c = source<T>(wave, op, 2);
  PerLane<T> results{};
  for_each_lane(op.bitop3, [&](int row) {
    const T not_a = row & 4 ? 0 : -1, not_b = row & 2 ? 0 : -1, not_c = row & 1 ? 0 : -1;
    for (int lane = 0; lane < kLanes; ++lane) {
      results[lane] |= (a[lane] ^ not_a) & (b[lane] ^ not_b) & (c[lane] ^ not_c);
    }
  });
  set_result(wave, op, results);
}

void select_by_mask(Wave& wave, const Instruction& op) {
  Lanes results = source<u32>(wave, op, 0);
  const Lanes chosen = source<u32>(wave, op, 1);
  const u64 mask = wave.scalar(op.operands[3]);
  for (int lane = 0; lane < kLanes; ++lane) {
    results[lane] = mask >> lane & 1 ? chosen[lane] : results[lane];
  }
  set_result(wave, op, results);
}

void add_bitwise(Opcodes& table) {
  table["v_mov_b32"] = table["v_accvgpr_read_b32"] = table["v_accvgpr_write_b32"] =
      table["v_accvgpr_mov_b32"] = lanewise([](u32 a) { return a; });
  table["v_mov_b64"] = lanewise([](u64 a) { return a; });
  table["v_cndmask_b32"] = {select_by_mask};
  table["v_not_b32"] = lanewise([](u32 a) { return ~a; });
  table["v_and_b32"] = lanewise([](u32 a, u32 b) { return a & b; });
  table["v_or_b32"] = lanewise([](u32 a, u32 b) { return a | b; });
  table["v_xor_b32"] = lanewise([](u32 a, u32 b) { return a ^ b; });
  table["v_xnor_b32"] = lanewise([](u32 a, u32 b) { return ~(a ^ b); });
  table["v_or3_b32"] = lanewise([](u32 a, u32 b, u32 c) { return a | b | c; });
  table["v_and_or_b32"] = lanewise([](u32 a, u32 b, u32 c) { return (a & b) | c; });
  table["v_lshl_or_b32"] = lanewise([](u32 a, u32 n, u32 c) { return a << n % 32 | c; });
  table["v_bfi_b32"] = lanewise([](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  table["v_bfm_b32"] = lanewise([](u32 n, u32 at) { return ((1u << n % 32) - 1) << at % 32; });
  table["v_bfe_u32"] =
      lanewise([](u32 a, u32 at, u32 n) { return unsigned_field(a, at % 32, n % 32); });
  table["v_bfe_i32"] =
      lanewise([](i32 a, u32 at, u32 n) { return signed_field(a, at % 32, n % 32); });
  table["v_bfrev_b32"] = lanewise([](u32 a) { return __builtin_bitreverse32(a); });
  table["v_bcnt_u32_b32"] = lanewise([](u32 a, u32 b) { return std::popcount(a) + b; });
  table["v_ffbh_u32"] = lanewise([](u32 a) { return a ? std::countl_zero(a) : -1; });
  table["v_ffbl_b32"] = lanewise([](u32 a) { return a ? std::countr_zero(a) : -1; });
  table["v_alignbit_b32"] =
      lanewise([](u32 a, u32 b, u32 n) { return u32((u64{a} << 32 | b) >> n % 32); });
  table["v_alignbyte_b32"] =
      lanewise([](u32 a, u32 b, u32 n) { return u32((u64{a} << 32 | b) >> n % 4 * 8); });
  table["v_perm_b32"] = lanewise([](u32 a, u32 b, u32 c) { return permute_bytes(a, b, c); });
  table["v_bitop3_b32"] = {truth_table<u32>};
  table["v_bitop3_b16"] = {truth_table<u16>};
}

}  // namespace

void add_integer_opcodes(Opcodes& table) {
  add_ordering<i16>(table, "i16");
  add_ordering<u16>(table, "u16");
  add_ordering<i32>(table, "i32");
  add_ordering<u32>(table, "u32");
  add_comparisons<i64>(table, "i64");
  add_comparisons<u64>(table, "u64");
  add_shifts<u16>(table);
  add_shifts<u32>(table);
  add_shifts<u64>(table);
  add_arithmetic(table);
  add_bitwise(table);
}
