// The emulation of <kgauge/ptx.cuh>. That header says what each function means.
#pragma once
#include <kgauge/minifloat.cuh>

namespace kg {

inline unsigned long long global_time_ns() { return clock64(); }
inline unsigned long long cycle_count() { return clock64(); }
inline unsigned sm_id() { return 0; }  // blocks run one after another

inline void await_word(unsigned) {}

inline void launch_dependents() {}
inline void prefetch_to_l2(const void*) {}
inline void wait_for_dependencies() {}

struct alignas(64) TensorMap { unsigned long long opaque[16]; };
typedef unsigned long long Barrier;

inline void fence_async_shared() {}
inline void barrier_init(Barrier* barrier, unsigned arrivals) { kg_sim_barrier_init(barrier, arrivals); }
inline void barrier_arrive(Barrier* barrier) { kg_sim_barrier_arrive(barrier, 0); }
inline void barrier_arrive_expect(Barrier* barrier, unsigned bytes) { kg_sim_barrier_arrive(barrier, bytes); }
inline bool barrier_try_wait(Barrier* barrier, unsigned parity) { return kg_sim_barrier_wait(barrier, parity, false); }
inline void barrier_wait(Barrier* barrier, unsigned parity, unsigned long long = 0) {
  kg_sim_barrier_wait(barrier, parity, true);
}
inline void bulk_load(void* shared, const void* global, unsigned bytes, Barrier* barrier) {
  kg_sim_bulk_copy(shared, (void*)global, bytes, barrier);
}
inline void bulk_store(void* global, const void* shared, unsigned bytes) {
  kg_sim_bulk_copy((void*)shared, global, bytes, nullptr);
}
inline void tma_load_2d(void* shared, const TensorMap* map, int inner, int outer, Barrier* barrier) {
  kg_sim_tensor_copy(shared, map, inner, outer, barrier);
}
inline void tma_store_2d(const TensorMap* map, const void* shared, int inner, int outer) {
  kg_sim_tensor_copy((void*)shared, map, inner, outer, nullptr);
}
inline void finish_stores() { kg_sim_finish_stores(); }

// Blocks run one after another, so there are no clusters.
inline void cluster_arrive() { kg_sim_fail("sim cannot emulate thread block clusters"); }
inline void cluster_wait() { cluster_arrive(); }
template <class Word> inline void send_to_block(Word*, Word, Barrier*, unsigned) { cluster_arrive(); }

inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float approx_exp2(float x) { return flush_subnormal(exp2f(x)); }
inline float approx_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

inline float nan_max(float a, float b) { return a != a || b != b ? a + b : a > b || (a == b && signbit(b)) ? a : b; }
inline float nan_min(float a, float b) { return -nan_max(-a, -b); }

inline float half_to_float(unsigned short bits) { return minifloat_decode<5, 10, true>(bits); }
KG_SOFTWARE_PAIR(half_pair, 5, 10, 0x7c00)
KG_SOFTWARE_PAIR(bfloat_pair, 8, 7, 0x7f80)
KG_SOFTWARE_PAIR(e4m3_pair, 4, 3, 0x7e)
KG_SOFTWARE_PAIR(e5m2_pair, 5, 2, 0x7b)

}  // namespace kg
