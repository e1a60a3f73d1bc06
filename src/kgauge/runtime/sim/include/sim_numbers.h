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
#define KG_BOTH_PRECISIONS(NAME, VALUE)              \
  inline double NAME(double x) { return VALUE; }     \
  inline float NAME(float x) { return NAME((double)x); }
inline long double kg_sim_turn(double x, int quarters) {
  if (!isfinite(x)) return NAN;
  const long double reduced = remainder(x, 2.0), nearest = rintl(2 * reduced), angle = M_PIl * (reduced - nearest / 2);
  const int quadrant = (int)nearest + quarters & 3;
  return (quadrant & 1 ? cosl(angle) : sinl(angle)) * (quadrant & 2 ? -1 : 1);
}
// The x at which erfc, or erf, is y. Halving the range of a double's bits finds the nearest one.
template <class Below> inline double kg_sim_search(Below is_below) {
  unsigned long long low = 0, high = kg_sim_bits<unsigned long long>(30.0);
  while (high - low > 1) (is_below(kg_sim_bits<double>(low + (high - low) / 2)) ? low : high) = low + (high - low) / 2;
  return kg_sim_bits<double>(low);
}
inline double kg_sim_erfinv(long double y, long double one_less) {
  if (!(one_less > 0)) return one_less == 0 ? INFINITY : NAN;
  return kg_sim_search([&](long double x) { return y < 0.5 ? erfl(x) <= y : erfcl(x) >= one_less; });
}
inline double kg_sim_erfcx(long double x) {
  const long double z = 1 / (2 * x * x);
  return x < 100 ? expl(x * x) * erfcl(x) : (1 - z * (1 - 3 * z * (1 - 5 * z * (1 - 7 * z)))) / (x * sqrtl(M_PIl));
}
inline double kg_sim_bessel_i(int order, long double x) {
  if (!(fabsl(x) < 750)) return (order ? x : fabsl(x)) * INFINITY;
  long double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; fabsl(term) > 1e-20L * fabsl(sum); ++k) sum += term *= x * x / (4.0L * k * (k + order));
  return sum;
}
KG_BOTH_PRECISIONS(kg_sim_sinpi, kg_sim_turn(x, 0))
KG_BOTH_PRECISIONS(kg_sim_cospi, kg_sim_turn(x, 1))
KG_BOTH_PRECISIONS(erfinv, copysign(kg_sim_erfinv(fabs(x), 1 - fabs(x)), x))
KG_BOTH_PRECISIONS(normcdfinv, copysign(M_SQRT2 * kg_sim_erfinv(fabsl(2.0L * x - 1), 2 * (x < 0.5 ? x : 1 - x)), x - 0.5))
KG_BOTH_PRECISIONS(erfcx, kg_sim_erfcx(x))
KG_BOTH_PRECISIONS(cyl_bessel_i0, kg_sim_bessel_i(0, x))
KG_BOTH_PRECISIONS(cyl_bessel_i1, kg_sim_bessel_i(1, x))
#undef KG_BOTH_PRECISIONS
#define sinpi kg_sim_sinpi  // newer C libraries have their own
#define cospi kg_sim_cospi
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
