// How each dtype is stored, and the type that it is computed in.
#pragma once
#include <kgauge/ptx.cuh>

#define KG_INLINE __device__ __forceinline__
#define KG_UNROLL _Pragma("unroll")

namespace kg {

typedef unsigned long long u64;

// Up to 16 bytes of one operand: the elements that a thread handles together. It stays in registers.
struct Pack {
  unsigned word[4];

  KG_INLINE u64 bits(int itemsize, int lane) const {
    if (itemsize == 8) return (u64)word[2 * lane + 1] << 32 | word[2 * lane];
    return word[lane * itemsize / 4] >> (lane * itemsize % 4 * 8) & (0xffffffffu >> (32 - 8 * itemsize));
  }
  // Lanes are set in order, from 0.
  KG_INLINE void set_bits(int itemsize, int lane, u64 bits) {
    const int index = lane * itemsize / 4, shift = lane * itemsize % 4 * 8;
    word[index] = shift ? word[index] | (unsigned)bits << shift : (unsigned)bits;
    if (itemsize == 8) word[index + 1] = bits >> 32;
  }
};

template <class T> struct Plain {
  static KG_INLINE T get(const Pack& pack, int lane) { return (T)pack.bits(sizeof(T), lane); }
  template <int N> static KG_INLINE void put(Pack& pack, const T (&values)[N]) {
    KG_UNROLL for (int lane = 0; lane < N; ++lane)
      pack.set_bits(sizeof(T), lane, (u64)values[lane] & (~0ull >> (64 - 8 * sizeof(T))));
  }
};
template <> struct Plain<float> {
  static KG_INLINE float get(const Pack& pack, int lane) { return __uint_as_float(pack.word[lane]); }
  template <int N> static KG_INLINE void put(Pack& pack, const float (&values)[N]) {
    KG_UNROLL for (int lane = 0; lane < N; ++lane) pack.word[lane] = __float_as_uint(values[lane]);
  }
  static KG_INLINE float next_after(float x, float toward) { return nextafterf(x, toward); }
};
template <> struct Plain<double> {
  static KG_INLINE double get(const Pack& pack, int lane) { return __longlong_as_double(pack.bits(8, lane)); }
  template <int N> static KG_INLINE void put(Pack& pack, const double (&values)[N]) {
    KG_UNROLL for (int lane = 0; lane < N; ++lane) pack.set_bits(8, lane, __double_as_longlong(values[lane]));
  }
  static KG_INLINE double next_after(double x, double toward) { return nextafter(x, toward); }
};

// A float of under 32 bits is computed as a float, and converted two at a time.
template <class Format, int ITEMSIZE> struct Narrow {
  static constexpr unsigned MASK = (1u << 8 * ITEMSIZE) - 1;

  static KG_INLINE float get(const Pack& pack, int lane) { return Format::decode(pack.bits(ITEMSIZE, lane)); }
  template <int N> static KG_INLINE void put(Pack& pack, const float (&values)[N]) {
    KG_UNROLL for (int lane = 0; lane < N; lane += 2)
      pack.set_bits(2 * ITEMSIZE, lane / 2, Format::pair(values[lane], values[N > 1 ? lane + 1 : 0]));
  }
  static KG_INLINE float round(float x) { return Format::decode(Format::pair(x, x) & MASK); }
  static KG_INLINE float next_after(float x, float toward) {
    if (x != x || toward != toward) return x + toward;
    if (x == toward) return toward;
    if (x == 0) return copysignf(Format::decode(1), toward);
    return Format::decode((Format::pair(x, x) & MASK) + ((x < toward) == (x > 0) ? 1 : -1));
  }
};

struct Half : Narrow<Half, 2> {
  static KG_INLINE float decode(unsigned bits) { return half_to_float(bits); }
  static KG_INLINE unsigned pair(float low, float high) { return half_pair(low, high); }
};
struct Bfloat : Narrow<Bfloat, 2> {
  static KG_INLINE float decode(unsigned bits) { return __uint_as_float(bits << 16); }
  static KG_INLINE unsigned pair(float low, float high) { return bfloat_pair(low, high); }
  // A bfloat16 is the high half of a float, so these take one instruction each.
  static KG_INLINE float get(const Pack& pack, int lane) {
    return __uint_as_float(lane % 2 ? pack.word[lane / 2] & 0xffff0000u : pack.word[lane / 2] << 16);
  }
  static KG_INLINE float round(float x) { return __uint_as_float(bfloat_pair(0, x)); }
};
// The hardware saturates. Libraries that do not, overflow to NaN in e4m3 and to infinity in e5m2.
template <bool SATURATE> struct E4m3 : Narrow<E4m3<SATURATE>, 1> {
  static KG_INLINE float decode(unsigned bits) { return minifloat_decode<4, 3, false>(bits); }
  static KG_INLINE float limit(float x) { return !SATURATE && fabsf(x) > 464 ? __uint_as_float(0x7fffffff) : x; }
  static KG_INLINE unsigned pair(float low, float high) { return e4m3_pair(limit(low), limit(high)); }
};
template <bool SATURATE> struct E5m2 : Narrow<E5m2<SATURATE>, 1> {
  static KG_INLINE float decode(unsigned bits) { return half_to_float(bits << 8); }
  static KG_INLINE unsigned overflows(float x) { return !SATURATE && fabsf(x) >= 61440; }
  static KG_INLINE unsigned pair(float low, float high) { return e5m2_pair(low, high) + overflows(low) + (overflows(high) << 8); }
};

// The same bits, read as another format of the same size.
template <class To, class From, class T> KG_INLINE auto reinterpret(T value) -> decltype(To::get(Pack(), 0)) {
  Pack pack = {};
  const T values[1] = {value};
  From::put(pack, values);
  return To::get(pack, 0);
}

// A total travels between threads as plain bits, whatever its type.
template <class Word, class T> KG_INLINE Word to_word(T value) { return reinterpret<Plain<Word>, Plain<T>>(value); }
template <class T, class Word> KG_INLINE T from_word(Word word) { return reinterpret<Plain<T>, Plain<Word>>(word); }

// Philox4x32-10, of Salmon, Moraes, Dror and Shaw: 128 random bits for each key and counter.
KG_INLINE Pack philox(u64 key, u64 counter) {
  Pack x = {{(unsigned)counter, (unsigned)(counter >> 32)}};
  unsigned low_key = key, high_key = key >> 32;
  KG_UNROLL for (int round = 0; round < 10; ++round, low_key += 0x9E3779B9u, high_key += 0xBB67AE85u) {
    const u64 first = (u64)x.word[0] * 0xD2511F53u, second = (u64)x.word[2] * 0xCD9E8D57u;
    x = {{(unsigned)(second >> 32) ^ x.word[1] ^ low_key, (unsigned)second,
          (unsigned)(first >> 32) ^ x.word[3] ^ high_key, (unsigned)first}};
  }
  return x;
}

// Rounds to odd, so that a second rounding to a narrow float gives what one direct rounding would.
KG_INLINE float to_odd_float(double x) {
  const float nearest = (float)x;
  const unsigned bits = __float_as_uint(nearest);
  if (nearest == x || x != x || bits & 1) return nearest;
  return __uint_as_float(fabs(x) > fabsf(nearest) ? bits + 1 : bits - 1);
}

}  // namespace kg
