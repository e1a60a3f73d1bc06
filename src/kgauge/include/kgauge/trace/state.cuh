// A thread's recording state, in PTX registers that have names. So a device function reaches it with no argument and
// no shared memory, and ptxas drops the registers that a kernel does not use. The sim platform replaces this header.
#pragma once
#include <kgauge/ptx.cuh>

// ptxas prints this name if a scope is in a function that was not inlined into a kernel that was opened.
#define KG_TRACE_REGISTER "kg_scopes_need_KG_TRACE_KERNEL_and_forceinline_"

namespace kg {
namespace trace {

KG_PTX void declare_state() { asm volatile(".reg .b32 " KG_TRACE_REGISTER "<16>;\n.reg .b64 " KG_TRACE_REGISTER "base;"); }

template <int FIELD> KG_PTX unsigned get() {
  unsigned value;
  asm volatile("mov.b32 %0, " KG_TRACE_REGISTER "%1;" : "=r"(value) : "n"(FIELD));
  return value;
}
template <int FIELD> KG_PTX void set(unsigned value) {
  asm volatile("mov.b32 " KG_TRACE_REGISTER "%1, %0;" ::"r"(value), "n"(FIELD));
}
KG_PTX unsigned long long get_base() {
  unsigned long long address;
  asm volatile("mov.b64 %0, " KG_TRACE_REGISTER "base;" : "=l"(address));
  return address;
}
KG_PTX void set_base(unsigned long long address) { asm volatile("mov.b64 " KG_TRACE_REGISTER "base, %0;" ::"l"(address)); }

// Predicated, not branched around, so that recording never splits a warp.
KG_PTX void store_if(bool wanted, unsigned long long address, unsigned low, unsigned high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               ::"r"((unsigned)wanted), "l"(address), "r"(low), "r"(high));
}
KG_PTX void store_short(unsigned long long address, unsigned short value) {
  asm volatile("st.global.b16 [%0], %1;" ::"l"(address), "h"(value));
}
KG_PTX void count_up(unsigned long long address) { asm volatile("red.global.add.u32 [%0], 1;" ::"l"(address)); }

KG_PTX unsigned long long read_clock(bool realtime) { return realtime ? global_time_ns() : cycle_count(); }

}  // namespace trace
}  // namespace kg
