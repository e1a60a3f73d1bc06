// The common part of <cuda_fp16.h> and <cuda_bf16.h>. Arithmetic goes through float.
#pragma once
#include <kgauge/minifloat.cuh>

template <int EXPONENT, int MANTISSA> struct KgSimFloat16 {
  unsigned short bits;
  KgSimFloat16() = default;
  KgSimFloat16(double x) : bits(kg::minifloat_encode<EXPONENT, MANTISSA>(x, ((1u << EXPONENT) - 1) << MANTISSA)) {}
  operator float() const { return kg::minifloat_decode<EXPONENT, MANTISSA, true>(bits); }
#define KG_OPERATOR(OP, ASSIGN)                                                                       \
  friend KgSimFloat16 operator OP(KgSimFloat16 a, KgSimFloat16 b) { return (float)a OP (float)b; }    \
  KgSimFloat16& operator ASSIGN(KgSimFloat16 b) { return *this = *this OP b; }
  KG_OPERATOR(+, +=) KG_OPERATOR(-, -=) KG_OPERATOR(*, *=) KG_OPERATOR(/, /=)
#undef KG_OPERATOR
  friend KgSimFloat16 __hadd(KgSimFloat16 a, KgSimFloat16 b) { return a + b; }
  friend KgSimFloat16 __hsub(KgSimFloat16 a, KgSimFloat16 b) { return a - b; }
  friend KgSimFloat16 __hmul(KgSimFloat16 a, KgSimFloat16 b) { return a * b; }
  friend KgSimFloat16 __hfma(KgSimFloat16 a, KgSimFloat16 b, KgSimFloat16 c) { return (double)a * (double)b + (double)c; }
};

template <class T> struct alignas(4) KgSimPair {
  T x, y;
  friend KgSimPair __hadd2(KgSimPair a, KgSimPair b) { return {a.x + b.x, a.y + b.y}; }
  friend KgSimPair __hmul2(KgSimPair a, KgSimPair b) { return {a.x * b.x, a.y * b.y}; }
  friend KgSimPair __hfma2(KgSimPair a, KgSimPair b, KgSimPair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
};
