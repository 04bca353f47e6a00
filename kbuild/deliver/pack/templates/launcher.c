/* Carries out what a planner has planned, as the launcher of the Python package does. */
#include <pthread.h>
#include <stdarg.h>

#define KB_TRY(...)                        \
  do {                                     \
    const CUresult status = (__VA_ARGS__); \
    if (status) return status;             \
  } while (0)
#define KB_DRIVER(function, ...) KB_TRY(kb_checked(#function, function(__VA_ARGS__)))

/* A planner's check. An operation that has failed comes first, since it spoils the test. */
#define KB_CHECK(test, ...)                       \
  do {                                            \
    const int holds = (test);                     \
    if (failure) return kb_refuse("%s", failure); \
    if (!holds) return kb_refuse(__VA_ARGS__);    \
  } while (0)

enum { KB_ALIGNMENT = 256, KB_MOST_DEVICES = 64, KB_SMEM_WITHOUT_OPT_IN = 48 << 10 };

typedef union {
  CUdeviceptr address;
  int64_t integer;
  double real;
} kb_value;

typedef struct {
  char name[256];
  int arch, {{ limits | join(", ") }};
} kb_card;

typedef struct {
  const kb_value* values; /* the function's arguments, in order */
  CUdeviceptr scratch;
  size_t scratch_bytes;
  size_t* scratch_needed; /* not null if only the size of the scratch is asked for */
  CUstream stream;
  CUdevice device;
  kb_card card;
  int needs_ptx;
  int is_planned; /* from then on, a failure is no reason to try another planner */
} kb_call;

typedef struct {
  const void* code[2]; /* the cubin and the PTX */
  CUlibrary loaded[2];
  CUevent idle[KB_MOST_DEVICES]; /* marks the end of the last call that set its variables */
} kb_image;

typedef struct {
  const char* name;
  CUdeviceptr address;
  int64_t bytes;
  int element_bytes, is_scratch, is_cleared;
} kb_buffer;

typedef struct {
  const char* symbol;
  const kb_buffer* buffer; /* what is copied to the variable; if it is null, `data` is written */
  const unsigned char* data;
  size_t bytes;
} kb_symbol;

typedef struct {
  const char* symbol;
  int64_t is_on, static_smem;
  void** parameters;
  int64_t grid[3], block[3], cluster[3], smem, carveout, overlap, cooperative;
} kb_launch;

/* Each of these lists ends with an entry of zeros. */
typedef struct {
  const kb_buffer* buffers;
  const kb_symbol* symbols;
  const kb_launch* launches;
} kb_work;

static _Thread_local char kb_problem[512];
static pthread_mutex_t kb_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t kb_turn = PTHREAD_MUTEX_INITIALIZER;

__attribute__((format(printf, 1, 2))) static CUresult kb_refuse(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(kb_problem, sizeof kb_problem, format, arguments);
  va_end(arguments);
  return CUDA_ERROR_INVALID_VALUE;
}

static CUresult kb_checked(const char* function, CUresult status) {
  if (status) {
    const char* text = NULL;
    cuGetErrorString(status, &text);
    kb_refuse("`%s` %s", function, text ? text : "failed");
  }
  return status;
}

KB_HELPER int64_t kb_alignment(CUdeviceptr address) {
  return INT64_C(1) << __builtin_ctzll(address | KB_ALIGNMENT);
}

static CUresult kb_describe(kb_card* card, CUdevice device) {
  int major, minor, has_clusters;
#define KB_ASK(to, name) KB_DRIVER(cuDeviceGetAttribute, to, CU_DEVICE_ATTRIBUTE_##name, device)
  KB_DRIVER(cuDeviceGetName, card->name, sizeof card->name, device);
  KB_ASK(&card->sms, MULTIPROCESSOR_COUNT);
  KB_ASK(&card->threads_per_sm, MAX_THREADS_PER_MULTIPROCESSOR);
  KB_ASK(&card->blocks_per_sm, MAX_BLOCKS_PER_MULTIPROCESSOR);
  KB_ASK(&card->shared_per_sm, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  KB_ASK(&card->shared_per_block, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  KB_ASK(&card->l2_bytes, L2_CACHE_SIZE);
  KB_ASK(&card->threads_per_block, MAX_THREADS_PER_BLOCK);
  KB_ASK(&card->registers_per_sm, MAX_REGISTERS_PER_MULTIPROCESSOR);
  KB_ASK(&card->warp_size, WARP_SIZE);
  KB_ASK(&has_clusters, CLUSTER_LAUNCH);
  KB_ASK(&major, COMPUTE_CAPABILITY_MAJOR);
  KB_ASK(&minor, COMPUTE_CAPABILITY_MINOR);
  card->max_cluster = has_clusters ? 8 : 1;
  card->arch = 10 * major + minor;
  return CUDA_SUCCESS;
}

static CUresult kb_find_card(kb_call* call) {
  static kb_card cards[KB_MOST_DEVICES];
  KB_DRIVER(cuCtxGetDevice, &call->device);
  if (call->device >= KB_MOST_DEVICES) return kb_refuse("only the first 64 devices can be used");
  pthread_mutex_lock(&kb_mutex);
  kb_card* card = cards + call->device;
  const CUresult status = card->arch ? CUDA_SUCCESS : kb_describe(card, call->device);
  call->card = *card;
  pthread_mutex_unlock(&kb_mutex);
  return status;
}

/* Gives the scratch buffers their addresses, and checks those of the others. */
static CUresult kb_place_buffers(kb_call* call, kb_buffer* buffers) {
  size_t end = 0;
  call->is_planned = 1;
  for (kb_buffer* buffer = buffers; buffer->name; ++buffer) {
    if (buffer->is_scratch) {
      buffer->address = call->scratch + end;
      end += ((size_t)buffer->bytes + KB_ALIGNMENT - 1) / KB_ALIGNMENT * KB_ALIGNMENT;
    } else if (buffer->address % buffer->element_bytes) {
      return kb_refuse("`%s` is off the %d-byte alignment of its elements", buffer->name,
                       buffer->element_bytes);
    } else if (buffer->bytes && !buffer->address && !call->scratch_needed) {
      return kb_refuse("`%s` is null", buffer->name);
    }
  }
  if (call->scratch_needed) {
    *call->scratch_needed = end;
  } else if (end && (end > call->scratch_bytes || !call->scratch)) {
    return kb_refuse("`scratch` is too small: this call needs %zu bytes", end);
  } else if (end && call->scratch % KB_ALIGNMENT) {
    return kb_refuse("`scratch` is not aligned to 256 bytes");
  }
  return CUDA_SUCCESS;
}

KB_HELPER CUresult kb_encode_tensor_map(CUtensorMap* map, const kb_buffer* buffer, int type,
                                        int rank, const int64_t* shape, const int64_t* box,
                                        int64_t swizzle) {
  cuuint64_t sizes[5], strides[5], stride = buffer->element_bytes;
  cuuint32_t sides[5], ones[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; ++axis) { /* the driver lists the contiguous axis first */
    sizes[axis] = shape[rank - 1 - axis];
    sides[axis] = box[rank - 1 - axis];
    stride *= sizes[axis];
    strides[axis] = stride;
  }
  KB_DRIVER(cuTensorMapEncodeTiled, map, (CUtensorMapDataType)type, rank, (void*)buffer->address,
            sizes, strides, sides, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
            (CUtensorMapSwizzle)(swizzle == 128 ? 3 : swizzle / 32),
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUDA_SUCCESS;
}

static CUresult kb_launch_one(const kb_call* call, CUlibrary library, const kb_launch* launch,
                              int is_first) {
  const int64_t *grid = launch->grid, *block = launch->block, *cluster = launch->cluster;
  CUkernel kernel;
  CUlaunchAttribute attributes[4];
  CUlaunchConfig config = {grid[0],  grid[1],      grid[2],      block[0],   block[1],
                           block[2], launch->smem, call->stream, attributes, 0};
  KB_DRIVER(cuLibraryGetKernel, &kernel, library, launch->symbol);
  if (launch->smem + launch->static_smem > KB_SMEM_WITHOUT_OPT_IN)
    KB_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              call->card.shared_per_block - launch->static_smem, kernel, call->device);
#define KB_ADD(name, ...)         \
  attributes[config.numAttrs++] = \
      (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_##name, .value = {__VA_ARGS__}}
  if (cluster[0] * cluster[1] * cluster[2] > 1)
    KB_ADD(CLUSTER_DIMENSION, .clusterDim = {cluster[0], cluster[1], cluster[2]});
  if (launch->cooperative) KB_ADD(COOPERATIVE, .cooperative = 1);
  /* The first launch never overlaps, since the work ahead of it is the caller's. */
  if (launch->overlap && !is_first)
    KB_ADD(PROGRAMMATIC_STREAM_SERIALIZATION, .programmaticStreamSerializationAllowed = 1);
  if (launch->carveout >= 0)
    KB_ADD(PREFERRED_SHARED_MEMORY_CARVEOUT, .sharedMemCarveout = launch->carveout);
  KB_DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, launch->parameters, NULL);
  return CUDA_SUCCESS;
}

/* Bytes go as memsets, since in a graph a copy would read the host's memory at each replay. */
static CUresult kb_set_symbol(const kb_symbol* symbol, CUlibrary library, CUstream stream) {
  CUdeviceptr to;
  KB_DRIVER(cuLibraryGetGlobal, &to, NULL, library, symbol->symbol);
  if (symbol->buffer && symbol->buffer->bytes)
    KB_DRIVER(cuMemcpyDtoDAsync, to, symbol->buffer->address, symbol->buffer->bytes, stream);
  const size_t width = (to | symbol->bytes) % 4 ? 1 : 4;
  for (size_t at = 0; at < symbol->bytes; at += width) {
    unsigned word = 0;
    memcpy(&word, symbol->data + at, width);
    if (width == 4) {
      KB_DRIVER(cuMemsetD32Async, to + at, word, 1, stream);
    } else {
      KB_DRIVER(cuMemsetD8Async, to + at, word, 1, stream);
    }
  }
  return CUDA_SUCCESS;
}

static CUresult kb_enqueue(const kb_call* call, CUlibrary library, const kb_work* work) {
  for (const kb_buffer* buffer = work->buffers; buffer->name; ++buffer)
    if (buffer->is_cleared && buffer->bytes)
      KB_DRIVER(cuMemsetD8Async, buffer->address, 0, buffer->bytes, call->stream);
  for (const kb_symbol* symbol = work->symbols; symbol->symbol; ++symbol)
    KB_TRY(kb_set_symbol(symbol, library, call->stream));
  int is_first = 1;
  for (const kb_launch* launch = work->launches; launch->symbol; ++launch) {
    if (!launch->is_on) continue;
    KB_TRY(kb_launch_one(call, library, launch, is_first));
    is_first = 0;
  }
  return CUDA_SUCCESS;
}

/* A device has one copy of an image's variables, so a call waits for the call before it. */
static CUresult kb_enqueue_in_turn(const kb_call* call, kb_image* image, const kb_work* work) {
  CUevent* idle = image->idle + call->device;
  CUstreamCaptureStatus capture;
  KB_DRIVER(cuStreamIsCapturing, call->stream, &capture);
  if (!capture && !*idle) KB_DRIVER(cuEventCreate, idle, CU_EVENT_DISABLE_TIMING);
  if (!capture) KB_DRIVER(cuStreamWaitEvent, call->stream, *idle, 0);
  KB_TRY(kb_enqueue(call, image->loaded[call->needs_ptx], work));
  if (!capture) KB_DRIVER(cuEventRecord, *idle, call->stream);
  return CUDA_SUCCESS;
}

static CUresult kb_run(const kb_call* call, kb_image* image, const kb_work* work) {
  CUlibrary* library = image->loaded + call->needs_ptx;
  CUresult status = CUDA_SUCCESS;
  pthread_mutex_lock(&kb_mutex);
  if (!*library)
    status = cuLibraryLoadData(library, image->code[call->needs_ptx], NULL, NULL, 0, NULL, NULL, 0);
  pthread_mutex_unlock(&kb_mutex);
  if (status) return kb_checked("cuLibraryLoadData", status);
  if (!work->symbols->symbol) return kb_enqueue(call, *library, work);
  pthread_mutex_lock(&kb_turn);
  status = kb_enqueue_in_turn(call, image, work);
  pthread_mutex_unlock(&kb_turn);
  return status;
}
