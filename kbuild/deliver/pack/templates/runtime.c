/* Chooses a planner for the card and the shape, and carries out what it plans. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define KB_TRY(...)                        \
  do {                                     \
    const CUresult status = (__VA_ARGS__); \
    if (status) return status;             \
  } while (0)
#define KB_DRIVER(function, ...) KB_TRY(kb_checked(#function, function(__VA_ARGS__)))
enum { KB_ALIGNMENT = 256, KB_MOST_DEVICES = 64, KB_SPLIT_REACH = {{ split_reach }} };

typedef union {
  CUdeviceptr p;
  int64_t i;
  double f;
} kb_value;

typedef struct {
  char name[256];
  int arch, {{ limits | join(", ") }};
} kb_card;

typedef struct {
  const kb_value* values;
  CUdeviceptr scratch;
  size_t scratch_bytes;
  size_t* needed; /* if only the size of the scratch is asked for */
  CUstream stream;
  CUdevice device;
  kb_card card;
  int needs_ptx;
  int is_planned; /* from then on, a failure is no reason to try another planner */
} kb_call;

typedef struct {
  const void* code[2]; /* the cubin and the PTX */
  CUlibrary loaded[2];
  CUevent idle[KB_MOST_DEVICES]; /* when the last call that set its variables ends */
} kb_image;

/* Lists of the next five end with a zeroed entry, and one of sizes with a place of -1. */
typedef struct {
  const char* name;
  CUdeviceptr address;
  int64_t bytes;
  int element_bytes, is_scratch, is_cleared;
} kb_buffer;

typedef struct {
  const char* symbol;
  const kb_buffer* buffer;
  const unsigned char* data;
  size_t bytes;
} kb_symbol;

typedef struct {
  const char* symbol;
  int64_t is_on, static_smem;
  void** parameters;
  int64_t grid[3], block[3], cluster[3], smem, carveout, overlap, cooperative;
} kb_launch;

typedef struct {
  int place, is_real;
  double size;
} kb_size;

/* For each variant and architecture, the latest first: the lock's entries, then the default. */
typedef struct {
  int variant, arch, is_for_one_chip, has_ptx;
  CUresult (*near)(kb_call*);
  CUresult (*far)(kb_call*);
  const char* card;
  int card_arch;
  int64_t sms, l2_bytes;
  const kb_size* sizes;
} kb_planner;

static _Thread_local char kb_problem[512];
static pthread_mutex_t kb_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t kb_turn = PTHREAD_MUTEX_INITIALIZER;

static CUresult kb_refuse_one(const char* subject, const char* why) {
  snprintf(kb_problem, sizeof kb_problem, subject ? "`%s` %s" : "%s%s", subject ? subject : "", why);
  return CUDA_ERROR_INVALID_VALUE;
}
static CUresult kb_refuse(const char* why) { return kb_refuse_one(NULL, why); }

static CUresult kb_checked(const char* function, CUresult status) {
  const char* text = NULL;
  if (status) cuGetErrorString(status, &text), kb_refuse_one(function, text ? text : "failed");
  return status;
}

KB_HELPER int64_t kb_alignment(CUdeviceptr address) {
  return INT64_C(1) << __builtin_ctzll(address | KB_ALIGNMENT);
}

static CUresult kb_describe(kb_card* card, CUdevice device) {
  int major, minor;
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
  KB_ASK(&card->max_cluster, CLUSTER_LAUNCH);
  KB_ASK(&major, COMPUTE_CAPABILITY_MAJOR);
  KB_ASK(&minor, COMPUTE_CAPABILITY_MINOR);
  card->max_cluster = card->max_cluster ? 8 : 1;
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

/* Gives the scratch buffers their addresses, and checks the others'. */
static CUresult kb_place(kb_call* call, kb_buffer* buffers) {
  size_t end = 0;
  call->is_planned = 1;
  for (kb_buffer* b = buffers; b->name; ++b) {
    if (b->is_scratch) {
      b->address = call->scratch + end;
      end += ((size_t)b->bytes + KB_ALIGNMENT - 1) / KB_ALIGNMENT * KB_ALIGNMENT;
    } else if (b->address % b->element_bytes) {
      return kb_refuse_one(b->name, "is off the alignment of its elements");
    } else if (b->bytes && !b->address && !call->needed) {
      return kb_refuse_one(b->name, "is null");
    }
  }
  if (call->needed) return *call->needed = end, CUDA_SUCCESS;
  if (end && (end > call->scratch_bytes || !call->scratch)) return kb_refuse_one("scratch", "is too small");
  if (end && call->scratch % KB_ALIGNMENT) return kb_refuse_one("scratch", "is not aligned to 256 bytes");
  return CUDA_SUCCESS;
}

KB_HELPER CUresult kb_map(CUtensorMap* map, const kb_buffer* buffer, int type, int rank,
                          const int64_t* shape, const int64_t* box, int64_t swizzle) {
  cuuint64_t sizes[5], strides[5], stride = buffer->element_bytes;
  cuuint32_t sides[5], ones[5] = {1, 1, 1, 1, 1};
  for (int axis = 0; axis < rank; ++axis) {
    sizes[axis] = shape[rank - 1 - axis], sides[axis] = box[rank - 1 - axis];
    strides[axis] = stride *= sizes[axis];
  }
  KB_DRIVER(cuTensorMapEncodeTiled, map, (CUtensorMapDataType)type, rank, (void*)buffer->address,
            sizes, strides, sides, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
            (CUtensorMapSwizzle)(swizzle == 128 ? 3 : swizzle / 32),
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return CUDA_SUCCESS;
}

static CUresult kb_launch_one(const kb_call* call, CUlibrary library, const kb_launch* l, int is_first) {
  CUkernel kernel;
  CUlaunchAttribute list[4];
  CUlaunchConfig config = {l->grid[0], l->grid[1], l->grid[2], l->block[0], l->block[1], l->block[2],
                           l->smem, call->stream, list, 0};
  KB_DRIVER(cuLibraryGetKernel, &kernel, library, l->symbol);
  if (l->smem + l->static_smem > 48 << 10)
    KB_DRIVER(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
              call->card.shared_per_block - l->static_smem, kernel, call->device);
#define KB_ADD(name, ...) \
  list[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_##name, .value = {__VA_ARGS__}}
  if (l->cluster[0] * l->cluster[1] * l->cluster[2] > 1)
    KB_ADD(CLUSTER_DIMENSION, .clusterDim = {l->cluster[0], l->cluster[1], l->cluster[2]});
  if (l->cooperative) KB_ADD(COOPERATIVE, .cooperative = 1);
  if (l->overlap && !is_first) /* never with the caller's own work */
    KB_ADD(PROGRAMMATIC_STREAM_SERIALIZATION, .programmaticStreamSerializationAllowed = 1);
  if (l->carveout >= 0) KB_ADD(PREFERRED_SHARED_MEMORY_CARVEOUT, .sharedMemCarveout = l->carveout);
  KB_DRIVER(cuLaunchKernelEx, &config, (CUfunction)kernel, l->parameters, NULL);
  return CUDA_SUCCESS;
}

/* Bytes go as fills, since in a graph a copy would read the host's memory at each replay. */
static CUresult kb_set(const kb_symbol* s, CUlibrary library, CUstream stream) {
  CUdeviceptr to;
  KB_DRIVER(cuLibraryGetGlobal, &to, NULL, library, s->symbol);
  if (s->buffer && s->buffer->bytes)
    KB_DRIVER(cuMemcpyDtoDAsync, to, s->buffer->address, s->buffer->bytes, stream);
  const size_t width = (to | s->bytes) % 4 ? 1 : 4;
  for (size_t at = 0; at < s->bytes; at += width) {
    unsigned word = 0;
    memcpy(&word, s->data + at, width);
    if (width == 4) KB_DRIVER(cuMemsetD32Async, to + at, word, 1, stream);
    if (width == 1) KB_DRIVER(cuMemsetD8Async, to + at, word, 1, stream);
  }
  return CUDA_SUCCESS;
}

static CUresult kb_enqueue(const kb_call* call, CUlibrary library, const kb_buffer* b,
                           const kb_symbol* s, const kb_launch* l) {
  for (; b->name; ++b)
    if (b->is_cleared && b->bytes) KB_DRIVER(cuMemsetD8Async, b->address, 0, b->bytes, call->stream);
  for (; s->symbol; ++s) KB_TRY(kb_set(s, library, call->stream));
  for (int count = 0; l->symbol; ++l)
    if (l->is_on) KB_TRY(kb_launch_one(call, library, l, count++ == 0));
  return CUDA_SUCCESS;
}

/* A device has one copy of an image's variables, so a call waits for the one before. */
static CUresult kb_take_turn(const kb_call* call, kb_image* image, const kb_buffer* b,
                             const kb_symbol* s, const kb_launch* l) {
  CUevent* idle = image->idle + call->device;
  CUstreamCaptureStatus capture;
  KB_DRIVER(cuStreamIsCapturing, call->stream, &capture);
  if (!capture && !*idle) KB_DRIVER(cuEventCreate, idle, CU_EVENT_DISABLE_TIMING);
  if (!capture) KB_DRIVER(cuStreamWaitEvent, call->stream, *idle, 0);
  KB_TRY(kb_enqueue(call, image->loaded[call->needs_ptx], b, s, l));
  if (!capture) KB_DRIVER(cuEventRecord, *idle, call->stream);
  return CUDA_SUCCESS;
}

static CUresult kb_run(const kb_call* call, kb_image* image, const kb_buffer* b, const kb_symbol* s,
                       const kb_launch* l) {
  CUlibrary* library = image->loaded + call->needs_ptx;
  CUresult status = CUDA_SUCCESS;
  pthread_mutex_lock(&kb_mutex);
  if (!*library)
    status = cuLibraryLoadData(library, image->code[call->needs_ptx], NULL, NULL, 0, NULL, NULL, 0);
  pthread_mutex_unlock(&kb_mutex);
  if (status) return kb_checked("cuLibraryLoadData", status);
  if (!s->symbol) return kb_enqueue(call, *library, b, s, l);
  pthread_mutex_lock(&kb_turn);
  status = kb_take_turn(call, image, b, s, l);
  pthread_mutex_unlock(&kb_turn);
  return status;
}

/* The product of the factors by which the sizes differ from the tuned ones; and the largest. */
static double kb_distance(const kb_call* call, const kb_planner* p, double* largest) {
  double product = *largest = 1;
  for (const kb_size* s = p->sizes; s->place >= 0; ++s) {
    const kb_value value = call->values[s->place];
    const double a = kb_real_max(s->is_real ? value.f : (double)value.i, 1), b = kb_real_max(s->size, 1);
    const double ratio = a > b ? a / b : b / a;
    product *= ratio, *largest = kb_real_max(*largest, ratio);
  }
  return product;
}

static int kb_is_more_like(const kb_card* own, const kb_planner* a, const kb_planner* b) {
  const int64_t gaps[] = {
      (strcmp(a->card, own->name) != 0) - (strcmp(b->card, own->name) != 0),
      llabs(a->sms - own->sms) - llabs(b->sms - own->sms),
      llabs(a->l2_bytes - own->l2_bytes) - llabs(b->l2_bytes - own->l2_bytes),
      strcmp(a->card, b->card)};
  for (int i = 0; i < 4; ++i)
    if (gaps[i]) return gaps[i] < 0;
  return 0;
}

static const kb_planner* kb_for_arch(kb_call* call, const kb_planner* planners, int variant) {
  const int chip = call->card.arch;
  for (call->needs_ptx = 0; call->needs_ptx < 2; ++call->needs_ptx)
    for (const kb_planner* p = planners; p->near; ++p) {
      const int is_native = p->is_for_one_chip ? p->arch == chip : p->arch / 10 == chip / 10;
      if (p->variant == variant && p->arch <= chip && (call->needs_ptx ? p->has_ptx : is_native)) return p;
    }
  return NULL;
}

static CUresult kb_choose(kb_call* call, const kb_planner* planners, int variant) {
  KB_TRY(kb_find_card(call));
  const kb_planner *first = kb_for_arch(call, planners, variant), *end = first, *card = NULL;
  if (!first) return kb_refuse_one(call->card.name, "can run nothing that was packed"), CUDA_ERROR_NO_BINARY_FOR_GPU;
  for (; end->card; ++end)
    if (end->card_arch == call->card.arch && (!card || kb_is_more_like(&call->card, end, card))) card = end;
  /* Each round takes the nearest entry after the last one that could not plan this case. */
  const kb_planner* last = NULL;
  for (double floor = 0, largest; card;) {
    const kb_planner* best = NULL;
    double least = INFINITY;
    for (const kb_planner* p = first; p < end; ++p) {
      const double distance = kb_distance(call, p, &largest);
      const int is_left = distance > floor || (distance == floor && p > last);
      if (!strcmp(p->card, card->card) && is_left && (!best || distance < least)) best = p, least = distance;
    }
    if (!best) break;
    floor = kb_distance(call, last = best, &largest);
    const CUresult status = (largest <= KB_SPLIT_REACH ? best->near : best->far)(call);
    if (call->is_planned) return status;
  }
  return end->near(call);
}
