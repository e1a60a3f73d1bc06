// Writes one warp's segment of a scope buffer. docs/trace.md has the layout, and scopes/layout.py reads it.
#pragma once
#include <kgauge/trace/names.cuh>
#include <kgauge/trace/state.cuh>

#define KG_RECORDER __device__ __forceinline__

// Where kg.Kernel has given a kernel a parameter of this name, the parameter hides it.
enum KgNoLaunch { kg_trace_launch };

namespace kg {
namespace trace {

typedef unsigned long long Word;

constexpr unsigned MAGIC = 0x3173676b;  // "kgs1"
constexpr int BUFFER_HEADER_BYTES = 64, SEGMENT_HEADER_BYTES = 64, TEXT_BYTES_PER_WORD = 7, SECTOR_BYTES = 32;
enum Offset { ENTRY = 0, EXIT = 16, BLOCK = 32, PLACE = 40, COUNTS = 48, ROLE = 56, NAME_WORDS = 58, LAUNCHES = 60 };
// ROOM is 0 in a thread that does not record. SEEN and the 7 after it have a bit for each name that has been written.
enum Field { COUNT, ROOM, NAMED, REALTIME, SEEN };

struct alignas(16) Header { unsigned magic, realtime, capacity, block_slots, block_stride, warp_mask, warp_slots, unused; };
struct Launch { Header header; Word segments; };

// Finds the buffer: in the parameter that kg.Kernel added, or through the pointer that the user passed.
struct Source {
  Launch given = {};

  KG_RECORDER explicit Source(KgNoLaunch) {}
  KG_RECORDER explicit Source(const Launch& launch) : given(launch) {}
#ifdef KG_TRACE_ADDS_PARAMETER
  KG_RECORDER Launch operator()() const { return given; }
#else
  template <bool PASSED = false> KG_RECORDER Launch operator()() const {
    static_assert(PASSED, "Outside kg.Kernel, pass the address of a kg.scope_buffer: KG_TRACE_KERNEL(buffer).");
    return given;
  }
#endif
  KG_RECORDER Launch operator()(const void* buffer) const {
    return buffer ? Launch{*(const Header*)buffer, (Word)buffer + BUFFER_HEADER_BYTES} : Launch{};
  }
};

KG_RECORDER Word slot_address(unsigned slot) { return get_base() + SEGMENT_HEADER_BYTES + 8ull * slot; }
KG_RECORDER void store_word_if(bool wanted, Word address, Word word) { store_if(wanted, address, word, word >> 32); }

// kg.Kernel fixes the clock when it compiles. Any other build asks the buffer.
#ifdef KG_TRACE_REALTIME
KG_RECORDER Word now() { return read_clock(KG_TRACE_REALTIME); }
#else
KG_RECORDER Word now() { return read_clock(get<REALTIME>()); }
#endif

KG_RECORDER void store_clocks(Word address) {
  const Word time = read_clock(true), cycles = read_clock(false);
  store_word_if(true, address, time);
  store_word_if(true, address + 8, cycles);
}

// L2 must read a sector that was only partly written before it can write it back, and for a short warp that costs as
// much as all else. So the free slots beside the last record and the last name are written too.
KG_RECORDER void fill_sectors(unsigned count, unsigned room) {
  const unsigned free_slots = room > count ? room - count : 0;
  const Word after_records = slot_address(count), names = slot_address(room);
#pragma unroll
  for (unsigned n = 1; n < SECTOR_BYTES / 8; ++n) {
    store_if(n <= free_slots && 8 * n <= -(unsigned)after_records % SECTOR_BYTES, after_records + 8 * (n - 1), 0, 0);
    store_if(n <= free_slots && 8 * n <= (unsigned)names % SECTOR_BYTES, names - 8 * n, 0, 0);
  }
}

struct Kernel {
  KG_RECORDER explicit Kernel(const Launch& launch) {
    declare_state();
    const Header& h = launch.header;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, warp = thread / 32;
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned stride = h.block_stride ? h.block_stride : 1, block_slot = stride == 1 ? block : block / stride;
    const bool records = h.magic == MAGIC && thread % 32 == 0 && (h.warp_mask >> warp & 1) &&
                         block_slot * stride == block && block_slot < h.block_slots;
    const Word segment = (Word)block_slot * h.warp_slots + __popc(h.warp_mask & ((1u << warp) - 1));
    const Word base = records ? launch.segments + segment * (SEGMENT_HEADER_BYTES + 8ull * h.capacity) : 0;
    set_base(base);
    set<COUNT>(0), set<ROOM>(records ? h.capacity : 0), set<NAMED>(0), set<REALTIME>(h.realtime);
    set<SEEN>(0), set<SEEN + 1>(0), set<SEEN + 2>(0), set<SEEN + 3>(0);
    set<SEEN + 4>(0), set<SEEN + 5>(0), set<SEEN + 6>(0), set<SEEN + 7>(0);
    if (records) {
      const unsigned warps = (blockDim.x * blockDim.y * blockDim.z + 31) / 32;
      store_if(true, base + BLOCK, block, gridDim.x * gridDim.y * gridDim.z);
      store_if(true, base + PLACE, sm_id() | warp << 16 | warps << 24, h.capacity);
      // One warp counts the launches, since an atomic must first fetch its sector from DRAM.
      if (segment == 0) count_up(base + LAUNCHES);
      else store_if(true, base + ROLE, 0, 1);
#ifdef KG_SIM  // takes the page fault of the names' end now, where it is no part of the warp's life
      store_word_if(true, slot_address(h.capacity - 1), 0);
#endif
      store_clocks(base + ENTRY);
    }
  }

  KG_RECORDER ~Kernel() {
    if (const Word base = get_base()) {
      store_clocks(base + EXIT);
      store_if(true, base + COUNTS, get<COUNT>(), get<ROOM>());
      store_short(base + NAME_WORDS, get<NAMED>());
      fill_sectors(get<COUNT>(), get<ROOM>());
    }
    set<ROOM>(0);
  }
};

// The first time that a warp meets a name, the text goes to the far end of its segment. So a buffer explains itself.
template <int ID, int N> KG_RECORDER bool write_name(const char (&text)[N]) {
  constexpr int FIELD = SEEN + ID / 32 % 8;
  constexpr unsigned WORDS = (N - 1 + TEXT_BYTES_PER_WORD - 1) / TEXT_BYTES_PER_WORD, BIT = 1u << ID % 32;
  if (get<FIELD>() & BIT) return true;
  set<FIELD>(get<FIELD>() | BIT);
  const unsigned count = get<COUNT>(), room = get<ROOM>();
  const bool fits = count + WORDS <= room;
#pragma unroll
  for (unsigned w = 0; w < WORDS; ++w) {
    Word word = (Word)ID << 56;
#pragma unroll
    for (unsigned i = 0; i < TEXT_BYTES_PER_WORD; ++i)
      if (w * TEXT_BYTES_PER_WORD + i < N) word |= (Word)(unsigned char)text[w * TEXT_BYTES_PER_WORD + i] << 8 * i;
    store_word_if(fits, slot_address(room - WORDS) + 8 * w, word);
  }
  // No record may follow a name that was lost.
  set<ROOM>(fits ? room - WORDS : count < room ? count : room);
  set<NAMED>(get<NAMED>() + (fits ? WORDS : 0));
  return fits;
}

KG_RECORDER void write_record(unsigned tag, Word clock) {
  const unsigned count = get<COUNT>();
  store_if(count < get<ROOM>(), slot_address(count), tag | (unsigned)(clock >> 32) & 0x7ff, clock);
  set<COUNT>(count + 1);
}

template <int ID, int N> KG_RECORDER void begin(const char (&text)[N]) {
  write_name<ID>(text);
  write_record((unsigned)ID << 23, now());
}

template <int ID> KG_RECORDER void end() { write_record(1u << 31 | (unsigned)ID << 23, now()); }

template <int ID, int N> KG_RECORDER void mark(const char (&text)[N]) {
  write_name<ID>(text);
  const Word clock = now();
  write_record((unsigned)ID << 23, clock);
  write_record(1u << 31 | (unsigned)ID << 23, clock);
}

template <int ID, int N> KG_RECORDER void role(const char (&text)[N]) {
  if (write_name<ID>(text) && get_base()) store_short(get_base() + ROLE, ID + 1);
}

template <int ID> struct Scope {
  template <int N> KG_RECORDER explicit Scope(const char (&text)[N]) { begin<ID>(text); }
  KG_RECORDER ~Scope() { end<ID>(); }
};

}  // namespace trace
}  // namespace kg
