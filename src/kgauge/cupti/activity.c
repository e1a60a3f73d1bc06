// CUPTI's buffer and clock callbacks. They run on CUPTI's threads, where Python could deadlock on the GIL.
#include <cupti_activity.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

enum { BUFFER_BYTES = 1 << 20, MAX_BUFFERS = 1024, MAX_ROWS = 1 << 22 };
enum { KERNEL, COPY, MEMSET, CALL };
enum { PAGEABLE = 1 << 8 };  // in a copy's label, beside its direction

// ROW in activity_rows.py has the same layout.
typedef struct {
  uint64_t start_ns, end_ns, label, nbytes;
  uint32_t kind, device, stream, correlation, graph, thread, registers, shared_bytes, grid[3], block[3];
} Row;

// Passed in, not linked, so that they belong to the copy of CUPTI that the process already uses.
static CUptiResult (*next_record)(uint8_t*, size_t, CUpti_Activity**);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t* lent[MAX_BUFFERS];
static char recalled[MAX_BUFFERS];
static Row* rows;
static size_t count, capacity, dropped;

static void (*volatile clock_listener)(uint64_t);

void kg_bind(void* next) { next_record = next; }

// CUPTI reads the clock on the calling thread, as each CUDA call begins and ends. A listener sees those moments without
// CUPTI's one subscription, which torch.profiler keeps once it has run.
void kg_listen_to_clock(void* listener) { clock_listener = listener; }

void kg_ignore(void) {}

uint64_t kg_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  uint64_t now_ns = now.tv_sec * 1000000000ull + now.tv_nsec;
  void (*listener)(uint64_t) = clock_listener;
  if (listener) listener(now_ns);
  return now_ns;
}

static void append(Row row) {
  if (count == capacity) {
    size_t wanted = capacity ? 2 * capacity : 1024;
    Row* grown = wanted <= MAX_ROWS ? realloc(rows, wanted * sizeof(Row)) : NULL;
    if (!grown) {
      dropped++;
      return;
    }
    rows = grown;
    capacity = wanted;
  }
  rows[count++] = row;
}

#define ON_DEVICE(r)                                                                          \
  .start_ns = r->start, .end_ns = r->end, .device = r->deviceId, .stream = r->streamId, \
  .correlation = r->correlationId, .graph = r->graphId

// Newer records only add fields at the end, so the structs of CUDA 12 read those of CUDA 13 too.
static void keep(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const CUpti_ActivityKernel9* r = (const void*)record;
    append((Row){ON_DEVICE(r), .kind = KERNEL, .label = (uintptr_t)r->name, .registers = r->registersPerThread,
                 .shared_bytes = r->staticSharedMemory + r->dynamicSharedMemory,
                 .grid = {r->gridX, r->gridY, r->gridZ}, .block = {r->blockX, r->blockY, r->blockZ}});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const CUpti_ActivityMemcpy5* r = (const void*)record;
    int pageable = r->srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE || r->dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    append((Row){ON_DEVICE(r), .kind = COPY, .label = r->copyKind | pageable * PAGEABLE, .nbytes = r->bytes});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY2) {
    const CUpti_ActivityMemcpyPtoP4* r = (const void*)record;
    append((Row){ON_DEVICE(r), .kind = COPY, .label = r->copyKind, .nbytes = r->bytes});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const CUpti_ActivityMemset4* r = (const void*)record;
    append((Row){ON_DEVICE(r), .kind = MEMSET, .nbytes = r->bytes});
  } else if (record->kind == CUPTI_ACTIVITY_KIND_DRIVER || record->kind == CUPTI_ACTIVITY_KIND_RUNTIME) {
    const CUpti_ActivityAPI* r = (const void*)record;
    uint64_t domain = r->kind == CUPTI_ACTIVITY_KIND_DRIVER ? CUPTI_CB_DOMAIN_DRIVER_API : CUPTI_CB_DOMAIN_RUNTIME_API;
    append((Row){.start_ns = r->start, .end_ns = r->end, .kind = CALL, .label = domain << 32 | r->cbid,
                 .correlation = r->correlationId, .thread = r->threadId});
  }
}

static uint8_t** slot_of(const uint8_t* buffer) {
  for (int i = 0; i < MAX_BUFFERS; i++)
    if (lent[i] == buffer) return &lent[i];
  return NULL;
}

void kg_buffer_requested(uint8_t** buffer, size_t* size, size_t* max_records) {
  pthread_mutex_lock(&lock);
  uint8_t** slot = slot_of(NULL);
  // Declining makes CUPTI drop records, and count them.
  *buffer = slot ? (*slot = aligned_alloc(8, BUFFER_BYTES)) : NULL;
  *size = *buffer ? BUFFER_BYTES : 0;
  *max_records = 0;
  pthread_mutex_unlock(&lock);
}

void kg_buffer_completed(CUcontext context, uint32_t stream, uint8_t* buffer, size_t size, size_t used) {
  pthread_mutex_lock(&lock);
  // A buffer that an earlier client lent is not ours to read or free.
  uint8_t** slot = buffer ? slot_of(buffer) : NULL;
  if (slot) {
    CUpti_Activity* record = NULL;
    while (used && next_record(buffer, used, &record) == CUPTI_SUCCESS) keep(record);
    free(buffer);
    *slot = NULL;
    recalled[slot - lent] = 0;
  }
  pthread_mutex_unlock(&lock);
}

// Hands over the rows so far, for kg_free. `counts` gets the number of rows, and of records that did not fit.
Row* kg_take(size_t counts[2]) {
  pthread_mutex_lock(&lock);
  Row* taken = rows;
  counts[0] = count;
  counts[1] = dropped;
  rows = NULL;
  count = capacity = dropped = 0;
  pthread_mutex_unlock(&lock);
  return taken;
}

void kg_free(Row* taken) { free(taken); }

// Before a flush: notes which buffers it must bring back. Other threads may borrow more while it runs.
void kg_recall_lent(void) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < MAX_BUFFERS; i++) recalled[i] = lent[i] != NULL;
  pthread_mutex_unlock(&lock);
}

// After a forced flush, a recalled buffer that is still out has gone to another client.
// Forgets such buffers, and counts them.
int kg_forget_lent(void) {
  pthread_mutex_lock(&lock);
  int missing = 0;
  for (int i = 0; i < MAX_BUFFERS; i++) {
    if (!recalled[i]) continue;
    missing++;
    lent[i] = NULL;
    recalled[i] = 0;
  }
  pthread_mutex_unlock(&lock);
  return missing;
}
