// Drives the Range Profiler from launch callbacks, in one of two ways. A stream keeps a one-pass profiler running over
// any number of launches, by emptying its buffer between two of them. A window runs one pass over some launches only.
// The profiler's calls arrive from range_stream.py already filled in, since CUPTI's header for some of them is C++.
#include <cupti.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { NO_RANGE = -2, GRAPH_RANGE = -1 };  // any other label is a zone's
enum { KERNEL_LAUNCH, GRAPH_LAUNCH, BEGIN_CAPTURE, END_CAPTURE };
enum { MAX_RANGES = 4096 };
enum { BATCH_ENTRY, MARK_ENTRY, VALUES_ENTRY };

struct step {
  int (*call)(void*);
  void* params;
};

struct setup {
  struct step start, stop, push, pop, decode, tally, evaluate, clear, configure;
  size_t *total, *dropped, *range_index;
  const char** range_name;
  double* values;
  void* context;
  int (*push_context)(void*);
  int (*pop_context)(void**);
  size_t metrics, batch_ranges, automatic, max_log_bytes;
};

// The log is rows of 8-byte words. A batch's marks and values come before the row that ends it.
//   MARK_ENTRY:   label, start_ns, end_ns, correlation id
//   VALUES_ENTRY: one double for each metric
//   BATCH_ENTRY:  start_ns, end_ns, status, dropped ranges
static struct {
  struct setup setup;
  int open, running, failure, pauses, in_flight;
  size_t ranges;
  int64_t batch_start_ns, label, range_start_ns, correlation;
  int64_t* log;
  size_t words, room;
} now;

static struct {
  int open;
  void* context;
  size_t first, last, seen;  // launches, counted from 0
  uint64_t signatures[MAX_RANGES];
} window;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t landed = PTHREAD_COND_INITIALIZER;
static __thread int inside;  // the profiler's own driver calls must not come back in

static const struct { uint32_t id, event; } HOOKS[] = {
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz, KERNEL_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, GRAPH_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch_ptsz, GRAPH_LAUNCH},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, BEGIN_CAPTURE},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2_ptsz, BEGIN_CAPTURE},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCaptureToGraph, BEGIN_CAPTURE},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCaptureToGraph_ptsz, BEGIN_CAPTURE},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture, END_CAPTURE},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamEndCapture_ptsz, END_CAPTURE},
};
enum { HOOK_COUNT = sizeof HOOKS / sizeof *HOOKS };

static int64_t clock_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int run(struct step step) {
  void* popped;
  int pushed = now.setup.push_context(now.setup.context) == 0;
  int status = step.call(step.params);
  if (pushed) now.setup.pop_context(&popped);
  return status;
}

static void append(int64_t entry, const void* words, size_t count) {
  if (now.words + count + 1 > now.room) {
    size_t room = 2 * (now.words + count + 1);
    int64_t* log = realloc(now.log, room * sizeof *log);
    if (!log) {
      now.failure = CUPTI_ERROR_OUT_OF_MEMORY;
      return;
    }
    now.log = log, now.room = room;
  }
  now.log[now.words] = entry;
  memcpy(now.log + now.words + 1, words, count * sizeof *now.log);
  now.words += count + 1;
}

static void begin_batch(void) {
  if (!now.open || now.running || now.failure || now.pauses) return;
  if (now.words * sizeof *now.log > now.setup.max_log_bytes) {
    now.failure = CUPTI_ERROR_MAX_LIMIT_REACHED;
    return;
  }
  now.batch_start_ns = clock_ns();
  now.ranges = 0;
  now.failure = run(now.setup.start);
  now.running = !now.failure;
}

static void end_range(void) {
  if (now.label == NO_RANGE) return;
  run(now.setup.pop);
  int64_t mark[] = {now.label, now.range_start_ns, clock_ns(), now.correlation};
  append(MARK_ENTRY, mark, 4);
  now.label = NO_RANGE;
}

static void end_batch(void) {
  if (!now.running) return;
  const struct setup* s = &now.setup;
  end_range();
  now.running = 0;
  *s->total = *s->dropped = 0;
  int status = run(s->stop);
  if (!status) status = run(s->decode);
  if (!status) status = run(s->tally);
  for (size_t index = 0; !status && index < *s->total; index++) {
    *s->range_index = index;
    if (!(status = s->evaluate.call(s->evaluate.params))) append(VALUES_ENTRY, s->values, s->metrics);
  }
  if (!status) status = run(s->clear);
  if (!status) status = run(s->configure);
  int64_t batch[] = {now.batch_start_ns, clock_ns(), status, (int64_t)*s->dropped};
  append(BATCH_ENTRY, batch, 4);
  if (status) now.failure = status;
}

// Another thread's launch must not fall between two batches. The time-out covers a launch that never returns.
static void wait_for_launches(void) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += 10;
  while (now.in_flight > 0)
    if (pthread_cond_timedwait(&landed, &lock, &deadline)) now.in_flight = 0;
}

static void make_room(void) {
  if (now.running && now.ranges >= now.setup.batch_ranges) wait_for_launches();
  if (now.running && now.ranges >= now.setup.batch_ranges) end_batch();
  begin_batch();
}

static int begin_range(int64_t label, int64_t correlation) {
  if (now.setup.automatic || now.label != NO_RANGE) return 0;
  make_room();
  if (!now.running) return 0;
  // CUPTI adds up ranges of one name.
  static char names[MAX_RANGES][8];
  char* name = names[now.ranges % MAX_RANGES];
  snprintf(name, sizeof *names, "r%d", (int)(now.ranges % MAX_RANGES));
  *now.setup.range_name = name;
  if ((now.failure = run(now.setup.push))) return 0;
  now.label = label, now.correlation = correlation, now.range_start_ns = clock_ns();
  now.ranges++;
  return 1;
}

static void pause_counting(void) {
  now.pauses++;
  wait_for_launches();
  end_batch();
}

static void resume_counting(void) {
  if (now.pauses > 0) now.pauses--;
  begin_batch();
}

static void on_entry(uint32_t event, const CUpti_CallbackData* call) {
  // Decoding synchronises the context, which would spoil a capture; and an automatic range fails on a graph.
  if (event == BEGIN_CAPTURE || (event == GRAPH_LAUNCH && now.setup.automatic)) {
    pause_counting();
  } else if (event == GRAPH_LAUNCH) {
    begin_range(GRAPH_RANGE, call->correlationId);
  } else if (event == KERNEL_LAUNCH && now.setup.automatic) {
    make_room();
    now.ranges++, now.in_flight++;
  }
}

static void on_return(uint32_t event, const CUpti_CallbackData* call) {
  int failed = *(const int*)call->functionReturnValue != 0;
  if (event == END_CAPTURE || (event == BEGIN_CAPTURE && failed) || (event == GRAPH_LAUNCH && now.setup.automatic)) {
    resume_counting();
  } else if (event == GRAPH_LAUNCH) {
    if (now.label == GRAPH_RANGE && now.correlation == call->correlationId) end_range();
  } else if (event == KERNEL_LAUNCH && now.in_flight > 0 && --now.in_flight == 0) {
    pthread_cond_broadcast(&landed);
  }
}

static void close_window(void) {
  if (!now.running) return;
  now.running = 0;
  int status = now.setup.automatic ? 0 : run(now.setup.pop);
  now.failure = run(now.setup.stop);
  if (status) now.failure = status;
}

// A hash of the function, the grid and the block. All the launch calls but the Ex ones begin with these.
static uint64_t signature(CUpti_CallbackId id, const void* params) {
  const cuLaunchKernel_params* plain = params;
  const cuLaunchKernelEx_params* extended = params;
  int is_extended = id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx || id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz;
  if (is_extended && !extended->config) return 0;
  unsigned extents[6];
  memcpy(extents, is_extended ? &extended->config->gridDimX : &plain->gridDimX, sizeof extents);
  uint64_t hash = (uintptr_t)(is_extended ? extended->f : plain->f);
  for (int i = 0; i < 6; i++) hash = hash * 0x100000001b3 + extents[i];
  return hash;
}

static void on_window_call(uint32_t event, CUpti_CallbackId id, const CUpti_CallbackData* call) {
  if (event != KERNEL_LAUNCH && event != GRAPH_LAUNCH) return;
  if (call->callbackSite == CUPTI_API_EXIT) {
    if (window.seen < MAX_RANGES)
      window.signatures[window.seen] = event == KERNEL_LAUNCH ? signature(id, call->functionParams) : 0;
    if (window.seen++ == window.last) close_window();
  } else if (window.seen == window.first && !now.running) {
    now.failure = run(now.setup.start);
    now.running = !now.failure;
    if (now.running && !now.setup.automatic) now.failure = run(now.setup.push);
  }
}

static void enter(void) { inside = 1, pthread_mutex_lock(&lock); }
static void leave(void) { pthread_mutex_unlock(&lock), inside = 0; }

void kg_on_call(void* unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  const CUpti_CallbackData* call = data;
  if (inside || domain != CUPTI_CB_DOMAIN_DRIVER_API) return;
  enter();
  for (int i = 0; i < HOOK_COUNT; i++) {
    if (HOOKS[i].id != id) continue;
    if (window.open && call->context == window.context) on_window_call(HOOKS[i].event, id, call);
    if (now.open && call->context == now.setup.context)
      (call->callbackSite == CUPTI_API_ENTER ? on_entry : on_return)(HOOKS[i].event, call);
  }
  leave();
}

uint32_t kg_hook(int index) { return index < HOOK_COUNT ? HOOKS[index].id : 0; }

int kg_open(const struct setup* setup) {
  enter();
  free(now.log);
  memset(&now, 0, sizeof now);
  now.setup = *setup, now.label = NO_RANGE, now.open = 1;
  begin_batch();
  int failure = now.failure;
  leave();
  return failure;
}

int kg_push(int64_t label) {
  enter();
  int opened = now.open && begin_range(label, 0);
  leave();
  return opened;
}

// For a stream whose launches cannot be watched, and so not counted.
void kg_renew(int64_t older_than_ns) {
  enter();
  if (now.running && clock_ns() - now.batch_start_ns > older_than_ns) end_batch();
  begin_batch();
  leave();
}

void kg_pop(int64_t label) {
  enter();
  if (now.open && now.label == label) end_range();
  leave();
}

int kg_close(const int64_t** log, size_t* words) {
  enter();
  wait_for_launches();
  end_batch();
  now.open = 0;
  *log = now.log, *words = now.words;
  int failure = now.failure;
  leave();
  return failure;
}

// Without a setup, launches are only listed.
void kg_open_window(void* context, const struct setup* setup, size_t first, size_t last) {
  enter();
  if (setup) now.setup = *setup;
  now.running = now.failure = 0;
  window.open = 1, window.context = context, window.seen = 0;
  window.first = setup ? first : SIZE_MAX, window.last = last;
  leave();
}

int kg_close_window(const uint64_t** signatures, size_t* count) {
  enter();
  close_window();
  window.open = 0;
  *signatures = window.signatures, *count = window.seen < MAX_RANGES ? window.seen : MAX_RANGES;
  int failure = now.failure;
  leave();
  return failure;
}
