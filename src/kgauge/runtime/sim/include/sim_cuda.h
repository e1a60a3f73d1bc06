// CUDA C++'s built-in keywords, types and functions, for the host compiler.
#pragma once
#define KG_SIM 1
#define __CUDA_ARCH__ 900

#define _GLIBCXX_BITS_SPECFUN_H  // skips Bessel functions and the like, which take most of <cmath>'s compile time
#include <assert.h>
#include <math.h>
#include <sim_machine.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_assume(...) ((void)0)
// compiler.py rewrites these two marks after preprocessing.
#define __shared__ __kg_shared__
#define asm __kg_asm__

#define threadIdx ((const uint3&)kg_sim_thread_index)
#define blockIdx ((const uint3&)kg_sim_block_index)
#define blockDim ((const dim3&)kg_sim_block_dim)
#define gridDim ((const dim3&)kg_sim_grid_dim)
constexpr int warpSize = 32;

#undef assert
#define assert(condition) ((condition) ? (void)0 : kg_sim_fail("assert(%s) failed on line %d", #condition, __LINE__))
[[noreturn]] inline void __trap() { kg_sim_fail("the kernel called __trap()"); }

#include <sim_numbers.h>
#include <sim_threads.h>

// Calls a kernel with the bytes of its arguments.
template <class T> inline T kg_sim_argument(const void* bytes) {
  alignas(T) unsigned char aligned[sizeof(T)];
  memcpy(aligned, bytes, sizeof(T));
  return *reinterpret_cast<T*>(aligned);
}
template <auto KERNEL, class... Parameters> inline void kg_sim_call(void (*)(Parameters...), void** arguments) {
  struct InOrder { InOrder(Parameters... values) { KERNEL(values...); } };  // braces evaluate left to right
  InOrder{kg_sim_argument<Parameters>(*arguments++)...};
}
template <template <int...> class List, int... CODES> inline int kg_sim_list(List<CODES...>, int* codes) {
  int count = 0;
  ((codes[count++] = CODES), ...);
  return count;
}
