// Kernels that visit every element of one or two arrays of any layout.
// Every fresh cache pays for compiling them, so loops are not unrolled, shared parts are not inlined,
// and each kernel is a template, which is compiled only when it is asked for.
#include <kgauge/ptx.cuh>

typedef unsigned long long u64;
constexpr int MAX_RANK = 32;

// Visits indexes [first, end). Axes are listed from the fastest; strides are in bytes.
struct Walk {
  char* a;
  char* b;
  u64 first, end, rank;
  struct { long long extent, a, b; } axes[MAX_RANK];
};

struct Place { char *a, *b; };

__device__ __attribute__((noinline)) Place place_of(const Walk& w, u64 rest) {
  Place place{w.a, w.b};
#pragma unroll 1
  for (int axis = 0; axis < (int)w.rank; ++axis) {
    u64 at = rest;
    if (axis + 1 < (int)w.rank) {
      rest /= (u64)w.axes[axis].extent;
      at -= rest * w.axes[axis].extent;
    }
    place.a += (long long)at * w.axes[axis].a;
    place.b += (long long)at * w.axes[axis].b;
  }
  return place;
}

template <class Visit> __device__ inline void walk(const Walk& w, Visit visit) {
  const u64 step = (u64)gridDim.x * blockDim.x;
#pragma unroll 1
  for (u64 index = w.first + (u64)blockIdx.x * blockDim.x + threadIdx.x; index < w.end; index += step) {
    const long long at = (long long)index;
    const Place place = w.rank == 1 ? Place{w.a + at * w.axes[0].a, w.b + at * w.axes[0].b} : place_of(w, index);
    visit(index, place.a, place.b);
  }
}

__device__ inline u64 load_bits(const char* at, int size) {
  return size == 8 ? *(const u64*)at : size == 4 ? *(const unsigned*)at
       : size == 2 ? *(const unsigned short*)at : *(const unsigned char*)at;
}

__device__ inline void store_bits(char* at, int size, u64 bits) {
  if (size == 8) *(u64*)at = bits;
  else if (size == 4) *(unsigned*)at = (unsigned)bits;
  else if (size == 2) *(unsigned short*)at = (unsigned short)bits;
  else *(unsigned char*)at = (unsigned char)bits;
}

template <class T> __device__ inline void add_to(T* total, T part) {
#pragma unroll 1
  for (int distance = 16; distance; distance /= 2) part += __shfl_down_sync(~0u, part, distance);
  if (threadIdx.x % 32 == 0 && part != 0) atomicAdd(total, part);
}

// a = b, or a = pattern where there is no b.
template <int = 0> __global__ void kg_copy_elements(const __grid_constant__ Walk w, int size, int filling, u64 pattern) {
  walk(w, [&](u64, char* a, char* b) { store_bits(a, size, filling ? pattern : load_bits(b, size)); });
}

// Takes `step` off the magnitude's bits of each float that has them from `low` up to `high`.
template <int = 0> __global__ void kg_shrink(const __grid_constant__ Walk w, int size, u64 step, u64 low, u64 high) {
  walk(w, [&](u64, char* a, char*) {
    const u64 bits = load_bits(a, size), magnitude = bits & ~(1ull << (8 * size - 1));
    if (low <= magnitude && magnitude < high) store_bits(a, size, bits - step);
  });
}

// Each step of the mix can be undone, so a change to any one word always changes the sum.
template <int = 0> __global__ void kg_fingerprint(const __grid_constant__ Walk w, int size, u64* total) {
  u64 sum = 0;
  walk(w, [&](u64 index, char* a, char*) {
    u64 x = load_bits(a, size) + (index + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93ull;
    sum += x ^ x >> 32;
  });
  add_to(total, sum);
}

// As FORMATS in elements.py.
enum Format { SIGNED, UNSIGNED, E4M3, E5M2, HALF, BFLOAT, SINGLE, DOUBLE };
struct Type { int format, size; };

__device__ inline long long load_integer(const char* at, Type type) {
  const u64 bits = load_bits(at, type.size);
  const int spare = 64 - 8 * type.size;
  return type.format == SIGNED ? (long long)(bits << spare) >> spare : (long long)bits;
}

__device__ __attribute__((noinline)) double load_number(const char* at, Type type) {
  const u64 bits = load_bits(at, type.size);
  switch (type.format) {
    case E4M3: return kg::minifloat_decode<4, 3, false>((unsigned)bits);
    case E5M2: return kg::minifloat_decode<5, 2, true>((unsigned)bits);
    case HALF: return kg::half_to_float((unsigned short)bits);
    case BFLOAT: return __uint_as_float((unsigned)bits << 16);
    case SINGLE: return __uint_as_float((unsigned)bits);
    case DOUBLE: return __longlong_as_double((long long)bits);
    case UNSIGNED: return (double)bits;
    default: return (double)load_integer(at, type);
  }
}

__device__ inline bool is_finite(double x) { return fabs(x) <= 1.7976931348623157e308; }

struct Totals { u64 differing, finite; double magnitude; };
enum Pass { MAGNITUDE, WITHIN_TOLERANCE, EQUAL_INTEGERS };

// `a` is the result and `b` the expected one. A negative `atol` stands for rtol × the mean magnitude of `b`,
// which an earlier launch has summed, divided by the element count so that it cannot overflow.
template <int = 0> __global__ void kg_compare(const __grid_constant__ Walk w, Type a_type, Type b_type, int pass, double rtol,
                                      double atol, Totals* totals) {
  u64 count = 0;
  if (pass == MAGNITUDE) {
    const double share = 1.0 / (double)w.end;
    double sum = 0;
    walk(w, [&](u64, char*, char* b) {
      const double want = load_number(b, b_type);
      if (is_finite(want)) sum += fabs(want) * share, ++count;
    });
    add_to(&totals->magnitude, sum);
    add_to(&totals->finite, count);
    return;
  }
  if (atol < 0) atol = totals->finite ? rtol * totals->magnitude * ((double)w.end / (double)totals->finite) : 0;
  walk(w, [&](u64, char* a, char* b) {
    if (pass == EQUAL_INTEGERS) {
      const long long got = load_integer(a, a_type), want = load_integer(b, b_type);
      count += got != want || (got < 0 && a_type.format != b_type.format);
    } else {
      const double got = load_number(a, a_type), want = load_number(b, b_type);
      const bool near = is_finite(got) && is_finite(want) && fabs(got - want) <= atol + rtol * fabs(want);
      count += !(near || got == want || (got != got && want != want));
    }
  });
  add_to(&totals->differing, count);
}
