// Numbers the scope names of one translation unit from 0, at compile time. Equal names get equal ids.
#pragma once

namespace kg {
namespace trace {

constexpr int MAX_NAMES = 256, MAX_NAME_BYTES = 255;

// FNV-1a.
template <int N> __host__ __device__ constexpr unsigned long long hash(const char (&text)[N]) {
  static_assert(N <= MAX_NAME_BYTES + 2, "A scope name has 255 bytes at most. Use a shorter one.");
  unsigned long long value = 0xcbf29ce484222325ull;
  for (int i = 0; i < N; ++i) value = (value ^ (unsigned char)text[i]) * 0x100000001b3ull;
  return value;
}

namespace {

// An id is taken once its friend function has a body, and so a return type. Instantiating Take gives it one.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1301  // the friend is meant to be no template
template <int ID> struct Slot { friend __host__ __device__ constexpr auto taken(Slot); };
#pragma nv_diagnostic pop
template <int ID> struct Take { friend __host__ __device__ constexpr auto taken(Slot<ID>) { return 0; } };

// HASH makes each name ask afresh, since the compiler remembers an instantiation's answer.
template <int ID, unsigned long long HASH, class = decltype(taken(Slot<ID>{}))>
__host__ __device__ constexpr bool is_taken(int) { return true; }
template <int ID, unsigned long long HASH> __host__ __device__ constexpr bool is_taken(long) { return false; }

template <unsigned long long HASH, int LOW, int HIGH> struct FirstFree {
  static constexpr int MIDDLE = (LOW + HIGH) / 2;
  static constexpr bool TAKEN = is_taken<MIDDLE, HASH>(0);
  static constexpr int id = FirstFree<HASH, TAKEN ? MIDDLE + 1 : LOW, TAKEN ? HIGH : MIDDLE>::id;
};
template <unsigned long long HASH, int ID> struct FirstFree<HASH, ID, ID> { static constexpr int id = ID; };

template <unsigned long long HASH> struct Interned {
  static constexpr int id = FirstFree<HASH, 0, MAX_NAMES>::id;
  static_assert(id < MAX_NAMES, "More than 256 scope names in one source file. Use fewer, or split the file.");
  static_assert(sizeof(Take<id>) > 0, "");
};

}  // namespace
}  // namespace trace
}  // namespace kg
