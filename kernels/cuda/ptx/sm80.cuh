// Inline PTX that every target has.
#pragma once

#include <cstdint>

#include "args.h"
#include "common/config.h"

#define DEVICE __device__ __forceinline__
// For a long lambda that is called twice. A real call would put its arguments in local memory.
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// The build reads the kernel's dynamic shared memory from this symbol.
#define DECLARE_SHARED(Type)                                      \
  __device__ unsigned xsplit_dynamic_shared_bytes = sizeof(Type); \
  extern __shared__ __align__(1024) char dynamic_shared[]

#define KERNEL(args)                       \
  extern "C" __global__ __launch_bounds__( \
      kThreads, kBlocksPerSm) void xsplit_kernel(const __grid_constant__ Args args)

constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kInfinity = __builtin_huge_valf();
// A running maximum starts here and not at -inf, so that no difference is NaN.
constexpr float kLowest = -3.4028234e38f;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE int lane_id() { return threadIdx.x % 32; }
// Through a shuffle, which tells the compiler that the value is uniform in the warp.
DEVICE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE unsigned sm_count() {
  unsigned count;
  asm("mov.u32 %0, %%nsmid;" : "=r"(count));
  return count;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int kValue>
struct Constant {
  __host__ DEVICE constexpr operator int() const { return kValue; }
};

// Hides how a value was made. The compiler then neither makes it anew for each constant that
// is added to it, nor keeps its parts in registers across a loop.
template <class T>
DEVICE T opaque(T value) {
  if constexpr (sizeof(T) == 8) {
    asm("" : "+l"(value));
  } else {
    asm("" : "+r"(value));
  }
  return value;
}

enum class Fetch {
  kDirect,
  kThroughL1,  // which reads a sector once, wherever its two halves go
  kWholeLine,  // L2 also fetches the rest of the 128 bytes, for another block
};

// Without `present`, it writes zeros and reads nothing.
template <int kBytes, Fetch kFetch = Fetch::kDirect>
DEVICE void copy_async(uint32_t to, const char* from, bool present) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
#define XSPLIT_COPY(form)                                                      \
  asm volatile("{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async." form \
               " [%0], [%1], %3, absent;}" ::"r"(to),                          \
               "l"(from), "r"(static_cast<unsigned>(present)), "n"(kBytes))
  constexpr bool kSkipsL1 = kBytes == 16 && kFetch != Fetch::kThroughL1;
  if constexpr (kFetch == Fetch::kWholeLine && kSkipsL1) {
    XSPLIT_COPY("cg.shared.global.L2::128B");
  } else if constexpr (kFetch == Fetch::kWholeLine) {
    XSPLIT_COPY("ca.shared.global.L2::128B");
  } else if constexpr (kSkipsL1) {
    XSPLIT_COPY("cg.shared.global");
  } else {
    XSPLIT_COPY("ca.shared.global");
  }
#undef XSPLIT_COPY
}

// The compiler would multiply the upper half of a truncated factor too, which is 0.
DEVICE uint64_t multiply_wide(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}

DEVICE void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Into memory that is known to be global, which the compiler cannot always tell.
template <class T>
DEVICE void store_global(char* to, T value) {
  __builtin_assume(__isGlobal(to));
  *reinterpret_cast<T*>(to) = value;
}

template <class T = float>
DEVICE T load_global(const float* from) {
  __builtin_assume(__isGlobal(from));
  return *reinterpret_cast<const T*>(from);
}

DEVICE void store_shared(uint32_t to, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the row addresses of matrix i.
DEVICE uint4 load_matrices(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

DEVICE uint4 load_matrices_transposed(uint32_t row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row)
               : "memory");
  return m;
}

DEVICE uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// d[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, d holds
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).
template <Element kType>
DEVICE void mma(float (&d)[4], uint4 a, uint2 b) {
#define XSPLIT_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (kType == Element::kBfloat16) {
    XSPLIT_MMA("bf16");
  } else {
    static_assert(kType == Element::kFloat16);
    XSPLIT_MMA("f16");
  }
#undef XSPLIT_MMA
}

template <Element kType>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == Element::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    static_assert(kType == Element::kFloat16);
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE float float16_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Unlike __byte_perm, a selector with bit 3 set gives the sign of its byte, eight times.
DEVICE uint32_t permute_bytes(uint32_t word, uint32_t selectors) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selectors));
  return word;
}
