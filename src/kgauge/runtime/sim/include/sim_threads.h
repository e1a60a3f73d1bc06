// Barriers, warp functions, atomics and clocks.
#pragma once

inline void __syncthreads() { kg_sim_sync_threads(false, nullptr); }
inline int __syncthreads_count(int vote) { return kg_sim_sync_threads(vote, nullptr); }
inline int __syncthreads_or(int vote) { return kg_sim_sync_threads(vote, nullptr) > 0; }
inline int __syncthreads_and(int vote) {
  unsigned voters, count = kg_sim_sync_threads(vote, &voters);
  return count == voters;
}
inline void __threadfence() { kg_sim_yield(); }
inline void __threadfence_block() { kg_sim_yield(); }
inline void __threadfence_system() { __sync_synchronize(); kg_sim_yield(); }
inline void __nanosleep(unsigned) { kg_sim_yield(); }
// One cycle is one nanosecond of the host's clock.
inline long long clock64() { kg_sim_yield(); return kg_sim_time_ns(); }

inline void __syncwarp(unsigned mask = ~0u) { kg_sim_exchange(mask, 0, nullptr); }
inline unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned present, ballot = 0;
  const uint64_t* votes = kg_sim_exchange(mask, vote != 0, &present);
  for (int lane = 0; lane < 32; ++lane) ballot |= (present >> lane & 1 & votes[lane]) << lane;
  return ballot;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// `source` counts from the start of this lane's group of `width`. Outside the group, a lane keeps its own value.
template <class T> inline T kg_sim_shuffle(unsigned mask, T value, int source, int width) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  const uint64_t* values = kg_sim_exchange(mask, kg_sim_bits<uint64_t>(value), nullptr);
  return source < 0 || source >= width ? value : kg_sim_bits<T>(values[(kg_sim_lane() & -width) + source]);
}
template <class T> inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return kg_sim_shuffle(mask, value, lane & (width - 1), width);
}
template <class T> inline T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return kg_sim_shuffle(mask, value, kg_sim_lane() % width - delta, width);
}
template <class T> inline T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return kg_sim_shuffle(mask, value, kg_sim_lane() % width + delta, width);
}
template <class T> inline T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const unsigned lane = kg_sim_lane(), source = (lane ^ bits) % 32;
  const uint64_t* values = kg_sim_exchange(mask, kg_sim_bits<uint64_t>(value), nullptr);
  return source / width > lane / width ? value : kg_sim_bits<T>(values[source]);
}

// Threads only change over at a yield, so a plain read and write is atomic.
#define KG_ATOMIC(NAME, UPDATE)                                       \
  template <class T, class U> inline T NAME(T* address, U operand) {  \
    kg_sim_yield();                                                   \
    const T old = *address, value = (T)operand;                       \
    *address = UPDATE;                                                \
    return old;                                                       \
  }
KG_ATOMIC(atomicAdd, old + value) KG_ATOMIC(atomicSub, old - value) KG_ATOMIC(atomicExch, value)
KG_ATOMIC(atomicMin, min(old, value)) KG_ATOMIC(atomicMax, max(old, value))
KG_ATOMIC(atomicAnd, old & value) KG_ATOMIC(atomicOr, old | value) KG_ATOMIC(atomicXor, old ^ value)
KG_ATOMIC(atomicInc, old >= value ? 0 : old + 1) KG_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
#undef KG_ATOMIC
template <class T, class U, class V> inline T atomicCAS(T* address, U expected, V value) {
  kg_sim_yield();
  const T old = *address;
  if (old == (T)expected) *address = (T)value;
  return old;
}
