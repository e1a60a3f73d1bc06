// What a profile needs from CUPTI's callbacks: each sampled cubin, each launch's shape, and for the launches that are
// asked for, their parameters and a copy of the memory that these point into, as it is just before the kernel runs.
#include <cupti.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LAUNCHES = 1024, MAX_COPIES = 512, MAX_PARAMETER_BYTES = 32768 };
enum { NOT_ASKED, COPIED, COOPERATIVE, NO_ROOM, UNREADABLE };
// Smaller allocations share a block, and another process can map a block only once.
static const size_t COPY_GRAIN = 2 << 20;

// capture.py has the same layouts.
typedef struct Cubin {
  struct Cubin* next;
  size_t module, size;
  char* bytes;
} Cubin;

typedef struct {
  uint64_t source, size, address;
} Copy;

typedef struct {
  uint32_t correlation, cluster[3], dynamic_shared_bytes, local_bytes, outcome, parameter_count, copy_count;
  char* symbol;
  char* parameters;
  uint32_t (*spans)[2];  // each parameter's offset and size
  Copy* copies;
} Launch;

// Passed in, so that this file links to nothing.
static struct Driver {
  CUresult (*function_attribute)(int*, CUfunction_attribute, CUfunction);
  CUresult (*function_of)(CUfunction*, CUkernel);
  CUresult (*parameter)(CUfunction, size_t, size_t*, size_t*);
  CUresult (*mapping_of)(CUdeviceptr*, size_t*, CUdeviceptr);
  CUresult (*pointer_attribute)(void*, CUpointer_attribute, CUdeviceptr);
  CUresult (*allocate)(CUdeviceptr*, size_t);
  CUresult (*copy)(CUdeviceptr, CUdeviceptr, size_t);
  CUresult (*release)(CUdeviceptr);
  CUresult (*synchronize)(void);
} cu;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Cubin* cubins;
static Launch launches[MAX_LAUNCHES];
static size_t count, room;
static void* context;
static char asked[MAX_LAUNCHES];

static void keep_cubin(const CUpti_ModuleResourceData* module) {
  for (Cubin* known = cubins; known; known = known->next)
    if (known->module == module->moduleId) return;
  Cubin* cubin = module->pCubin ? malloc(sizeof *cubin + module->cubinSize) : NULL;
  if (!cubin) return;
  *cubin = (Cubin){cubins, module->moduleId, module->cubinSize, memcpy(cubin + 1, module->pCubin, module->cubinSize)};
  cubins = cubin;
}

// An allocator that maps memory piece by piece, as torch's expandable segments do, spreads an array over several.
static int extent_of(CUdeviceptr pointer, CUdeviceptr* base, size_t* size) {
  CUdeviceptr reserved = 0, next;
  size_t reserved_size = 0, more;
  if (cu.mapping_of(base, size, pointer)) return 0;
  cu.pointer_attribute(&reserved, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, pointer);
  cu.pointer_attribute(&reserved_size, CU_POINTER_ATTRIBUTE_RANGE_SIZE, pointer);
  while (*base + *size < reserved + reserved_size && !cu.mapping_of(&next, &more, *base + *size)) *size += more;
  return 1;
}

static int copy_memory(Launch* launch, size_t parameter_bytes) {
  for (size_t at = 0; at + sizeof(CUdeviceptr) <= parameter_bytes; at += sizeof(CUdeviceptr)) {
    CUdeviceptr pointer = *(CUdeviceptr*)(launch->parameters + at), base, address;
    size_t size, known = 0;
    while (known < launch->copy_count && pointer - launch->copies[known].source >= launch->copies[known].size) known++;
    if (known < launch->copy_count || !extent_of(pointer, &base, &size)) continue;
    size_t rounded = (size + COPY_GRAIN - 1) / COPY_GRAIN * COPY_GRAIN;
    if (launch->copy_count == MAX_COPIES || rounded > room || cu.allocate(&address, rounded)) return NO_ROOM;
    room -= rounded;
    launch->copies[launch->copy_count++] = (Copy){base, size, address};
    if (cu.copy(address, base, size)) return UNREADABLE;
  }
  return COPIED;
}

static int copy_arguments(Launch* launch, CUfunction function, void** each, void** extra) {
  const char* packed = NULL;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2)
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) packed = extra[1];
  launch->parameters = calloc(MAX_PARAMETER_BYTES, 1);
  launch->spans = calloc(MAX_PARAMETER_BYTES, sizeof *launch->spans);
  launch->copies = calloc(MAX_COPIES, sizeof(Copy));
  if (!launch->parameters || !launch->spans || !launch->copies) return NO_ROOM;
  size_t offset, size, end = 0;
  for (uint32_t n = 0; !cu.parameter(function, n, &offset, &size); launch->parameter_count = ++n) {
    if ((end = offset + size) > MAX_PARAMETER_BYTES || !(each || packed)) return UNREADABLE;
    memcpy(launch->parameters + offset, each ? each[n] : packed + offset, size);
    launch->spans[n][0] = offset, launch->spans[n][1] = size;
  }
  if (cu.synchronize()) return UNREADABLE;
  int outcome = copy_memory(launch, end);
  return cu.synchronize() ? UNREADABLE : outcome;
}

static void keep_launch(CUpti_CallbackId id, const CUpti_CallbackData* call) {
  int extended = id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx || id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz;
  int cooperative = id == CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel ||
                    id == CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz;
  const cuLaunchKernel_params* plain = call->functionParams;  // a cooperative launch's are these, less the last
  const cuLaunchKernelEx_params* with = call->functionParams;
  if (count == MAX_LAUNCHES || (extended && !with->config)) return;
  Launch* launch = &launches[count];
  *launch = (Launch){call->correlationId, .symbol = strdup(call->symbolName ? call->symbolName : "")};
  launch->dynamic_shared_bytes = extended ? with->config->sharedMemBytes : plain->sharedMemBytes;
  for (unsigned n = 0; extended && n < with->config->numAttrs; n++) {
    const CUlaunchAttribute* given = &with->config->attrs[n];
    if (given->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) memcpy(launch->cluster, &given->value, sizeof launch->cluster);
    if (given->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cooperative |= given->value.cooperative;
  }
  // The runtime passes a CUkernel in the place of a CUfunction.
  CUfunction function = extended ? with->f : plain->f;
  int* local_bytes = (int*)&launch->local_bytes;
  int unknown = cu.function_attribute(local_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function) &&
                (cu.function_of(&function, (CUkernel)function) ||
                 cu.function_attribute(local_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function));
  if (!asked[count++]) return;
  if (unknown || cooperative) launch->outcome = unknown ? UNREADABLE : COOPERATIVE;
  else if (extended) launch->outcome = copy_arguments(launch, function, with->kernelParams, with->extra);
  else launch->outcome = copy_arguments(launch, function, plain->kernelParams, plain->extra);
}

void kg_on_event(void* unused, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  static __thread int inside;
  const CUpti_CallbackData* call = data;
  if (inside) return;
  inside = 1, pthread_mutex_lock(&lock);
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) keep_cubin(((const CUpti_ResourceData*)data)->resourceDescriptor);
  else if (call->callbackSite == CUPTI_API_ENTER && context && call->context == context) keep_launch(id, call);
  pthread_mutex_unlock(&lock), inside = 0;
}

uint32_t kg_hook(int index) {
  static const uint32_t HOOKS[] = {
      CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
      CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
      CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz, 0};
  return HOOKS[index];
}

static void forget_launches(void) {
  for (; count; count--) {
    Launch* launch = &launches[count - 1];
    for (uint32_t n = 0; n < launch->copy_count; n++) cu.release(launch->copies[n].address);
    free(launch->symbol), free(launch->parameters), free(launch->spans), free(launch->copies);
  }
}

// Lists the launches in `watched` from now on, in place of the last list. `wanted` has a flag for each.
void kg_begin(const struct Driver* driver, void* watched, const char* wanted, size_t flags, size_t bytes) {
  pthread_mutex_lock(&lock);
  forget_launches();
  cu = *driver, context = watched, room = bytes;
  memset(asked, 0, sizeof asked);
  memcpy(asked, wanted, flags < MAX_LAUNCHES ? flags : MAX_LAUNCHES);
  pthread_mutex_unlock(&lock);
}

size_t kg_end(const Launch** list) {
  pthread_mutex_lock(&lock);
  context = NULL, *list = launches;
  pthread_mutex_unlock(&lock);
  return count;
}

const Cubin* kg_cubins(void) { return cubins; }

void kg_forget(void) {
  pthread_mutex_lock(&lock);
  forget_launches();
  for (Cubin* next; cubins; cubins = next) next = cubins->next, free(cubins);
  pthread_mutex_unlock(&lock);
}
