// The operators that take more than one expression. fusion/ir/operators.py names them.
#pragma once
#include <kgauge/pointwise/elements.cuh>

namespace kg {

// Integers. Arithmetic is unsigned, where overflow is defined; no division can trap.

KG_INLINE unsigned wrap(int x) { return x; }
KG_INLINE unsigned wrap(unsigned x) { return x; }
KG_INLINE u64 wrap(long long x) { return x; }
KG_INLINE u64 wrap(u64 x) { return x; }

template <class T> KG_INLINE bool is_minus_one(T x) { return x < 0 && x == (T)-1; }
template <class T> KG_INLINE T int_trunc_divide(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? (T)-wrap(a) : a / b; }
template <class T> KG_INLINE T int_fmod(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> KG_INLINE bool rounds_up(T a, T b) { return int_fmod(a, b) != 0 && (a < 0) != (b < 0); }
template <class T> KG_INLINE T int_floor_divide(T a, T b) { return int_trunc_divide(a, b) - rounds_up(a, b); }
template <class T> KG_INLINE T int_remainder(T a, T b) { return int_fmod(a, b) + (rounds_up(a, b) ? b : 0); }
template <class T> KG_INLINE T int_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || is_minus_one(base) ? (exponent & 1 ? base : 1) : 0;
  auto result = wrap((T)1), square = wrap(base);
  for (; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return result;
}
template <class T> KG_INLINE bool shifts_out(T count) { return (u64)count >= 8 * sizeof(T); }
template <class T> KG_INLINE T shift_left(T a, T count) { return shifts_out(count) ? 0 : wrap(a) << count; }
template <class T> KG_INLINE T shift_right(T a, T count) { return shifts_out(count) ? -(T)(a < 0) : a >> count; }

template <class T> KG_INLINE T gcd(T a, T b) {
  auto x = a < 0 ? -wrap(a) : wrap(a), y = b < 0 ? -wrap(b) : wrap(b);
  while (y) { const auto rest = x % y; x = y, y = rest; }
  return x;
}

// One that is out of range ends the kernel, as it does in torch.
template <class T> KG_INLINE T checked_index(T index, T limit) {
  const bool index_is_in_range = index >= 0 && index < limit;
  assert(index_is_in_range);
  return index;
}

// Floats. T is float or double.

KG_INLINE double nan_max(double a, double b) { return a != a || b != b ? a + b : fmax(a, b); }
KG_INLINE double nan_min(double a, double b) { return a != a || b != b ? a + b : fmin(a, b); }

// Python's rules: the remainder has the divisor's sign, and the quotient goes with that remainder.
template <class T> KG_INLINE T float_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> KG_INLINE T float_floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b), quotient = (a - rest) / b - (T)(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(quotient, a / b);
  const T whole = floor(quotient);  // the division may have landed just under a whole number
  return quotient - whole > (T)0.5 ? whole + 1 : whole;
}
// x / divisor in under half the instructions, where many x share the divisor. One step of Newton's method makes the
// product with the reciprocal correctly rounded (Markstein's theorem), unless x is below 2^-100 or the divisor above
// 2^126. Then it may be 2 ulps off. The scale makes the divisor positive, so that the step keeps the sign of a zero.
// Where the step is not finite, the product is already right.
struct SharedDivisor { float scale, scaled, reciprocal; };
KG_INLINE SharedDivisor shared_divisor(float divisor) {
  const float scale = copysignf(fabsf(divisor) < 0x1p-100f ? 0x1p64f : 1, divisor);
  return {scale, divisor * scale, 1 / (divisor * scale)};
}
KG_INLINE float divide(float x, SharedDivisor by) {
  const float scaled = x * by.scale, quotient = scaled * by.reciprocal, excess = fmaf(by.scaled, quotient, -scaled);
  return fabsf(excess) <= 3.40282347e38f ? fmaf(-excess, by.reciprocal, quotient) : quotient;
}
KG_INLINE float fast_divide(float x, SharedDivisor by) { return x * by.scale * by.reciprocal; }
template <class T> KG_INLINE T power(T x, T exponent) { return exponent == 2 ? x * x : pow(x, exponent); }
// torch's shortcuts for an exponent that is a Python number. The roots differ from pow at −0 and −infinity.
template <class T> KG_INLINE T scalar_power(T x, T exponent) {
  if (exponent == 1) return x;
  if (exponent == 3) return x * x * x;
  if (exponent == -1) return 1 / x;
  return exponent == (T)0.5 ? sqrt(x) : exponent == (T)-0.5 ? rsqrt(x) : power(x, exponent);
}
template <class T> KG_INLINE T log_add_exp(T a, T b) {
  return a == b ? a + (T)0.6931471805599453 : nan_max(a, b) + log1p(exp(-fabs(a - b)));
}
template <class T> KG_INLINE T interpolate(T start, T end, T weight) {
  return fabs(weight) < (T)0.5 ? fma(weight, end - start, start) : fma(start - end, 1 - weight, end);
}
template <class T> KG_INLINE T scale_by_power_of_two(T x, T exponent) { return ldexp(x, (int)fmin(fmax(exponent, (T)-4096), (T)4096)); }
template <class T> KG_INLINE T mantissa(T x) { int exponent; return frexp(x, &exponent); }
template <class T> KG_INLINE T exponent(T x) { int exponent = 0; frexp(x, &exponent); return isfinite(x) ? exponent : 0; }
template <class T> KG_INLINE T sinc(T x) { return x == 0 ? 1 : sinpi(x) / ((T)3.141592653589793 * x); }
// The reflection formula, then the recurrence up to 10, where the asymptotic series holds to float64.
KG_INLINE double digamma(double x) {
  if (x == 0) return -1 / x;
  double sum = 0;
  if (x < 0) {
    if (x == trunc(x)) return __uint_as_float(0x7fc00000);
    sum = -3.141592653589793 * cospi(x) / sinpi(x), x = 1 - x;
  }
  for (; x < 10; ++x) sum -= 1 / x;
  const double z = 1 / (x * x);
  const double series = 1. / 12 - z * (1. / 120 - z * (1. / 252 - z * (1. / 240 - z * (1. / 132 - z * (691. / 32760 - z / 12)))));
  return sum + log(x) - 0.5 / x - z * series;
}
template <class T> KG_INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <class T> KG_INLINE T normal_cdf(T x) { return (T)0.5 * erfc(x * (T)-0.7071067811865476); }
template <class T> KG_INLINE T gelu_tanh(T x) {
  return x / (1 + exp((T)-1.5957691216057308 * (x + (T)0.044715 * x * x * x)));
}

// Approximations for 16-bit results. The hardware flushes subnormals, which bfloat16 can hold,
// so these work 2^24 higher and scale back at the end.

constexpr float SHIFT = 24, UNSHIFT = 0x1p-24f, LOG2_E = 1.4426950409f;

// For x ≤ 0 beside a term of exp(0). Its relative error grows with −x, but more slowly than the result shrinks.
KG_INLINE float softmax_exp(float x) { return approx_exp2(x * LOG2_E); }
KG_INLINE double softmax_exp(double x) { return exp(x); }

// 1 / (1 + 2^(x × slope))
KG_INLINE float fast_logistic(float x, float slope) {
  return UNSHIFT * approx_reciprocal(UNSHIFT + approx_exp2(fmaf(x, slope, -SHIFT)));
}
KG_INLINE float fast_sigmoid(float x) { return fast_logistic(x, -LOG2_E); }
KG_INLINE float fast_gelu_tanh(float x) {
  constexpr float SLOPE = -1.5957691216f * LOG2_E;
  return x * fast_logistic(x, fmaf(x * x, 0.044715f * SLOPE, SLOPE));
}
// A minimax fit of log2 of the normal tail on [0, 15]. The tail's relative error is 1.2e-4 below 5.7, past which
// float16 underflows, and 9e-4 above.
KG_INLINE float fast_normal_cdf(float x) {
  constexpr float FIT[] = {-1.65995528e-06f, 4.70055808e-05f, -7.4807689e-04f, 7.50514457e-03f,
                           -5.12695666e-02f, -0.46174133f,    -1.14991903f,    SHIFT - 1};
  const float distance = nan_min(fabsf(x), 15.f);
  float exponent = 2.49536316e-08f;
  KG_UNROLL for (int i = 0; i < 8; ++i) exponent = fmaf(exponent, distance, FIT[i]);
  const float tail = UNSHIFT * approx_exp2(exponent);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace kg
