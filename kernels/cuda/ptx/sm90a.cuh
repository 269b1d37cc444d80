// Inline PTX that only sm_90a has: wgmma, and what its pipeline needs.
#pragma once

#include "cuda/ptx/sm90.cuh"

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

struct PhaseBarrier {
  uint64_t state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For a thread that does not count the phases.
  DEVICE uint64_t arrive_in_phase() {
    uint64_t phase;
    asm volatile("mbarrier.arrive.shared.b64 %0, [%1];"
                 : "=l"(phase)
                 : "r"(shared_address(this))
                 : "memory");
    return phase;
  }

  DEVICE void wait_for_phase(uint64_t phase) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.shared.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "l"(phase)
        : "memory");
  }

  // Keeps the phase open until this thread's asynchronous copies have landed.
  DEVICE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Starts a copy of a multiple of 16 bytes, and keeps the phase open until it has landed.
  DEVICE void copy_in_bulk(void* to, const void* from, int bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared.b64 [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Unlike __syncthreads(), warps may reach it from different branches.
DEVICE void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

// A barrier among some of the block's warps.
template <int kNumber, int kThreads>
DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

DEVICE void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Counts towards such a barrier, and does not wait.
DEVICE void pass_barrier(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

DEVICE float4 load_shared_four(uint32_t from) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

DEVICE uint4 load_shared_words(uint32_t from) {
  const float4 v = load_shared_four(from);
  return {__float_as_uint(v.x), __float_as_uint(v.y), __float_as_uint(v.z), __float_as_uint(v.w)};
}

DEVICE uint2 load_shared_pair(uint32_t from) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
  return v;
}

DEVICE uint32_t load_shared_word(uint32_t from) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

DEVICE void store_shared(uint32_t to, float2 v) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(v.x), "f"(v.y) : "memory");
}

DEVICE void store_shared(uint32_t to, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

DEVICE void store_matrices(uint32_t row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}

// Orders ordinary writes to shared memory before wgmma's reads.
DEVICE void fence_for_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A panel is 64 rows of 128 bytes, whose 16-byte chunks are swizzled by the row.
constexpr int kPanelBytes = 64 * 128;

DEVICE uint32_t panel_offset(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// Groups of 8 rows lie 1024 bytes apart. A transposed operand continues in the next panel.
DEVICE uint64_t describe_panels(uint32_t address, int panel_bytes = kPanelBytes) {
  return address >> 4 | (panel_bytes >> 4) << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

// 64 rows of 32 bytes, not swizzled: the first 16 bytes of every row, then the second.
DEVICE uint64_t describe_strip(uint32_t address) {
  return address >> 4 | (1024 >> 4) << 16 | uint64_t{128 >> 4} << 32;
}

template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

// Orders writes to registers before the next wgmma's reads.
DEVICE void fence_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Starts the wgmma calls of `issue`. Branches may follow, but none may lie among the calls.
template <class Issue>
DEVICE void start_wgmma(Issue issue) {
  fence_registers();
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The last kLater groups that were started may still run.
template <int kLater = 0, int kCount>
DEVICE void finish_wgmma(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(sums);
}

#define XSPLIT_8(i)                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define XSPLIT_32(i) XSPLIT_8(i), XSPLIT_8(i + 8), XSPLIT_8(i + 16), XSPLIT_8(i + 24)
#define XSPLIT_128 XSPLIT_32(0), XSPLIT_32(32), XSPLIT_32(64), XSPLIT_32(96)
#define XSPLIT_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define XSPLIT_NAMES_32                                                           \
  XSPLIT_NAMES_16                                                                 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define XSPLIT_NAMES_64                                                              \
  XSPLIT_NAMES_32                                                                    \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define XSPLIT_NAMES_128                                                                     \
  XSPLIT_NAMES_64                                                                            \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"         \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"         \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111"                                                                                     \
  ", %112, %113, %114, %115, %116, %117, %118, %119"                                         \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define XSPLIT_A "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
#define XSPLIT_WGMMA(shape, ...)                                                       \
  if constexpr (kType == Element::kBfloat16) {                                         \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " __VA_ARGS__); \
  } else {                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " __VA_ARGS__);   \
  }

// Warp w holds rows 16w + g and 16w + g + 8 of d. Of columns 8j + 2t and 8j + 2t + 1, the first
// row has d[4j] and d[4j + 1], and the second d[4j + 2] and d[4j + 3].

// d[64 x 64] (+)= a[64 x 16] * b[64 x 16]^T
template <Element kType, bool kAdd>
DEVICE void wgmma_by_rows(float (&d)[32], uint64_t a, uint64_t b) {
  XSPLIT_WGMMA("m64n64k16",
               "{" XSPLIT_NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;" : XSPLIT_32(0) : "l"(a), "l"(b),
               "n"(kAdd ? 1 : 0))
}

template <Element kType, bool kAdd>
DEVICE void wgmma_by_rows(float (&d)[32], uint4 a, uint64_t b) {
  XSPLIT_WGMMA("m64n64k16",
               "{" XSPLIT_NAMES_32
               "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;" : XSPLIT_32(0) : XSPLIT_A,
               "l"(b), "n"(kAdd ? 1 : 0))
}

// d[64 x 32] (+)= a[64 x 16] * b[32 x 16]^T
template <Element kType, bool kAdd>
DEVICE void wgmma_by_rows(float (&d)[16], uint64_t a, uint64_t b) {
  XSPLIT_WGMMA("m64n32k16", "{" XSPLIT_NAMES_16 "}, %16, %17, %18, 1, 1, 0, 0;" : XSPLIT_8(0),
               XSPLIT_8(8) : "l"(a), "l"(b), "n"(kAdd ? 1 : 0))
}

// d[64 x N] += a[64 x 16] * b[16 x N], with a in registers as mma.m16n8k16 takes it.
template <Element kType>
DEVICE void wgmma_by_columns(float (&d)[32], uint4 a, uint64_t b) {
  XSPLIT_WGMMA("m64n64k16",
               "{" XSPLIT_NAMES_32
               "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : XSPLIT_32(0) : XSPLIT_A,
               "l"(b))
}

template <Element kType>
DEVICE void wgmma_by_columns(float (&d)[64], uint4 a, uint64_t b) {
  XSPLIT_WGMMA("m64n128k16",
               "{" XSPLIT_NAMES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;" : XSPLIT_32(0),
               XSPLIT_32(32) : XSPLIT_A, "l"(b))
}

template <Element kType>
DEVICE void wgmma_by_columns(float (&d)[128], uint4 a, uint64_t b) {
  XSPLIT_WGMMA("m64n256k16",
               "{" XSPLIT_NAMES_128
               "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 1;" : XSPLIT_128 : XSPLIT_A,
               "l"(b))
}

// d[64 x 256] += a[64 x 16] * b[16 x 256]
template <Element kType>
DEVICE void wgmma_by_columns(float (&d)[128], uint64_t a, uint64_t b) {
  XSPLIT_WGMMA("m64n256k16",
               "{" XSPLIT_NAMES_128 "}, %128, %129, 1, 1, 1, 0, 1;" : XSPLIT_128 : "l"(a), "l"(b))
}

// d[64 x 32] += a[64 x 16] * b[16 x 32]
template <Element kType>
DEVICE void wgmma_by_columns(float (&d)[16], uint64_t a, uint64_t b) {
  XSPLIT_WGMMA("m64n32k16", "{" XSPLIT_NAMES_16 "}, %16, %17, 1, 1, 1, 0, 1;" : XSPLIT_8(0),
               XSPLIT_8(8) : "l"(a), "l"(b))
}

#undef XSPLIT_WGMMA
#undef XSPLIT_A
#undef XSPLIT_NAMES_128
#undef XSPLIT_NAMES_64
#undef XSPLIT_NAMES_32
#undef XSPLIT_NAMES_16
#undef XSPLIT_128
#undef XSPLIT_32
#undef XSPLIT_8
