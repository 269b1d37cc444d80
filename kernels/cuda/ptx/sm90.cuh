// Inline PTX that came with sm_89 and sm_90, and what code for sm_80 does in its place.
#pragma once

#include "cuda/ptx/sm80.cuh"

constexpr bool kConvertsE4m3fn = __CUDA_ARCH__ >= 890;
constexpr bool kHasDependentLaunch = __CUDA_ARCH__ >= 900;
constexpr bool kMultipliesBfloat16 = __CUDA_ARCH__ >= 900;

// Programmatic dependent launch: no input may be read before wait_for_predecessor(). Without it,
// a kernel starts only once its predecessor has ended.
DEVICE void wait_for_predecessor() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The same in a loop of one turn, so that the assembler moves no earlier work behind it.
DEVICE void wait_here_for_predecessor(int positive) {
#pragma unroll 1
  do {
    wait_for_predecessor();
  } while (kHasDependentLaunch && ++positive == 0);
}

DEVICE void let_successor_launch() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

template <Element kType>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  if constexpr (kType == Element::kFloat16) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (kMultipliesBfloat16) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    // Adding -0 changes no product, not even the sign of a zero.
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  }
  return a;
}

// Bytes 0 and 1 of `word`, or 2 and 3. It needs kConvertsE4m3fn; widen_to_float16() does not.
template <bool kHigh>
DEVICE uint32_t convert_e4m3fn_to_float16(uint32_t word) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[kHigh]));
  return word;
}
