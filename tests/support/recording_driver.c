/* A stand-in for libcuda that runs nothing, and writes down what it is asked to do. */
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

static char book[1 << 16], card[256], symbols[256][512];
static int driver_version = 99000, used, attributes[256], sizes[256][64], capturing;
static CUdeviceptr next = 1ULL << 60;
#define NOTE(...) (used += snprintf(book + used, sizeof book - used, __VA_ARGS__), CUDA_SUCCESS)

static intptr_t number(const char* symbol) {
  int n = 1;
  while (symbols[n][0] && strcmp(symbols[n], symbol)) ++n;
  return strcpy(symbols[n], symbol), n;
}

const char* take_notes(void) { return book[used] = 0, used = 0, book; }
void set_name(const char* name) { strcpy(card, name); }
void set_attribute(int key, int value) { attributes[key] = value; }
void set_size(const char* symbol, int index, int size) { sizes[number(symbol)][index] = size; }
void set_driver_version(int value) { driver_version = value; }
void set_capturing(int value) { capturing = value; }

CUresult cuInit(unsigned flags) { return 0; }
CUresult cuDriverGetVersion(int* to) { return *to = driver_version, 0; }
CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "refused", 0; }
CUresult cuGetErrorName(CUresult error, const char** text) { return *text = "REFUSED", 0; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, 0; }
CUresult cuDeviceGetName(char* name, int size, CUdevice device) { return strcpy(name, card), 0; }
CUresult cuDeviceGetAttribute(int* to, CUdevice_attribute key, CUdevice d) { return *to = attributes[key], 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* to, CUdevice d) { return *to = (CUcontext)(1L + d), 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice d) { return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned* flags, int* is_active) { return *is_active = 1, 0; }
CUresult cuPointerGetAttributes(unsigned n, CUpointer_attribute* keys, void** to, CUdeviceptr at) { return 0; }
CUresult cuStreamGetCtx(CUstream s, CUcontext* to) { return *to = (CUcontext)1, 0; }
CUresult cuCtxGetId(CUcontext context, unsigned long long* to) { return *to = 1, 0; }
CUresult cuCtxGetCurrent(CUcontext* to) { return *to = (CUcontext)1, 0; }
CUresult cuCtxGetDevice(CUdevice* to) { return *to = attributes[0], 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return 0; }
CUresult cuCtxPopCurrent(CUcontext* to) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return 0; }
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus* to) { return *to = capturing, 0; }
/* `capturing` is also the capture's id. A graph has one user object, which `end_graph` destroys. */
CUresult cuStreamGetCaptureInfo_v2(CUstream s, int* status, uint64_t* id, CUgraph* graph, void* a, void* b) {
  return *status = !!capturing, *id = capturing, *graph = (CUgraph)(intptr_t)capturing, 0;
}
static CUhostFn destructor;
static void* owned[16];
CUresult cuUserObjectCreate(CUuserObject* to, void* pointer, CUhostFn destroy, unsigned n, unsigned f) {
  return destructor = destroy, *to = pointer, 0;
}
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned n, unsigned f) {
  return owned[(intptr_t)graph] = object, 0;
}
void end_graph(int id) { destructor(owned[id]); }
CUresult cuStreamCreate(CUstream* to, unsigned flags) { return *to = (CUstream)99, 0; }
CUresult cuStreamDestroy(CUstream s) { return 0; }
CUresult cuStreamGetId(CUstream s, unsigned long long* to) { return *to = (uintptr_t)s, 0; }
CUresult cuStreamSynchronize(CUstream s) { return NOTE("synchronize %ld\n", (long)s); }
CUresult cuEventCreate(CUevent* to, unsigned flags) { return *to = (CUevent)1, 0; }
CUresult cuEventRecord(CUevent event, CUstream s) { return NOTE("record %ld\n", (long)s); }
CUresult cuStreamWaitEvent(CUstream s, CUevent event, unsigned f) { return NOTE("wait %ld\n", (long)s); }

/* An image is known by whether it is a cubin, and by a sum of its start. */
static intptr_t identity(const unsigned char* image) {
  intptr_t sum = 0;
  for (int i = 0; i < 512; ++i) sum = (31 * sum + image[i]) % 1000003;
  return 2 * sum + (image[0] == 0x7F);
}
CUresult cuModuleLoadData(CUmodule* to, const void* image) { return *to = (CUmodule)identity(image), 0; }
CUresult cuLibraryLoadData(CUlibrary* to, const void* image, CUjit_option* a, void** b, unsigned c,
                           CUlibraryOption* d, void** e, unsigned f) {
  return cuModuleLoadData((CUmodule*)to, image);
}
CUresult cuModuleGetFunction(CUfunction* to, CUmodule m, const char* symbol) {
  return *to = (CUfunction)((intptr_t)m << 8 | number(symbol)), 0;
}
CUresult cuLibraryGetKernel(CUkernel* to, CUlibrary l, const char* symbol) {
  return cuModuleGetFunction((CUfunction*)to, (CUmodule)l, symbol);
}
CUresult cuModuleGetGlobal(CUdeviceptr* to, size_t* size, CUmodule m, const char* symbol) {
  return *to = number(symbol) << 16, 0;
}
CUresult cuLibraryGetGlobal(CUdeviceptr* to, size_t* size, CUlibrary l, const char* symbol) {
  return cuModuleGetGlobal(to, size, 0, symbol);
}
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute key, int value) {
  return key == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT ? NOTE("carveout %d\n", value) : 0;
}
CUresult cuKernelSetAttribute(CUfunction_attribute key, int value, CUkernel k, CUdevice d) {
  return cuFuncSetAttribute(NULL, key, value);
}

CUresult cuMemAllocAsync(CUdeviceptr* to, size_t size, CUstream s) {
  return *to = next, next += size, NOTE("allocate %ld %llu %zu\n", (long)s, *to, size);
}
CUresult cuMemFreeAsync(CUdeviceptr at, CUstream s) { return NOTE("free %ld %llu\n", (long)s, at); }
CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char value, size_t n, CUstream s) {
  return NOTE("fill %ld %llu %u %zu\n", (long)s, at, value, n);
}
CUresult cuMemsetD32Async(CUdeviceptr at, unsigned value, size_t n, CUstream s) {
  return NOTE("fill32 %ld %llu %u %zu\n", (long)s, at, value, n);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) {
  return NOTE("copy %ld %llu %llu %zu\n", (long)s, to, from, n);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* at,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2,
                                CUtensorMapFloatOOBfill fill) {
  uint64_t words[16] = {(uintptr_t)at >> 60 ? 0 : (uintptr_t)at, type, rank, interleave, swizzle, l2, fill};
  for (unsigned axis = 0; axis < rank && axis < 3; ++axis) {
    words[7 + 3 * axis] = shape[axis], words[8 + 3 * axis] = box[axis] * steps[axis];
    words[9 + 3 * axis] = axis + 1 < rank ? strides[axis] : 0;
  }
  return memcpy(map, words, sizeof words), (uintptr_t)map % 64;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** parameters, void** extra) {
  const int n = (intptr_t)f & 255;
  NOTE("launch %ld %s %s:%ld %u,%u,%u %u,%u,%u %u ", (long)c->hStream, symbols[n],
       (long)f & 256 ? "cubin" : "ptx", (long)f >> 9, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
       c->blockDimY, c->blockDimZ, c->sharedMemBytes);
  for (unsigned i = 0; i < c->numAttrs; ++i) {
    const unsigned* value = (const unsigned*)&c->attrs[i].value;
    NOTE("%d=%u,%u,%u;", c->attrs[i].id, value[0], value[1], value[2]);
  }
  for (int i = 0; sizes[n][i]; ++i)
    for (int at = 0; at < sizes[n][i]; ++at) NOTE(at ? "%02x" : " %02x", ((unsigned char*)parameters[i])[at]);
  return NOTE("\n");
}
