// CUDA's vector types, bit intrinsics and the math functions that C lacks.
#pragma once

#define KG_VECTORS(NAME, T)                                                        \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };                               \
  struct alignas(4 * sizeof(T) < 16 ? 4 * sizeof(T) : 16) NAME##4 { T x, y, z, w; }; \
  inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; }                       \
  inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
KG_VECTORS(char, signed char) KG_VECTORS(uchar, unsigned char) KG_VECTORS(short, short)
KG_VECTORS(ushort, unsigned short) KG_VECTORS(int, int) KG_VECTORS(uint, unsigned) KG_VECTORS(longlong, long long)
KG_VECTORS(ulonglong, unsigned long long) KG_VECTORS(float, float) KG_VECTORS(double, double)
#undef KG_VECTORS
struct int3 { int x, y, z; };
struct float3 { float x, y, z; };
inline int3 make_int3(int x, int y, int z) { return {x, y, z}; }
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
inline float3 make_float3(float x, float y, float z) { return {x, y, z}; }

template <class To, class From> inline To kg_sim_bits(From from) {
  To to{};
  memcpy((void*)&to, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  return to;
}
inline float __int_as_float(int x) { return kg_sim_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return kg_sim_bits<float>(x); }
inline int __float_as_int(float x) { return kg_sim_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return kg_sim_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return kg_sim_bits<double>(x); }
inline long long __double_as_longlong(double x) { return kg_sim_bits<long long>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned n) { return ((uint64_t)high << 32 | low) >> n % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned n) { return ((uint64_t)high << 32 | low) << n % 32 >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

// As CUDA's, these drop a NaN.
template <class A, class B> inline auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> inline auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

inline float rsqrtf(float x) { return 1 / sqrt((double)x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline int __float2int_rn(float x) { return (int)rintf(x); }
inline int __float2int_rz(float x) { return (int)x; }
// The C library already declares these names, for its own use.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf
#define __powf powf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf

template <class T> inline T __ldg(const T* pointer) { return *pointer; }
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
template <class T> inline void __stcg(T* pointer, T value) { *pointer = value; }
#define __stcs __stcg
