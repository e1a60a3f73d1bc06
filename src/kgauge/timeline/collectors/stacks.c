// Python stacks, read from the interpreter's own frames. A thread's frames stand still while it runs C, so it reads them
// without the GIL. That is what lets this run inside an operator, and inside a CUDA call.
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#define FIRST_LOCAL(f) (PyStackRef_IsNull((f)->localsplus[0]) ? NULL : PyStackRef_AsPyObjectBorrow((f)->localsplus[0]))
#else
#include <internal/pycore_frame.h>
#define FIRST_LOCAL(f) (f)->localsplus[0]
#endif
#if PY_VERSION_HEX >= 0x030D0000
#define TOP_FRAME(state) (state)->current_frame
#define CODE(f) _PyFrame_GetCode(f)
#define INSTRUCTION(f) (f)->instr_ptr
#else
#define TOP_FRAME(state) (state)->cframe->current_frame
#define CODE(f) (f)->f_code
#define INSTRUCTION(f) (f)->prev_instr
#endif
#if PY_VERSION_HEX >= 0x030E0000
#define IS_SHIM(f) ((f)->owner >= FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030C0000
#define IS_SHIM(f) ((f)->owner == FRAME_OWNED_BY_CSTACK)
#else
#define IS_SHIM(f) 0
#endif
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>

enum { MAX_DEPTH = 256, MAX_NESTING = 4, MAX_ITEMS = 1 << 22, QUIET_US = 500, NONE = -1 };

// stacks.py has the same layouts.
typedef struct { wchar_t *file, *function; int64_t line; } Line;
typedef struct { int64_t caller, line; PyObject* module; char *type, *attribute; } Node;
typedef struct { int64_t at_ns, thread, node, sampled; } Mark;

typedef struct { char* items; size_t count, capacity; } Vector;
typedef struct { uint64_t key; int64_t value; } Slot;
typedef struct { PyCodeObject* code; const void* instruction; PyObject* module; } Frame;
// A thread's last stack, from the outermost frame in. The next one mostly differs in a frame or two.
typedef struct { long trace; int depth, may_take_gil; Frame frames[MAX_DEPTH]; int64_t nodes[MAX_DEPTH]; } Walk;
// The Python frame that called the operator which a thread is in.
typedef struct { void* frame; int64_t node; } Caller;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Vector lines, nodes, marks;
static Slot* slots;
static size_t slot_count, slots_used;
static PyCodeObject* module_call;  // of the function whose first argument is a running module
static atomic_int recording;
static atomic_long events, last_thread;
static long trace, first_thread, events_when_quiet;
static __thread Caller caller = {NULL, NONE};
static __thread long own_id;
static __thread Walk last_walk;

static long thread_id(void) { return own_id ? own_id : (own_id = syscall(SYS_gettid)); }

static uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
  return hash ^ hash >> 29;
}

static int64_t push(Vector* vector, const void* item, size_t size) {
  if (vector->count == vector->capacity) {
    size_t wanted = vector->capacity ? 2 * vector->capacity : 1024;
    char* grown = wanted <= MAX_ITEMS ? realloc(vector->items, wanted * size) : NULL;
    if (!grown) return NONE;
    vector->items = grown;
    vector->capacity = wanted;
  }
  memcpy(vector->items + vector->count * size, item, size);
  return vector->count++;
}

static Slot* slot_of(uint64_t key) {
  size_t at = key >> 1 & (slot_count - 1);
  while (slots[at].key && slots[at].key != (key | 1)) at = (at + 1) & (slot_count - 1);
  return &slots[at];
}

static int64_t find(uint64_t key) {
  Slot* slot = slots ? slot_of(key) : NULL;
  return slot && slot->key ? slot->value : NONE;
}

static int64_t remember(uint64_t key, int64_t value) {
  if (value == NONE) return NONE;
  if (2 * slots_used >= slot_count) {
    size_t old_count = slot_count, wanted = old_count ? 4 * old_count : 1 << 14;
    Slot *old = slots, *grown = calloc(wanted, sizeof(Slot));
    if (!grown) return value;
    slots = grown;
    slot_count = wanted;
    for (size_t i = 0; i < old_count; i++)
      if (old[i].key) *slot_of(old[i].key) = old[i];
    free(old);
  }
  *slot_of(key) = (Slot){key | 1, value};
  slots_used++;
  return value;
}

static wchar_t* copy_text(PyObject* text) {
  wchar_t* copy = calloc(PyUnicode_GET_LENGTH(text) + 1, sizeof(wchar_t));
  for (Py_ssize_t i = 0; copy && i < PyUnicode_GET_LENGTH(text); i++) copy[i] = PyUnicode_READ_CHAR(text, i);
  return copy;
}

// A freed code object's address is used again, so the key holds more than that.
static uint64_t line_key(const Frame* frame) {
  uint64_t key = mix(mix(1, (uintptr_t)frame->code), (uintptr_t)frame->code->co_filename);
  return mix(mix(key, frame->code->co_firstlineno), (uintptr_t)frame->instruction);
}

static uint64_t frame_key(int64_t outer, int may_take_gil, const Frame* frame) {
  uint64_t key = mix(line_key(frame), 2 * (outer + 2) + may_take_gil);
  return frame->module ? mix(mix(key, (uintptr_t)frame->module), (uintptr_t)Py_TYPE(frame->module)) : key;
}

// Writes the path from `parent` to `wanted`, if it is `depth` steps long. It needs the GIL, and runs no Python.
static int find_child(PyObject* parent, PyObject* wanted, int depth, char* path, size_t room) {
  PyObject* attributes = PyObject_GenericGetDict(parent, NULL);
  PyObject *children = attributes ? PyDict_GetItemString(attributes, "_modules") : NULL, *name, *child;
  int found = 0;
  for (Py_ssize_t at = 0; !found && children && PyDict_Check(children) && PyDict_Next(children, &at, &name, &child);) {
    if (depth == 1 ? child != wanted : child == Py_None) continue;
    const char* text = PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : NULL;
    size_t used = text ? snprintf(path, room, depth == 1 ? "%s" : "%s.", text) : room;
    found = used < room && (depth == 1 || find_child(child, wanted, depth - 1, path + used, room - used));
  }
  Py_XDECREF(attributes);
  PyErr_Clear();
  return found;
}

static char* attribute_of(PyObject* parent, PyObject* module) {
  char path[512];
  int found = 0;
  PyObject *type, *error, *traceback;
  PyGILState_STATE held = PyGILState_Ensure();
  PyErr_Fetch(&type, &error, &traceback);
  for (int depth = 1; !found && depth <= MAX_NESTING; depth++) found = find_child(parent, module, depth, path, sizeof path);
  PyErr_Restore(type, error, traceback);
  PyGILState_Release(held);
  return found ? strdup(path) : NULL;
}

// `lock` is held on entry and on return, but never while waiting for the GIL.
static int64_t add_node(uint64_t key, int64_t outer, const Frame* frame, PyObject* parent) {
  Node node = {outer, find(line_key(frame)), frame->module};
  if (node.line == NONE) {
    PyCodeObject* code = frame->code;
    int offset = (const char*)frame->instruction - (const char*)_PyCode_CODE(code);
    Line line = {copy_text(code->co_filename), copy_text(code->co_qualname), PyCode_Addr2Line(code, offset)};
    if (line.line <= 0) line.line = code->co_firstlineno;
    node.line = remember(line_key(frame), push(&lines, &line, sizeof line));
  }
  if (frame->module && parent) {
    pthread_mutex_unlock(&lock);
    node.attribute = attribute_of(parent, frame->module);
    pthread_mutex_lock(&lock);
  }
  if (node.line == NONE || !recording) return NONE;
  if (frame->module) node.type = strdup(Py_TYPE(frame->module)->tp_name);
  return remember(key, push(&nodes, &node, sizeof node));
}

// Stacks are a tree, and this gives the node of the innermost frame. Only naming a new module takes the GIL.
static int64_t node_of(_PyInterpreterFrame* top, int may_take_gil) {
  Frame room[MAX_DEPTH], *frames = room + MAX_DEPTH;
  for (_PyInterpreterFrame* f = top; f && frames > room; f = f->previous) {
    if (IS_SHIM(f)) continue;
    PyObject* module = CODE(f) == module_call ? FIRST_LOCAL(f) : NULL;
    if (module && PyCell_Check(module)) module = PyCell_GET(module);
    *--frames = (Frame){CODE(f), INSTRUCTION(f), module};
  }
  Walk* last = &last_walk;
  int depth = room + MAX_DEPTH - frames, at = 0;
  int reusable = last->trace == trace && last->may_take_gil == may_take_gil ? Py_MIN(last->depth, depth - 1) : 0;
  PyObject* parent = NULL;
  for (; at < reusable && !memcmp(&frames[at], &last->frames[at], sizeof(Frame)); at++)
    if (frames[at].module) parent = frames[at].module;
  int64_t node = at ? last->nodes[at - 1] : NONE;
  pthread_mutex_lock(&lock);
  for (; recording && at < depth; at++) {
    uint64_t key = frame_key(node, may_take_gil, &frames[at]);
    int64_t known = find(key);
    node = known != NONE ? known : add_node(key, node, &frames[at], may_take_gil ? parent : NULL);
    if (node == NONE) break;
    last->frames[at] = frames[at], last->nodes[at] = node;
    if (frames[at].module) parent = frames[at].module;
  }
  last->trace = trace, last->depth = at, last->may_take_gil = may_take_gil;
  pthread_mutex_unlock(&lock);
  return at == depth ? node : NONE;
}

static _PyInterpreterFrame* own_frame(void) {
  PyThreadState* state = PyGILState_GetThisThreadState();
  return state ? TOP_FRAME(state) : NULL;
}

static void add_mark(Mark mark) {
  pthread_mutex_lock(&lock);
  if (recording && mark.node != NONE) push(&marks, &mark, sizeof mark);
  pthread_mutex_unlock(&lock);
}

// The calling thread's stack.
int64_t kg_here(void) {
  _PyInterpreterFrame* frame = own_frame();
  if (!recording) return NONE;
  events++;
  if (frame == caller.frame) return caller.node;
  last_thread = thread_id();
  return node_of(frame, 1);
}

// An operator begins. Those inside it share its stack, unless Python runs in between. `outer` is for kg_leave.
int64_t kg_enter(Caller* outer) {
  *outer = caller;
  caller = (Caller){own_frame(), kg_here()};
  return caller.node;
}

void kg_leave(const Caller* outer) { caller = *outer; }

// A CUDA call begins or ends. CUPTI may hold its locks, so this must not wait for the GIL.
void kg_mark(int64_t now_ns) {
  _PyInterpreterFrame* frame = recording ? own_frame() : NULL;
  if (!frame || frame == caller.frame) return;
  events++;
  last_thread = thread_id();
  add_mark((Mark){now_ns, thread_id(), node_of(frame, 0), 0});
}

// Waits, without the GIL, until the program has gone a while with no operator and no CUDA call. 0 at the trace's end.
int kg_await_quiet(void) {
  do {
    events_when_quiet = events;
    usleep(QUIET_US);
  } while (recording && events != events_when_quiet);
  return recording;
}

// With the GIL, which holds the other threads' frames still: notes where the program is, if it is still quiet.
void kg_sample(int64_t now_ns) {
  if (events != events_when_quiet) return;
  for (PyThreadState* t = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); t; t = PyThreadState_Next(t)) {
    long id = t->native_thread_id;
    if (id == first_thread || id == last_thread) add_mark((Mark){now_ns, id, node_of(TOP_FRAME(t), 1), 1});
  }
}

void kg_set_module_call(PyCodeObject* code) { module_call = code; }

static void stop_in_child(void) {
  recording = 0;
  own_id = 0;
  pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void at_load(void) { pthread_atfork(NULL, NULL, stop_in_child); }

void kg_start(void) {
  first_thread = thread_id();
  trace++;
  recording = 1;
}

// What was recorded stays in `found` until kg_clear.
void kg_stop(Vector found[3]) {
  pthread_mutex_lock(&lock);
  recording = 0;
  found[0] = lines, found[1] = nodes, found[2] = marks;
  pthread_mutex_unlock(&lock);
}

void kg_clear(void) {
  pthread_mutex_lock(&lock);
  for (Line* line = (Line*)lines.items; lines.count--; line++) free(line->file), free(line->function);
  for (Node* node = (Node*)nodes.items; nodes.count--; node++) free(node->type), free(node->attribute);
  free(lines.items), free(nodes.items), free(marks.items), free(slots);
  lines = nodes = marks = (Vector){0};
  slots = NULL;
  slot_count = slots_used = 0;
  pthread_mutex_unlock(&lock);
}
