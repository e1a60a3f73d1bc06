// mbarriers, bulk copies and TMA, with the hardware's rules. This text follows machine.cpp in one translation unit.
// A copy lands only when a thread waits for it, so a kernel that forgets the wait reads poison.

namespace {

constexpr uint64_t TENSOR_MAP_MAGIC = 0x70616d6d69736b67;
constexpr unsigned MAX_BARRIERS = 256, MAX_COPIES = 4096, MAX_BARRIER_COUNT = (1 << 20) - 1;

struct Barrier { void* address; unsigned arrivals, pending, phase; int64_t bytes; };
struct Copy {
  unsigned char* shared;
  KgSimTensorMap map;  // a 1-D copy is a box of one row of bytes
  int inner, outer;
  Barrier* barrier;  // null for a store
  unsigned thread;
  size_t bytes() const { return map.box[0] * map.box[1] * map.itemsize; }
};

Barrier barriers[MAX_BARRIERS];
Copy copies[MAX_COPIES];
unsigned barrier_count, copy_count;

void begin_copies() { barrier_count = copy_count = 0; }

void end_copies() {
  if (copy_count) kg_sim_fail("the block ended without waiting for an asynchronous %s", copies[0].barrier ? "load" : "store");
}

void require_shared(const char* what, const void* address, size_t bytes, unsigned alignment) {
  if (!static_shared.holds(address, bytes) && !dynamic_shared.holds(address, bytes))
    kg_sim_fail("%s of %zu bytes is not inside shared memory", what, bytes);
  if ((uintptr_t)address % alignment) kg_sim_fail("%s in shared memory is not %u-byte aligned", what, alignment);
}

Barrier* find_barrier(void* address) {
  for (unsigned i = 0; i < barrier_count; ++i)
    if (barriers[i].address == address) return barriers + i;
  return nullptr;
}

Barrier& initialised_barrier(void* address) {
  if (!find_barrier(address)) kg_sim_fail("an mbarrier is used before barrier_init");
  return *find_barrier(address);
}

void advance_if_complete(Barrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals;
  barrier.phase ^= 1;
}

// Past the edge, a load fills with zeros and a store writes nothing.
void perform(const Copy& copy) {
  const KgSimTensorMap& map = copy.map;
  if (copy.barrier) memset(copy.shared, 0, copy.bytes());
  const int64_t first = copy.inner < 0 ? 0 : copy.inner, box_end = copy.inner + (int64_t)map.box[0];
  const int64_t end = box_end < (int64_t)map.extents[0] ? box_end : (int64_t)map.extents[0];
  for (int64_t row = 0; row < (int64_t)map.box[1] && first < end; ++row) {
    const int64_t outer = copy.outer + row;
    if (outer < 0 || outer >= (int64_t)map.extents[1]) continue;
    void* global = (void*)(map.pointer + outer * map.stride_bytes + first * map.itemsize);
    void* shared = copy.shared + (row * map.box[0] + first - copy.inner) * map.itemsize;
    memcpy(copy.barrier ? shared : global, copy.barrier ? global : shared, (end - first) * map.itemsize);
  }
}

// The loads on `barrier`, or this thread's stores.
void land(Barrier* barrier) {
  unsigned kept = 0;
  for (unsigned i = 0; i < copy_count; ++i) {
    if (copies[i].barrier != barrier || (!barrier && copies[i].thread != current)) {
      copies[kept++] = copies[i];
      continue;
    }
    perform(copies[i]);
    progressed = true;
    if (barrier) barrier->bytes -= copies[i].bytes(), advance_if_complete(*barrier);
  }
  copy_count = kept;
}

void issue(void* shared, const KgSimTensorMap& map, int inner, int outer, void* barrier, unsigned alignment) {
  const Copy copy = {(unsigned char*)shared, map, inner, outer, barrier ? &initialised_barrier(barrier) : nullptr, current};
  require_shared("a copy", shared, copy.bytes(), alignment);
  if (copy_count == MAX_COPIES) kg_sim_fail("sim cannot emulate more than %u copies in flight", MAX_COPIES);
  if (barrier) memset(shared, POISON, copy.bytes());
  copies[copy_count++] = copy;
  progressed = true;
}

}  // namespace

extern "C" {

void kg_sim_barrier_init(void* address, unsigned arrivals) {
  require_shared("an mbarrier", address, 8, 8);
  if (arrivals < 1 || arrivals > MAX_BARRIER_COUNT) kg_sim_fail("an mbarrier cannot count %u arrivals", arrivals);
  Barrier* barrier = find_barrier(address);
  if (!barrier && barrier_count == MAX_BARRIERS) kg_sim_fail("sim cannot emulate more than %u mbarriers", MAX_BARRIERS);
  *(barrier ? barrier : barriers + barrier_count++) = {address, arrivals, arrivals, 0, 0};
}

void kg_sim_barrier_arrive(void* address, unsigned expected_bytes) {
  Barrier& barrier = initialised_barrier(address);
  if (!barrier.pending) land(&barrier);
  if (!barrier.pending) kg_sim_fail("an mbarrier got more arrivals than it was initialised for");
  if (expected_bytes > MAX_BARRIER_COUNT) kg_sim_fail("an mbarrier cannot expect %u bytes", expected_bytes);
  barrier.bytes += expected_bytes;
  barrier.pending -= 1;
  advance_if_complete(barrier);
  progressed = true;
}

bool kg_sim_barrier_wait(void* address, unsigned parity, bool block) {
  Barrier& barrier = initialised_barrier(address);
  auto complete = [&] { return barrier.phase != (parity & 1) || (land(&barrier), barrier.phase != (parity & 1)); };
  if (block) wait_until("an mbarrier, whose arrivals or bytes do not add up", complete);
  else if (!complete()) kg_sim_yield();
  return complete();
}

void kg_sim_bulk_copy(void* shared, void* global, unsigned bytes, void* barrier) {
  if (!bytes || bytes % 16) kg_sim_fail("a bulk copy of %u bytes is no positive multiple of 16", bytes);
  if ((uintptr_t)global % 16) kg_sim_fail("a bulk copy's global address is not 16-byte aligned");
  issue(shared, {TENSOR_MAP_MAGIC, (uint64_t)global, 1, 2, {bytes, 1}, 0, {bytes, 1}}, 0, 0, barrier, 16);
}

void kg_sim_tensor_copy(void* shared, const void* address, int inner, int outer, void* barrier) {
  const KgSimTensorMap& map = *(const KgSimTensorMap*)address;
  if ((uintptr_t)address % 64 || map.magic != TENSOR_MAP_MAGIC) kg_sim_fail("a TMA copy was given no valid tensor map");
  if (map.rank != 2) kg_sim_fail("a 2-D TMA copy was given a tensor map of rank %u", (unsigned)map.rank);
  if (inner * (int64_t)map.itemsize % 16) kg_sim_fail("a TMA box starts at column %d, which is not 16-byte aligned", inner);
  if (!barrier && (inner < 0 || outer < 0)) kg_sim_fail("a TMA store has a negative coordinate");
  issue(shared, map, inner, outer, barrier, 128);
}

void kg_sim_finish_stores() { land(nullptr); }

}  // extern "C"
