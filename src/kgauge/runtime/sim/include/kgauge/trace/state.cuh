// The emulation of <kgauge/trace/state.cuh>. Nothing here yields, so a record costs a scope no other thread's time.
#pragma once
#include <kgauge/ptx.cuh>

namespace kg {
namespace trace {

struct State { unsigned fields[16]; unsigned long long base; };

inline State& state() {
  static State states[1024];
  return states[(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x];
}

inline void declare_state() {}
template <int FIELD> inline unsigned get() { return state().fields[FIELD]; }
template <int FIELD> inline void set(unsigned value) { state().fields[FIELD] = value; }
inline unsigned long long get_base() { return state().base; }
inline void set_base(unsigned long long address) { state().base = address; }

inline void store_if(bool wanted, unsigned long long address, unsigned low, unsigned high) {
  if (wanted) *(unsigned long long*)address = (unsigned long long)high << 32 | low;
}
inline void store_short(unsigned long long address, unsigned short value) { *(unsigned short*)address = value; }
inline void count_up(unsigned long long address) { ++*(unsigned*)address; }
inline unsigned long long read_clock(bool) { return state().base ? kg_sim_time_ns() : 0; }

}  // namespace trace
}  // namespace kg
