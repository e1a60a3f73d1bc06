// All of kgauge's inline PTX, behind named functions. The sim platform replaces this header with an emulation,
// so a kernel that uses these functions instead of `asm` runs on both platforms.
#pragma once
#include <kgauge/minifloat.cuh>

#define KG_PTX __device__ __forceinline__

namespace kg {

// Clocks and places.

KG_PTX unsigned long long global_time_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}
KG_PTX unsigned long long cycle_count() {
  unsigned long long cycles;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(cycles)::"memory");
  return cycles;
}
KG_PTX unsigned sm_id() {
  unsigned id;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}

// Holds the warp until `word` has arrived from memory. The compiler cannot drop a sleep, however unlikely and short.
KG_PTX void await_word(unsigned word) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x7fa5c3e1; @p nanosleep.u32 0; }" ::"r"(word) : "memory");
}

// Programmatic dependent launch. Both do nothing before sm_90.

// Lets the next kernel start early if that one is launched with `pdl`, however this one was launched.
KG_PTX void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// In a launch with `pdl`, no global memory may be touched before this.
KG_PTX void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// This alone may come before that wait, since the earlier kernel's writes go through L2 as well.
KG_PTX void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// mbarriers and asynchronous copies: sm_90 and newer. A barrier is 8 bytes of shared memory.

struct alignas(64) TensorMap { unsigned long long opaque[16]; };
typedef unsigned long long Barrier;

KG_PTX unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Makes this thread's writes to shared memory visible to the copy engine.
KG_PTX void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

KG_PTX void barrier_init(Barrier* barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
  fence_async_shared();
}
KG_PTX void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
KG_PTX void barrier_arrive_expect(Barrier* barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}
KG_PTX bool barrier_try_wait(Barrier* barrier, unsigned parity) {
  unsigned done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
  return done;
}
// Waits for the phase with this parity to complete. Traps after the time-out rather than hang the GPU.
KG_PTX void barrier_wait(Barrier* barrier, unsigned parity, unsigned long long timeout_ns = 20000000000ull) {
  if (barrier_try_wait(barrier, parity)) return;
  const unsigned long long start = global_time_ns();
  while (!barrier_try_wait(barrier, parity))
    if (global_time_ns() - start > timeout_ns) __trap();
}

// On sm_120, a load into `.shared::cluster` is a call into the driver. CUDA 12.8 has the narrower `.shared::cta`.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define KG_OWN_SHARED ".shared::cta"
#else
#define KG_OWN_SHARED ".shared::cluster"
#endif

// 1-D copies. Both addresses and the size are multiples of 16 bytes.
KG_PTX void bulk_load(void* shared, const void* global, unsigned bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk" KG_OWN_SHARED ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}
KG_PTX void bulk_store(void* global, const void* shared, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(global), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

// 2-D copies of one box, whose corner is (inner, outer). The shared address is a multiple of 128 bytes.
KG_PTX void tma_load_2d(void* shared, const TensorMap* map, int inner, int outer, Barrier* barrier) {
  asm volatile("cp.async.bulk.tensor.2d" KG_OWN_SHARED ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               ::"r"(shared_address(shared)), "l"(map), "r"(inner), "r"(outer), "r"(shared_address(barrier))
               : "memory");
}
#undef KG_OWN_SHARED
KG_PTX void tma_store_2d(const TensorMap* map, const void* shared, int inner, int outer) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               ::"l"(map), "r"(shared_address(shared)), "r"(inner), "r"(outer) : "memory");
}
// Waits until this thread's stores have read their shared memory. A block must not end before that.
KG_PTX void finish_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Thread block clusters: sm_90 and newer.

// Every thread of the cluster arrives, and later waits. Past that, each block has started and its mbarriers are ready.
// It orders no other memory access, since that would take a fence over the whole GPU.
KG_PTX void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
KG_PTX void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The address of the same place in the shared memory of the block with this rank.
KG_PTX unsigned address_in_block(const void* shared, unsigned rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}
// Stores into that block's shared memory, and counts the bytes on its barrier.
KG_PTX void send_to_block(unsigned* shared, unsigned word, Barrier* barrier, unsigned rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(address_in_block(shared, rank)), "r"(word), "r"(address_in_block(barrier, rank)) : "memory");
}
KG_PTX void send_to_block(unsigned long long* shared, unsigned long long word, Barrier* barrier, unsigned rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
               ::"r"(address_in_block(shared, rank)), "l"(word), "r"(address_in_block(barrier, rank)) : "memory");
}

// Fast approximations. Subnormal inputs and results count as zero.

#define KG_APPROXIMATION(NAME, INSTRUCTION)                \
  KG_PTX float NAME(float x) {                             \
    float y;                                               \
    asm(INSTRUCTION " %0, %1;" : "=f"(y) : "f"(x));        \
    return y;                                              \
  }
KG_APPROXIMATION(approx_exp2, "ex2.approx.ftz.f32")
KG_APPROXIMATION(approx_reciprocal, "rcp.approx.ftz.f32")
#undef KG_APPROXIMATION

// NaN if either is, unlike fmaxf and fminf.
#if __CUDA_ARCH__ >= 800
KG_PTX float nan_max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
KG_PTX float nan_min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
KG_PTX float nan_max(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
KG_PTX float nan_min(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }
#endif

// Conversions, rounded to nearest even. A pair has `low` in its low bits. The float8 ones saturate.

KG_PTX float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#if __CUDA_ARCH__ >= 800
#define KG_PAIR16(NAME, TYPE, EXPONENT, MANTISSA, INFINITE)                              \
  KG_PTX unsigned NAME(float low, float high) {                                          \
    unsigned pair;                                                                       \
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));         \
    return pair;                                                                         \
  }
#else
#define KG_PAIR16(NAME, TYPE, EXPONENT, MANTISSA, INFINITE) KG_SOFTWARE_PAIR(NAME, EXPONENT, MANTISSA, INFINITE)
#endif
#if __CUDA_ARCH__ >= 890
#define KG_PAIR8(NAME, TYPE, EXPONENT, MANTISSA, LARGEST)                                        \
  KG_PTX unsigned NAME(float low, float high) {                                                  \
    unsigned short pair;                                                                         \
    asm("cvt.rn.satfinite." TYPE "x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));       \
    return pair;                                                                                 \
  }
#else
#define KG_PAIR8(NAME, TYPE, EXPONENT, MANTISSA, LARGEST) KG_SOFTWARE_PAIR(NAME, EXPONENT, MANTISSA, LARGEST)
#endif
KG_PAIR16(half_pair, "f16", 5, 10, 0x7c00)
KG_PAIR16(bfloat_pair, "bf16", 8, 7, 0x7f80)
KG_PAIR8(e4m3_pair, "e4m3", 4, 3, 0x7e)
KG_PAIR8(e5m2_pair, "e5m2", 5, 2, 0x7b)
#undef KG_PAIR16
#undef KG_PAIR8

}  // namespace kg
