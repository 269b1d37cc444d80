// Inline PTX for data that is read once.
#pragma once

#include "cuda/ptx/sm80.cuh"

// copy_async(), of lines that L2 then evicts first. `to` must come from an XOR that differs among
// the lanes: ptxas 13.0 makes an illegal instruction of this copy if it sees a uniform addend.
template <int kBytes>
DEVICE void copy_streaming(uint32_t to, const char* from, bool present) {
  static_assert(kBytes == 16);
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "{.reg .pred absent; setp.eq.u32 absent, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3;}" ::"r"(to),
      "l"(from), "r"(static_cast<unsigned>(present)), "l"(policy));
}
