/* Contexts for the recording driver, which has none. Link it into a library to come before that.
 *
 * Contexts 1 to 4 are the primary ones of devices 0 to 3. Stream 100 + c is in context c. Bits 44
 * to 47 of an address give its context, or if bit 48 is set, the device whose pool it is from. An
 * address with none of these bits is in host memory.
 */
#include <cuda.h>
#include <stdint.h>

enum { FIRST_STREAM = 100 };
static struct {
  int id, device, references; /* the id is 0 while it is not alive */
} contexts[16];
static int last_id, is_initialised, launched_in, planned_for, events, event_ids[64];
static _Thread_local int stack[8], depth;

static int number(const void* handle) { return (int)(intptr_t)handle; }
static int current(void) { return depth ? stack[depth - 1] : 0; }

static CUresult check(int context) {
  if (!is_initialised) return CUDA_ERROR_NOT_INITIALIZED;
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  return contexts[context].id ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

static int context_of(CUstream stream) { return number(stream) > FIRST_STREAM ? number(stream) - FIRST_STREAM : current(); }

void create_context(int context, int device) {
  is_initialised = 1;
  contexts[context].id = ++last_id;
  contexts[context].device = device;
}
void destroy_context(int context) { contexts[context].id = 0; }
int is_alive(int context) { return contexts[context].id != 0; }
int references(int context) { return contexts[context].references; }
int stack_depth(void) { return depth; }
int event_count(void) { return events; }
int last_launch_context(void) { return launched_in; }
int last_described_device(void) { return planned_for; }

CUresult cuInit(unsigned flags) { return is_initialised = 1, flags; }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = is_alive(1 + device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* to, CUdevice device) {
  if (!is_alive(1 + device)) create_context(1 + device, device);
  ++contexts[1 + device].references;
  return *to = (CUcontext)(1L + device), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  if (!--contexts[1 + device].references) destroy_context(1 + device);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return stack[depth++] = number(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* to) { return *to = (CUcontext)(intptr_t)stack[--depth], CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* to) { return *to = (CUcontext)(intptr_t)current(), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* to) { return *to = contexts[current()].device, check(current()); }
CUresult cuCtxGetId(CUcontext context, unsigned long long* to) { return *to = contexts[number(context)].id, check(number(context)); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* to) {
  return *to = (CUcontext)(intptr_t)context_of(stream), check(context_of(stream));
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return planned_for = device, name[0] = 0, size > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* keys, void** to, CUdeviceptr address) {
  const int is_pooled = address >> 48 & 1, place = address >> 44 & 15;
  for (unsigned i = 0; i < count; ++i) {
    if (keys[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *(unsigned*)to[i] = is_pooled || place ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    if (keys[i] == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext*)to[i] = (CUcontext)(intptr_t)(is_pooled ? 0 : place);
    if (keys[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int*)to[i] = is_pooled ? place : contexts[place].device;
  }
  return is_initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

/* An event belongs to one life of one context. */
CUresult cuEventCreate(CUevent* to, __attribute__((unused)) unsigned flags) {
  event_ids[++events] = contexts[current()].id;
  return *to = (CUevent)(intptr_t)events, check(current());
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return event_ids[number(event)] == contexts[context_of(stream)].id ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

/* A variable's address is that in the current context, so the launch must be there too. */
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, __attribute__((unused)) CUfunction function,
                          __attribute__((unused)) void** parameters, __attribute__((unused)) void** extra) {
  launched_in = context_of(config->hStream);
  return launched_in == current() ? check(launched_in) : CUDA_ERROR_INVALID_HANDLE;
}
