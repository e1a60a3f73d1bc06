// An NVTX tool. Each library that uses NVTX looks for one when it makes its first range, and hands it a table to fill.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANGES = 1 << 22, MAX_DEPTH = 128 };

// The parts of NVTX's binary interface that ranges need, from nvtx3/nvtxDetail/nvtxTypes.h.
enum { CALLBACK_TABLE = 1, CORE = 1, DOMAINS = 5, ASCII = 1, REGISTERED = 3 };
enum { START_EX = 4, START_A = 5, END = 7, PUSH_EX = 8, PUSH_A = 9, POP = 11 };
enum { DOMAIN_START = 2, DOMAIN_END = 3, DOMAIN_PUSH = 4, DOMAIN_POP = 5, REGISTER_A = 10, CREATE_A = 12 };
typedef struct { uint32_t before[5], reserved; uint64_t payload; int32_t message_type; const char* message; } Attributes;
typedef struct { size_t size; int (*table_of)(int module, void**** table, unsigned* size); } Callbacks;

// Range in nvtx_ranges.py has the same layout.
typedef struct { int64_t start_ns, end_ns, thread; char* name; } Range;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Range* ranges;
static uint64_t count, capacity, lost, trace;
static volatile int recording;
static __thread struct { const void* domain; uint64_t id; } pushed[MAX_DEPTH];
static __thread int depth;

static int64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static uint64_t start(const char* name) {
  if (!recording) return 0;
  uint64_t id = 0;
  pthread_mutex_lock(&lock);
  if (recording && count == capacity && capacity < MAX_RANGES) {
    Range* grown = realloc(ranges, (capacity ? 2 * capacity : 1024) * sizeof(Range));
    if (grown) ranges = grown, capacity = capacity ? 2 * capacity : 1024;
  }
  if (recording && count < capacity) {
    ranges[count] = (Range){now_ns(), 0, syscall(SYS_gettid), strndup(name ? name : "", 1024)};
    id = trace << 32 | count++;
  } else {
    lost += recording;
  }
  pthread_mutex_unlock(&lock);
  return id;
}

static void end(uint64_t id) {
  if (!recording) return;
  pthread_mutex_lock(&lock);
  if (recording && id >> 32 == trace && (uint32_t)id < count) ranges[(uint32_t)id].end_ns = now_ns();
  pthread_mutex_unlock(&lock);
}

static int push_in(const void* domain, const char* name) {
  if (depth < MAX_DEPTH) pushed[depth].domain = domain, pushed[depth].id = start(name);
  return depth++;
}

// Each domain has a stack of its own.
static int pop_in(const void* domain) {
  if (depth > MAX_DEPTH) return --depth;
  for (int at = depth - 1; at >= 0; at--) {
    if (pushed[at].domain != domain) continue;
    end(pushed[at].id);
    memmove(&pushed[at], &pushed[at + 1], (--depth - at) * sizeof pushed[0]);
    return at;
  }
  return -1;
}

// A registered string's handle is a copy of it, which lasts as long as the process.
static const char* name_of(const Attributes* a) { return a->message_type == ASCII || a->message_type == REGISTERED ? a->message : ""; }
static void* register_string(const void* domain, const char* text) { return strdup(text ? text : ""); }
static void* create_domain(const char* name) { return strdup(name ? name : ""); }
static uint64_t start_ex(const Attributes* a) { return start(name_of(a)); }
static uint64_t domain_start(const void* domain, const Attributes* a) { return start_ex(a); }
static void domain_end(const void* domain, uint64_t id) { end(id); }
static int push_a(const char* name) { return push_in(NULL, name); }
static int push_ex(const Attributes* a) { return push_in(NULL, name_of(a)); }
static int domain_push(const void* domain, const Attributes* a) { return push_in(domain, name_of(a)); }
static int pop(void) { return pop_in(NULL); }

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t)) {
  const Callbacks* callbacks = export_table(CALLBACK_TABLE);
  void*** table;
  unsigned size;
  if (!callbacks || !callbacks->table_of(CORE, &table, &size)) return 0;
  *table[START_EX] = start_ex, *table[START_A] = start, *table[END] = end;
  *table[PUSH_EX] = push_ex, *table[PUSH_A] = push_a, *table[POP] = pop;
  if (!callbacks->table_of(DOMAINS, &table, &size)) return 1;
  *table[DOMAIN_START] = domain_start, *table[DOMAIN_END] = domain_end, *table[DOMAIN_PUSH] = domain_push;
  *table[DOMAIN_POP] = pop_in, *table[REGISTER_A] = register_string, *table[CREATE_A] = create_domain;
  return 1;
}

// For torch.cuda.nvtx, whose own NVTX may have looked for a tool before the trace began.
int kg_push(const char* name) { return push_a(name); }
int kg_pop(void) { return pop(); }
uint64_t kg_range_start(const char* name) { return start(name); }
void kg_range_end(uint64_t id) { end(id); }

static void stop_in_child(void) { recording = 0; }
__attribute__((constructor)) static void at_load(void) { pthread_atfork(NULL, NULL, stop_in_child); }

void kg_start(void) {
  trace++;
  recording = 1;
}

// `counts` gets the number of ranges, which last until kg_clear, and of those that did not fit.
Range* kg_stop(uint64_t counts[2]) {
  pthread_mutex_lock(&lock);
  recording = 0;
  counts[0] = count, counts[1] = lost;
  pthread_mutex_unlock(&lock);
  return ranges;
}

void kg_clear(void) {
  while (count) free(ranges[--count].name);
  free(ranges);
  ranges = NULL;
  capacity = lost = 0;
}
