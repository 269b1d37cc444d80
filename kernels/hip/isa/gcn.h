// The compiler builtins that the kernels use, in place of the HIP headers.
#pragma once

#include "args.h"
#include "common/config.h"

#if defined(__gfx950__)
constexpr bool kGfx950 = true;
#elif defined(__gfx942__)
constexpr bool kGfx950 = false;
#else
#error "These kernels are written for gfx942 and gfx950."
#endif

#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")
#define KERNEL                                                                       \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads), \
                            amdgpu_waves_per_eu(kBlocksPerSm))) void                 \
  xsplit_kernel(const Args)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
template <class T, int kLength>
using Vector = T __attribute__((ext_vector_type(kLength)));
template <bool kFirst, class First, class Second>
using Conditional = __type_pack_element<!kFirst, First, Second>;
using u32x2 = Vector<u32, 2>;
using u32x4 = Vector<u32, 4>;
using int2 = Vector<int, 2>;
using float2 = Vector<float, 2>;
using float4 = Vector<float, 4>;
using half2 = Vector<_Float16, 2>;

constexpr int kLanes = 64;
constexpr int kWaves = kThreads / kLanes;
static_assert(kWaves == 4, "one wave on each SIMD makes waves per SIMD equal blocks per CU");

constexpr float kInfinity = __builtin_inff(), kLowest = -__FLT_MAX__;
constexpr float kLog2e = 1.44269504f, kLn2 = 0.693147181f;

template <class To, class From>
DEVICE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
DEVICE T min(T a, T b) {
  return __builtin_elementwise_min(a, b);
}

template <class T>
DEVICE T max(T a, T b) {
  return __builtin_elementwise_max(a, b);
}

// Unlike the builtins above, whose meaning for floats depends on the release, these skip a NaN.
DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }

DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Threads and lanes.

DEVICE u32 thread_id() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 lane_id() { return thread_id() % kLanes; }
DEVICE u32 wave_id() { return __builtin_amdgcn_readfirstlane(thread_id() / kLanes); }
DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 blocks_y() { return ((const u32*)__builtin_amdgcn_implicitarg_ptr())[1]; }

DEVICE u64 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
DEVICE int from_lane(int value, int lane) { return __builtin_amdgcn_readlane(value, lane); }

DEVICE float shuffle_xor(float value, int reach) {
  return bit_cast<float>(
      __builtin_amdgcn_ds_bpermute(4 * (lane_id() ^ reach), bit_cast<int>(value)));
}

// The address held by lane `member`, a constant, of each four neighbouring lanes.
DEVICE const char* from_quad(const char* address, int member) {
  const auto word = [=](int own) {
    constexpr int kToAllFour = 0b01010101;
    switch (member) {
      case 0:
        return __builtin_amdgcn_mov_dpp(own, 0 * kToAllFour, 0xF, 0xF, true);
      case 1:
        return __builtin_amdgcn_mov_dpp(own, 1 * kToAllFour, 0xF, 0xF, true);
      case 2:
        return __builtin_amdgcn_mov_dpp(own, 2 * kToAllFour, 0xF, 0xF, true);
      default:
        return __builtin_amdgcn_mov_dpp(own, 3 * kToAllFour, 0xF, 0xF, true);
    }
  };
  const auto words = bit_cast<int2>(address);
  return bit_cast<const char*>(int2{word(words.x), word(words.y)});
}

// The sum over this lane and those below it.
DEVICE int prefix_sum(int value) {
  constexpr int kShiftRight = 0x110, kBroadcast15 = 0x142, kBroadcast31 = 0x143;
  value += __builtin_amdgcn_update_dpp(0, value, kShiftRight + 1, 0xF, 0xF, false);
  value += __builtin_amdgcn_update_dpp(0, value, kShiftRight + 2, 0xF, 0xF, false);
  value += __builtin_amdgcn_update_dpp(0, value, kShiftRight + 4, 0xF, 0xF, false);
  value += __builtin_amdgcn_update_dpp(0, value, kShiftRight + 8, 0xF, 0xF, false);
  value += __builtin_amdgcn_update_dpp(0, value, kBroadcast15, 0xA, 0xF, false);
  return value + __builtin_amdgcn_update_dpp(0, value, kBroadcast31, 0xC, 0xF, false);
}

// Both order LDS alone, so loads from global memory stay in flight across them.
DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront", "local");
  __builtin_amdgcn_wave_barrier();
}

// Stops the scheduler from moving a load down to its use.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Hides where a value came from. What a rare path derives from it is then computed on that path,
// not ahead of the main loop and held in registers throughout.
DEVICE int opaque(int value) {
  asm volatile("" : "+v"(value));
  return value;
}

// Where a branch changes an MFMA's sums, LLVM before 22 keeps a second copy of them in vector
// registers, and spills. Later releases choose well by themselves, and this would make them spill.
DEVICE void keep_in_accumulators(float4& value) {
  if constexpr (__clang_major__ < 22) asm volatile("" : "+a"(value));
}

// Memory.

// The compiler cannot tell that two calls give the same struct, so it loads the fields of each
// where they are used. Otherwise it would hold every field in a scalar register, and run out.
DEVICE const Args& arguments() {
  auto* segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  return *(const Args*)segment;
}

// A small input. Where the address is the same in all lanes, this is a scalar load.
template <class T>
DEVICE T load_constant(const char* address) {
  return *(const __attribute__((address_space(4))) T*)(u64)address;
}

// At any alignment, which these GPUs handle in hardware.
template <class T>
DEVICE T load(const char* address) {
  typedef T Unaligned __attribute__((aligned(1)));
  return *(const __attribute__((address_space(1))) Unaligned*)(u64)address;
}

template <class T>
DEVICE void store(char* address, T value) {
  *(__attribute__((address_space(1))) T*)(u64)address = value;
}

// What must not be read is read from here instead. A branch around a load would make the compiler
// wait for every load in flight.
constexpr int kZeroBytes = 1280;
alignas(128) static __attribute__((device)) const char kZeros[kZeroBytes] = {};

DEVICE const char* or_zeros(bool present, const char* address) {
  return present ? address : kZeros;
}

// Packed 16-bit values.

// Byte i of the result is the byte of {high, low} that byte i of `selectors` numbers.
DEVICE u32 permute(u32 high, u32 low, u32 selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

DEVICE u32x4 joined(u32x2 a, u32x2 b) { return {a.x, a.y, b.x, b.y}; }
DEVICE u32 low_halves(u32 first, u32 second) { return permute(second, first, 0x05040100); }
DEVICE u32 high_halves(u32 first, u32 second) { return permute(second, first, 0x07060302); }

// To nearest, ties to even.
template <Element kTo>
DEVICE u32 pack(float2 pair) {
  if constexpr (kTo == Element::kFloat16) {
    return bit_cast<u32>(__builtin_convertvector(pair, half2));
  }
  return bit_cast<u32>(__builtin_convertvector(pair, Vector<__bf16, 2>));
}

// To nearest. gfx942 has no instruction for bfloat16, and ties away from zero cost a third as much.
template <Element kTo>
DEVICE u32 pack_fast(float2 pair) {
  if constexpr (kGfx950 || kTo == Element::kFloat16) return pack<kTo>(pair);
  const u32x2 bits = bit_cast<u32x2>(pair) + 0x8000;
  return high_halves(bits.x, bits.y);
}

// For values that need no rounding.
template <Element kTo>
DEVICE u32 pack_exact(float2 pair) {
  if constexpr (kTo == Element::kFloat16) {
    return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(pair.x, pair.y));
  }
  const u32x2 bits = bit_cast<u32x2>(pair);
  return high_halves(bits.x, bits.y);
}

// Matrix products, C += A B, with C 16 by 16.
//
// Lane 16 g + i holds a run of row i of A, the same run of column i of B, and rows 4 g to 4 g + 3
// of column i of C. The four runs make up the depth: 16 with u32x2 operands, and 32 with u32x4.

#if defined(__gfx950__)
template <Element kType>
DEVICE float4 multiply_add(u32x4 a, u32x4 b, float4 c) {
  if constexpr (kType == Element::kFloat16) {
    using Run = Vector<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Run>(a), bit_cast<Run>(b), c, 0, 0, 0);
  } else {
    using Run = Vector<__bf16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Run>(a), bit_cast<Run>(b), c, 0, 0, 0);
  }
}

// Padded, because only MFMAs of one shape may pass a sum straight on to each other.
template <Element kType>
DEVICE float4 multiply_add(u32x2 a, u32x2 b, float4 c) {
  return multiply_add<kType>(joined(a, 0), joined(b, 0), c);
}

// Each 16 lanes name the quarters of four rows of 16 values in LDS, and receive a column each.
DEVICE u32x2 read_transposed(const char* quarter) {
  using Column = __attribute__((address_space(3))) Vector<short, 4>;
  return bit_cast<u32x2>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((Column*)quarter));
}
#else
template <Element kType>
DEVICE float4 multiply_add(u32x2 a, u32x2 b, float4 c) {
  if constexpr (kType == Element::kFloat16) {
    using Run = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Run>(a), bit_cast<Run>(b), c, 0, 0, 0);
  } else {
    using Run = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Run>(a), bit_cast<Run>(b), c, 0, 0,
                                                     0);
  }
}

template <Element kType>
DEVICE float4 multiply_add(u32x4 a, u32x4 b, float4 c) {
  return multiply_add<kType>(a.hi, b.hi, multiply_add<kType>(a.lo, b.lo, c));
}
#endif
