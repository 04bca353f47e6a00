/* Carries out what a planner has planned, as the launcher of the Python package does. */
#include <pthread.h>

enum { KB_SMEM_WITHOUT_OPT_IN = 48 << 10 };

/* CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, and the first CUDA whose cuda.h and driver have it. */
enum { KB_LAUNCH_CARVEOUT = 14, KB_LAUNCH_CARVEOUT_SINCE = 12050 };

/* A cubin, or PTX. A CUlibrary serves every context, those of the future too. */
typedef struct {
  const void* bytes;
  int needs; /* the CUDA that the driver must support */
  const char* too_old[2]; /* the words around an older driver's version */
  CUlibrary loaded;
} kb_code;

/* An event that marks the end of the last call that set an image's variables in one context. */
typedef struct kb_idle {
  CUcontext context;
  unsigned long long context_id; /* a handle is used again after its context is gone, and an id never */
  CUevent event;
  struct kb_idle* next;
} kb_idle;

typedef struct {
  kb_code code[2]; /* the cubin and the PTX */
  kb_idle* idle;
} kb_image;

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

/* An array in scratch that each call writes before its launches. */
typedef struct {
  const kb_buffer* memory;
  const kb_buffer* slices_of; /* if it is null, `data` is written, which has whole words */
  int64_t step; /* the bytes from one pointer into `slices_of` to the next */
  const unsigned char* data;
} kb_table;

/* Each of these lists ends with an entry of zeros. */
typedef struct {
  const kb_buffer* buffers;
  const kb_symbol* symbols;
  const kb_launch* launches;
  const kb_table* tables;
  const char* table_writer; /* the PTX of the kernels that write those */
} kb_work;

/* Loads a cubin or PTX into `*library`, unless an earlier call has. */
static CUresult kb_load_once(CUlibrary* library, const void* code) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  CUresult status = CUDA_SUCCESS;
  pthread_mutex_lock(&mutex);
  if (!*library) status = cuLibraryLoadData(library, code, NULL, NULL, 0, NULL, NULL, 0);
  pthread_mutex_unlock(&mutex);
  return kb_checked("cuLibraryLoadData", status);
}

static CUresult kb_check_driver(const kb_call* call, const kb_image* image) {
  const kb_code* code = image->code + call->needs_ptx;
  const int driver = call->card.driver;
  if (driver >= code->needs) return CUDA_SUCCESS;
  kb_refuse("%s%d.%d%s", code->too_old[0], driver / 1000, driver % 1000 / 10, code->too_old[1]);
  return CUDA_ERROR_NOT_SUPPORTED;
}

/* `element_strides` is null if the view is dense. */
KB_HELPER CUresult kb_encode_tensor_map(unsigned char* to, const kb_buffer* buffer, int type,
                                        int rank, const int64_t* shape, const int64_t* element_strides,
                                        const int64_t* box, int64_t swizzle) {
  _Alignas(128) CUtensorMap map;
  cuuint64_t sizes[5], strides[5], stride = buffer->element_bytes;
  cuuint32_t sides[5], ones[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; ++axis) { /* the driver lists the contiguous axis first */
    sizes[axis] = shape[rank - 1 - axis];
    sides[axis] = box[rank - 1 - axis];
    stride *= sizes[axis];
    strides[axis] = stride; /* that of the next axis: the driver takes none for the contiguous one */
    if (element_strides && axis + 1 < rank) strides[axis] = element_strides[rank - 2 - axis] * buffer->element_bytes;
  }
  KB_DRIVER(cuTensorMapEncodeTiled, &map, (CUtensorMapDataType)type, rank, (void*)buffer->address,
            sizes, strides, sides, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
            (CUtensorMapSwizzle)(swizzle == 128 ? 3 : swizzle / 32),
            CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  memcpy(to, &map, sizeof map);
  return CUDA_SUCCESS;
}

/* On an older driver the carveout is the kernel's, so it is set for this launch and then unset. */
static CUresult kb_launch_with_kernel_carveout(const kb_call* call, const CUlaunchConfig* config,
                                               CUkernel kernel, const kb_launch* launch) {
  const CUfunction_attribute key = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
  KB_DRIVER(cuKernelSetAttribute, key, launch->carveout, kernel, call->device);
  const CUresult status = cuLaunchKernelEx(config, (CUfunction)kernel, launch->parameters, NULL);
  cuKernelSetAttribute(key, CU_SHAREDMEM_CARVEOUT_DEFAULT, kernel, call->device);
  return kb_checked("cuLaunchKernelEx", status);
}

static CUresult kb_launch_one(const kb_call* call, CUlibrary library, const kb_launch* launch,
                              int least_overlap) {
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
  if (launch->overlap >= least_overlap)
    KB_ADD(PROGRAMMATIC_STREAM_SERIALIZATION, .programmaticStreamSerializationAllowed = 1);
  if (launch->carveout >= 0) {
    if (call->card.driver < KB_LAUNCH_CARVEOUT_SINCE)
      return kb_launch_with_kernel_carveout(call, &config, kernel, launch);
    CUlaunchAttribute* carveout = attributes + config.numAttrs++;
    *carveout = (CUlaunchAttribute){.id = (CUlaunchAttributeID)KB_LAUNCH_CARVEOUT};
    kb_put_int((unsigned char*)&carveout->value, sizeof(unsigned), launch->carveout);
  }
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

/* A kernel writes a table, since in a graph a copy would read the host's memory at each replay. */
static CUresult kb_write_table(const kb_table* table, const char* ptx, CUstream stream) {
  enum { threads = 128 };
  static CUlibrary library;
  KB_TRY(kb_load_once(&library, ptx));
  CUkernel kernel;
  KB_DRIVER(cuLibraryGetKernel, &kernel, library, table->slices_of ? "kbuild_write_steps" : "kbuild_write_words");
  CUlaunchConfig config = {1, 1, 1, threads, 1, 1, 0, stream, NULL, 0};
  int64_t total = (table->memory->bytes + 7) / 8;
  if (table->slices_of) {
    CUdeviceptr to = table->memory->address, first = table->slices_of->address;
    int64_t step = table->step;
    void* parameters[] = {&to, &total, &first, &step};
    config.gridDimX = (total + threads - 1) / threads;
    KB_DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, parameters, NULL);
    return CUDA_SUCCESS;
  }
  for (int64_t start = 0; start < total; start += threads) {
    CUdeviceptr to = table->memory->address + 8 * start;
    int64_t count = total - start < threads ? total - start : threads;
    uint64_t words[threads] = {0};
    void* parameters[] = {&to, &count, words};
    memcpy(words, table->data + 8 * start, 8 * count);
    KB_DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, parameters, NULL);
  }
  return CUDA_SUCCESS;
}

static CUresult kb_enqueue(const kb_call* call, CUlibrary library, const kb_work* work) {
  for (const kb_buffer* buffer = work->buffers; buffer->name; ++buffer)
    if (buffer->is_cleared && buffer->bytes)
      KB_DRIVER(cuMemsetD8Async, buffer->address, 0, buffer->bytes, call->stream);
  for (const kb_symbol* symbol = work->symbols; symbol->symbol; ++symbol)
    KB_TRY(kb_set_symbol(symbol, library, call->stream));
  for (const kb_table* table = work->tables; table->memory; ++table)
    if (table->memory->bytes) KB_TRY(kb_write_table(table, work->table_writer, call->stream));
  /* The work ahead of the first launch is the caller's, or else it writes the tables. */
  enum { overlaps_call = 1, overlaps_stream = 2, overlaps_nothing = 3 };
  int least_overlap = work->tables->memory ? overlaps_nothing : overlaps_stream;
  for (const kb_launch* launch = work->launches; launch->symbol; ++launch) {
    if (!launch->is_on) continue;
    KB_TRY(kb_launch_one(call, library, launch, least_overlap));
    least_overlap = overlaps_call;
  }
  return CUDA_SUCCESS;
}

/* Gives the image's event for the current context. A destroyed context took its event with it. */
static CUresult kb_idle_event(kb_image* image, CUevent* event) {
  CUcontext context;
  unsigned long long id;
  KB_DRIVER(cuCtxGetCurrent, &context);
  KB_DRIVER(cuCtxGetId, context, &id);
  kb_idle** link = &image->idle;
  while (*link && (*link)->context != context) link = &(*link)->next;
  if (!*link && !(*link = calloc(1, sizeof **link))) return kb_checked("calloc", CUDA_ERROR_OUT_OF_MEMORY);
  kb_idle* idle = *link;
  if (!idle->context || idle->context_id != id) {
    KB_DRIVER(cuEventCreate, &idle->event, CU_EVENT_DISABLE_TIMING);
    idle->context = context;
    idle->context_id = id;
  }
  *event = idle->event;
  return CUDA_SUCCESS;
}

/* A context has one copy of an image's variables, so a call waits for the call before it. */
static CUresult kb_enqueue_in_turn(const kb_call* call, kb_image* image, const kb_work* work) {
  const CUlibrary library = image->code[call->needs_ptx].loaded;
  CUstreamCaptureStatus capture;
  CUevent idle = NULL;
  KB_DRIVER(cuStreamIsCapturing, call->stream, &capture);
  if (capture) return kb_enqueue(call, library, work);
  KB_TRY(kb_idle_event(image, &idle));
  KB_DRIVER(cuStreamWaitEvent, call->stream, idle, 0);
  KB_TRY(kb_enqueue(call, library, work));
  KB_DRIVER(cuEventRecord, idle, call->stream);
  return CUDA_SUCCESS;
}

static CUresult kb_run(const kb_call* call, kb_image* image, const kb_work* work) {
  static pthread_mutex_t variables_mutex = PTHREAD_MUTEX_INITIALIZER;
  kb_code* code = image->code + call->needs_ptx;
  KB_TRY(kb_load_once(&code->loaded, code->bytes));
  if (!work->symbols->symbol) return kb_enqueue(call, code->loaded, work);
  pthread_mutex_lock(&variables_mutex);
  const CUresult status = kb_enqueue_in_turn(call, image, work);
  pthread_mutex_unlock(&variables_mutex);
  return status;
}
