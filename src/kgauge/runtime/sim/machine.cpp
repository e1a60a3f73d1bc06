// Runs a grid one block at a time. Each thread of a block is a fiber, and they take turns at barriers and yields.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <link.h>
#include <setjmp.h>
#include <sim_machine.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>

#ifdef KG_SIM_ASAN
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#define __asan_poison_memory_region(...)
#define __asan_unpoison_memory_region(...)
#endif

constexpr unsigned MAX_THREADS = 1024, STACK_BYTES = 1 << 20, PAGE_BYTES = 1 << 16;
constexpr unsigned MAX_SHARED_BYTES = 228 << 10, GUARD_BYTES = 1024;
constexpr unsigned char POISON = 0xff;  // NaN in every float format

extern "C" {
uint3 kg_sim_thread_index, kg_sim_block_index;
dim3 kg_sim_block_dim, kg_sim_grid_dim;
alignas(1024) unsigned char kg_sim_dynamic_shared[MAX_SHARED_BYTES + GUARD_BYTES];
}

namespace {

struct Thread {
  jmp_buf resume;
  char* stack;
  bool started, done;
  uint3 index;
  const char* waiting_at;
  unsigned mask, present;  // of the warp function that it waits in
  uint64_t offered, received[32];
};

struct Span {
  unsigned char* start;
  size_t bytes;
  bool holds(const void* p, size_t n) const { return p >= start && (const unsigned char*)p + n <= start + bytes; }
};

Thread threads[MAX_THREADS];
unsigned thread_count, current, running;
jmp_buf scheduler;
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] size_t scheduler_stack_bytes;
void (*kernel)(void**);
void** arguments;
Span static_shared, dynamic_shared;
bool progressed;
char failure[512];
struct { unsigned arrived, votes, generation, last_votes, last_voters; } block_barrier;

void begin_copies();
void end_copies();

void to_scheduler() {
  if (!_setjmp(threads[current].resume)) {
    __sanitizer_start_switch_fiber(nullptr, scheduler_stack, scheduler_stack_bytes);
    _longjmp(scheduler, 1);
  }
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
}

template <class Ready> void wait_until(const char* place, Ready ready) {
  threads[current].waiting_at = place;
  while (!ready()) to_scheduler();
  progressed = true;
}

// A thread that has exited no longer counts, as on the hardware.
void release_block_if_complete() {
  if (block_barrier.arrived && block_barrier.arrived == running)
    block_barrier = {0, 0, block_barrier.generation + 1, block_barrier.votes, block_barrier.arrived};
}

bool release_warp_if_complete(unsigned mask) {
  Thread* warp = threads + (current & ~31u);
  unsigned present = 0;
  for (unsigned lane = 0; lane < 32 && warp + lane < threads + thread_count; ++lane) {
    if (!(mask >> lane & 1) || warp[lane].done) continue;
    if (warp[lane].mask != mask) return false;
    present |= 1u << lane;
  }
  uint64_t values[32];
  for (unsigned lane = 0; lane < 32; ++lane) values[lane] = present >> lane & 1 ? warp[lane].offered : ~0ull;
  for (unsigned lane = 0; lane < 32; ++lane) {
    if (!(present >> lane & 1)) continue;
    memcpy(warp[lane].received, values, sizeof values);
    warp[lane].mask = 0;
    warp[lane].present = present;
  }
  return true;
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;;) {
    kernel(arguments);
    threads[current].done = progressed = true;
    if (--running == 0) end_copies();
    release_block_if_complete();
    to_scheduler();
  }
}

// setcontext makes a system call, so it only starts a fiber; longjmp does every later switch.
__attribute__((noinline)) void resume(Thread& thread) {
  if (_setjmp(scheduler)) {
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
    return;
  }
  __sanitizer_start_switch_fiber(nullptr, thread.stack, STACK_BYTES);
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

bool prepare_threads(dim3 block) {
  thread_count = block.x * block.y * block.z;
  for (unsigned i = 0; i < thread_count; ++i) {
    threads[i].index = {i % block.x, i / block.x % block.y, i / block.x / block.y};
    if (threads[i].stack) continue;
    void* memory = mmap(nullptr, PAGE_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) return false;
    mprotect(memory, PAGE_BYTES, PROT_NONE);
    threads[i].stack = (char*)memory + PAGE_BYTES;
  }
  return true;
}

void run_block() {
  memset(static_shared.start, POISON, static_shared.bytes);
  __asan_unpoison_memory_region(kg_sim_dynamic_shared, dynamic_shared.bytes + GUARD_BYTES);
  memset(kg_sim_dynamic_shared, POISON, dynamic_shared.bytes + GUARD_BYTES);
  __asan_poison_memory_region(kg_sim_dynamic_shared + dynamic_shared.bytes, GUARD_BYTES);
  for (unsigned i = 0; i < thread_count; ++i) threads[i].done = threads[i].mask = 0;
  running = thread_count;
  block_barrier = {};
  begin_copies();
  while (running && !failure[0]) {
    progressed = false;
    const char* waiting_at = "";
    for (current = 0; current < thread_count && !failure[0]; ++current) {
      if (threads[current].done) continue;
      kg_sim_thread_index = threads[current].index;
      resume(threads[current]);
      waiting_at = threads[current].waiting_at;
    }
    if (!progressed && !failure[0])
      snprintf(failure, sizeof failure, "deadlock: %u threads wait, the last of them at %s", running, waiting_at);
  }
  __asan_unpoison_memory_region(kg_sim_dynamic_shared + dynamic_shared.bytes, GUARD_BYTES);
  const unsigned char* guard = kg_sim_dynamic_shared + dynamic_shared.bytes;
  if (!failure[0] && (guard[0] != POISON || memcmp(guard, guard + 1, GUARD_BYTES - 1)))
    snprintf(failure, sizeof failure, "a write past the %zu bytes of dynamic shared memory", dynamic_shared.bytes);
}

// __shared__ variables are the only thread-local ones in a kernel's library, so its TLS block is the static shared memory.
int find_static_shared(dl_phdr_info* library, size_t, void* anchor) {
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const Span block = {(unsigned char*)library->dlpi_tls_data, library->dlpi_phdr[i].p_memsz};
    if (library->dlpi_phdr[i].p_type == PT_TLS && block.start && block.holds(anchor, 1)) return static_shared = block, 1;
  }
  return 0;
}

}  // namespace

extern "C" {

void kg_sim_fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(failure, sizeof failure, format, values);
  va_end(values);
  for (;;) to_scheduler();
}

void kg_sim_yield() {
  progressed = true;
  if (running > 1) to_scheduler();
  progressed = true;
}

uint64_t kg_sim_time_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

unsigned kg_sim_lane() { return current % 32; }

unsigned kg_sim_sync_threads(bool vote, unsigned* voters) {
  const unsigned generation = block_barrier.generation;
  progressed = true;
  block_barrier.arrived += 1;
  block_barrier.votes += vote;
  release_block_if_complete();
  wait_until("__syncthreads()", [&] { return block_barrier.generation != generation; });
  if (voters) *voters = block_barrier.last_voters;
  return block_barrier.last_votes;
}

const uint64_t* kg_sim_exchange(unsigned mask, uint64_t value, unsigned* present) {
  if (!(mask >> kg_sim_lane() & 1)) kg_sim_fail("lane %u is not in its own mask 0x%x", kg_sim_lane(), mask);
  Thread& thread = threads[current];
  progressed = true;
  thread.mask = mask;
  thread.offered = value;
  wait_until("a warp function", [&] { return !thread.mask || release_warp_if_complete(mask); });
  if (present) *present = thread.present;
  return thread.received;
}

// Gives null, or what went wrong. `shape` is the grid and then the block.
const char* kg_sim_launch(void (*entry)(void**), void* (*anchor)(), void** values, const unsigned* shape, size_t shared) {
  const dim3 grid = kg_sim_grid_dim = {shape[0], shape[1], shape[2]};
  if (!prepare_threads(kg_sim_block_dim = {shape[3], shape[4], shape[5]})) return "no memory for the threads' stacks";
  kernel = entry;
  arguments = values;
  dynamic_shared = {kg_sim_dynamic_shared, shared};
  dl_iterate_phdr(find_static_shared, anchor());
  failure[0] = 0;
  uint3& block = kg_sim_block_index;
  for (block.z = 0; block.z < grid.z; ++block.z)
    for (block.y = 0; block.y < grid.y; ++block.y)
      for (block.x = 0; block.x < grid.x; ++block.x) {
        run_block();
        if (!failure[0]) continue;
        for (unsigned i = 0; i < thread_count; ++i) {  // they stopped in the middle of the kernel
          threads[i].started = false;
          __asan_unpoison_memory_region(threads[i].stack, STACK_BYTES);
        }
        const size_t used = strlen(failure);
        snprintf(failure + used, sizeof failure - used, ", in block (%u, %u, %u)", block.x, block.y, block.z);
        return failure;
      }
  return nullptr;
}

}  // extern "C"
