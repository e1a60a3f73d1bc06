// Small float formats in software, for cards and hosts that have no instruction for them.
#pragma once

namespace kg {

// The magnitude of `x` in a format with these field widths, rounded to nearest even, as a bit pattern.
// Past the format's largest value the pattern keeps counting up, so that each format can apply its own overflow rule.
template <int EXPONENT, int MANTISSA> __device__ inline unsigned minifloat_magnitude(double x) {
  const unsigned long long bits = __double_as_longlong(x) & 0x7fffffffffffffffull;
  const int exponent = (int)(bits >> 52) - 1023 + ((1 << (EXPONENT - 1)) - 1);
  const int dropped = 52 - MANTISSA + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 53) return 0;
  const unsigned long long whole = (bits & 0xfffffffffffffull) | 1ull << 52;
  const unsigned long long rounded = (whole + (1ull << (dropped - 1)) - 1 + (whole >> dropped & 1)) >> dropped;
  return (unsigned)rounded + (exponent < 1 ? 0 : (unsigned)(exponent - 1) << MANTISSA);
}

// `largest` is the pattern that overflow gives: infinity's, or the largest finite value's to saturate.
template <int EXPONENT, int MANTISSA> __device__ inline unsigned minifloat_encode(double x, unsigned largest) {
  const unsigned sign = 1u << (EXPONENT + MANTISSA), magnitude = minifloat_magnitude<EXPONENT, MANTISSA>(x);
  if (x != x) return sign - 1;
  return (__double_as_longlong(x) < 0 ? sign : 0) | (magnitude < largest ? magnitude : largest);
}

// A format without INFINITIES, such as e4m3, uses its top exponent for numbers and has one NaN pattern.
template <int EXPONENT, int MANTISSA, bool INFINITIES> __device__ inline float minifloat_decode(unsigned bits) {
  const unsigned sign = 1u << (EXPONENT + MANTISSA), magnitude = bits & (sign - 1);
  const unsigned infinity = ((1u << EXPONENT) - 1) << MANTISSA;
  const float rebias = __uint_as_float((255u - (1u << (EXPONENT - 1))) << 23);
  float value = __uint_as_float(magnitude << (23 - MANTISSA)) * rebias;
  if (magnitude >= (INFINITIES ? infinity : sign - 1))
    value = __uint_as_float(magnitude == infinity ? 0x7f800000u : 0x7fffffffu);
  return bits & sign ? -value : value;
}

}  // namespace kg

#define KG_SOFTWARE_PAIR(NAME, EXPONENT, MANTISSA, LARGEST)                                     \
  __device__ inline unsigned NAME(float low, float high) {                                      \
    return minifloat_encode<EXPONENT, MANTISSA>(low, LARGEST) |                                 \
           minifloat_encode<EXPONENT, MANTISSA>(high, LARGEST) << (1 + EXPONENT + MANTISSA);    \
  }
