// The vector ALU's floating-point opcodes and conversions.
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace {

template <class T>
void add_comparisons(Opcodes& table, const std::string& type) {
  auto add = [&]<class F>(const std::string& name, const std::string& opposite, F) {
    table["v_cmp_" + name + "_" + type] = lanewise([](T a, T b) { return F{}(a, b); });
    table["v_cmp_" + opposite + "_" + type] = lanewise([](T a, T b) { return !F{}(a, b); });
  };
  add("eq", "neq", std::equal_to{});
  add("lt", "nlt", std::less{});
  add("le", "nle", std::less_equal{});
  add("gt", "ngt", std::greater{});
  add("ge", "nge", std::greater_equal{});
  add("lg", "nlg", [](T a, T b) { return a < b || a > b; });
  add("o", "u", [](T a, T b) { return a == a && b == b; });
}

// The bit of v_cmp_class's mask: NaNs, then from -inf up to +inf.
int class_of(float value) {
  if (std::isnan(value)) return to_bits(value) >> 22 & 1;
  const int size = std::isinf(value) ? 3 : std::isnormal(value) ? 2 : value != 0;
  return std::signbit(value) ? 5 - size : 6 + size;
}

// The transcendental unit neither takes nor gives subnormals.
float flushed(float value) {
  return std::isnormal(value) || !std::isfinite(value) ? value : value * 0;
}

template <class F>
Opcode transcendental(F) {
  return lanewise([](float a) { return flushed(F{}(flushed(a))); });
}

// The compiler's division is v_div_scale, Newton steps, v_div_fmas and v_div_fixup, and is rounded
// correctly. Here the last step divides, so the scaling that guards the others is not needed.
void add_division(Opcodes& table) {
  table["v_div_scale_f32"] = {[](Wave& wave, const Instruction& op) {
    set_result(wave, op, source<float>(wave, op, 0, 2));
    wave.set_scalar(op.operands[1], 0);
  }};
  table["v_div_fmas_f32"] = table["v_fma_f32"];
  table["v_div_fixup_f32"] =
      lanewise([](float, float below, float above) { return above / below; });
}

// Each source is a float, or under op_sel_hi the half that op_sel picks.
template <Select kResult>
void mixed_fma(Wave& wave, const Instruction& op) {
  PerLane<float> values[3];
  for (int number = 0; number < 3; ++number) {
    values[number] = source<float>(wave, op, number);
    if (op.op_sel_hi >= 0 && op.op_sel_hi >> number & 1) {
      std::ranges::copy(source<f16>(wave, op, number), values[number].begin());
    }
  }
  Lanes results;
  for (int lane = 0; lane < kLanes; ++lane) {
    const float sum = std::fma(values[0][lane], values[1][lane], values[2][lane]);
    results[lane] = kResult == kDword ? to_bits(sum) : to_bits(f16(sum));
  }
  Instruction placed = op;
  placed.dst_sel = kResult, placed.dst_preserve = 1;
  set_result(wave, placed, results);
}

void add_arithmetic(Opcodes& table) {
  using std::fmax, std::fmin;
  auto add = [](float a, float b) { return a + b; };
  auto multiply = [](float a, float b) { return a * b; };
  auto fma = [](float a, float b, float c) { return std::fma(a, b, c); };
  table["v_add_f32"] = lanewise(add), table["v_pk_add_f32"] = packed(add);
  table["v_mul_f32"] = lanewise(multiply), table["v_pk_mul_f32"] = packed(multiply);
  table["v_fma_f32"] = table["v_fmaak_f32"] = table["v_fmamk_f32"] = lanewise(fma);
  table["v_fmac_f32"] = accumulating(fma), table["v_pk_fma_f32"] = packed(fma);
  table["v_sub_f32"] = lanewise([](float a, float b) { return a - b; });
  table["v_subrev_f32"] = lanewise([](float a, float b) { return b - a; });
  table["v_min_f32"] = lanewise([](float a, float b) { return fmin(a, b); });
  table["v_max_f32"] = lanewise([](float a, float b) { return fmax(a, b); });
  table["v_min3_f32"] = lanewise([](float a, float b, float c) { return fmin(fmin(a, b), c); });
  table["v_max3_f32"] = lanewise([](float a, float b, float c) { return fmax(fmax(a, b), c); });
  table["v_med3_f32"] = lanewise([](float a, float b, float c) {
    return std::isunordered(a, b) || std::isnan(c) ? fmin(fmin(a, b), c)
                                                   : fmax(fmin(a, b), fmin(fmax(a, b), c));
  });
  table["v_ldexp_f32"] = lanewise([](float a, i32 n) { return std::ldexp(a, n); });
  table["v_trunc_f32"] = lanewise([](float a) { return std::trunc(a); });
  table["v_floor_f32"] = lanewise([](float a) { return std::floor(a); });
  table["v_ceil_f32"] = lanewise([](float a) { return std::ceil(a); });
  table["v_rndne_f32"] = lanewise([](float a) { return std::nearbyint(a); });
  table["v_exp_f32"] = transcendental([](float a) { return std::exp2(a); });
  table["v_log_f32"] = transcendental([](float a) { return std::log2(a); });
  table["v_rcp_f32"] = table["v_rcp_iflag_f32"] = transcendental([](float a) { return 1 / a; });
  table["v_cmp_class_f32"] =
      lanewise([](float a, u32 mask) { return bool(mask >> class_of(a) & 1); });
  table["v_fma_mix_f32"] = {mixed_fma<kDword>};
  table["v_fma_mixlo_f16"] = {mixed_fma<kWord0>};
  table["v_fma_mixhi_f16"] = {mixed_fma<kWord1>};
  auto add_halves = [](f16 a, f16 b) { return f16(a + b); };
  auto multiply_halves = [](f16 a, f16 b) { return f16(a * b); };
  table["v_add_f16"] = lanewise(add_halves), table["v_pk_add_f16"] = packed(add_halves);
  table["v_mul_f16"] = lanewise(multiply_halves), table["v_pk_mul_f16"] = packed(multiply_halves);
  table["v_pk_mov_b32"] = {[](Wave& wave, const Instruction& op) {
    const Lanes low = wave.word(op.operands[1], op.op_sel & 1);
    const Lanes high = wave.word(op.operands[2], op.op_sel >> 1 & 1);
    wave.set_word(op.operands[0].index, low, wave.exec());
    wave.set_word(op.operands[0].index + 1, high, wave.exec());
  }};
}

template <class T>
T saturated(float value) {
  using Limits = std::numeric_limits<T>;
  return std::isnan(value) ? 0 : T(std::clamp<double>(value, Limits::min(), Limits::max()));
}

u32 bf16_bits(float value) {
  const u32 bits = to_bits(value);
  return std::isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

u32 f16_bits(float value) { return to_bits(f16(value)); }

u32 f16_bits_toward_zero(float value) {
  return f16_bits(value) - (std::fabs(float(f16(value))) > std::fabs(value));
}

void add_conversions(Opcodes& table) {
  table["v_cvt_f32_i32"] = lanewise([](i32 a) { return float(a); });
  table["v_cvt_f32_u32"] = lanewise([](u32 a) { return float(a); });
  table["v_cvt_f32_ubyte0"] = lanewise([](u32 a) { return float(a & 255); });
  table["v_cvt_i32_f32"] = lanewise([](float a) { return saturated<i32>(a); });
  table["v_cvt_u32_f32"] = lanewise([](float a) { return saturated<u32>(a); });
  table["v_cvt_f32_f16"] = lanewise([](f16 a) { return float(a); });
  table["v_cvt_f16_f32"] = lanewise([](float a) { return f16(a); });
  table["v_cvt_f32_bf16"] = lanewise([](u16 a) { return u32{a} << 16; });
  table["v_pack_b32_f16"] = lanewise([](f16 a, f16 b) { return to_bits(a) | to_bits(b) << 16; });
  table["v_cvt_pk_f16_f32"] =
      lanewise([](float a, float b) { return f16_bits(a) | f16_bits(b) << 16; });
  table["v_cvt_pk_bf16_f32"] =
      lanewise([](float a, float b) { return bf16_bits(a) | bf16_bits(b) << 16; });
  table["v_cvt_pkrtz_f16_f32"] = lanewise(
      [](float a, float b) { return f16_bits_toward_zero(a) | f16_bits_toward_zero(b) << 16; });
}

// gfx942 reads fp8 and bf8 in their "fnuz" forms, and gfx950 as OCP defines them.
template <int kMantissaBits, bool kFnuz>
float fp8_value(u8 byte) {
  static const auto values = [] {
    constexpr int kBias = (64 >> kMantissaBits) - 1 + kFnuz, kOne = 1 << kMantissaBits;
    std::array<float, 256> all;
    for (int bits = 0; bits < 128; ++bits) {
      const int exponent = bits / kOne, mantissa = bits % kOne + (exponent ? kOne : 0);
      all[bits] = std::ldexp(mantissa, std::max(exponent, 1) - kBias - kMantissaBits);
      if (!kFnuz && kMantissaBits == 2 && exponent == 31) all[bits] = bits % kOne ? NAN : INFINITY;
      if (!kFnuz && bits == 127) all[bits] = NAN;
      all[bits + 128] = -all[bits];
    }
    if (kFnuz) all[128] = NAN;
    return all;
  }();
  return values[byte];
}

// Only the exponent of a scale counts.
float power_of(float scale) {
  const u32 exponent = to_bits(scale) >> 23 & 255;
  return exponent == 255 ? NAN : from_bits<float>(exponent ? exponent << 23 : 1 << 22);
}

template <float (*value)(u8)>
void add_fp8(Opcodes& table, const std::string& type) {
  static constexpr auto floats = [](u16 a, float by) {
    return to_bits(value(a) * by) | u64{to_bits(value(a >> 8) * by)} << 32;
  };
  table["v_cvt_f32_" + type] = lanewise([](u32 a) { return value(a); });
  table["v_cvt_pk_f32_" + type] = lanewise([](u16 a) { return floats(a, 1); });
  table["v_cvt_scalef32_pk_f32_" + type] =
      lanewise([](u16 a, float scale) { return floats(a, power_of(scale)); });
  table["v_cvt_scalef32_pk_f16_" + type] = lanewise([](u16 a, float scale) {
    return f16_bits(value(a) * power_of(scale)) | f16_bits(value(a >> 8) * power_of(scale)) << 16;
  });
  table["v_cvt_scalef32_pk_bf16_" + type] = lanewise([](u16 a, float scale) {
    return bf16_bits(value(a) * power_of(scale)) | bf16_bits(value(a >> 8) * power_of(scale)) << 16;
  });
}

}  // namespace

void add_float_opcodes(Opcodes& table, bool fnuz) {
  add_comparisons<float>(table, "f32");
  add_comparisons<f16>(table, "f16");
  add_arithmetic(table);
  add_division(table);
  add_conversions(table);
  (fnuz ? add_fp8<fp8_value<3, true>> : add_fp8<fp8_value<3, false>>)(table, "fp8");
  (fnuz ? add_fp8<fp8_value<2, true>> : add_fp8<fp8_value<2, false>>)(table, "bf8");
}
