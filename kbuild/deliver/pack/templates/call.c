/* What a planner is given: a call's arguments, and the card that it runs on. */
#include <pthread.h>

enum { KB_ALIGNMENT = 256, KB_MOST_ASSUMED = 12, KB_MOST_DEVICES = 64 };

typedef union {
  CUdeviceptr address;
  int64_t integer;
  double real;
} kb_value;

typedef struct {
  char name[256];
  int driver; /* the latest CUDA that the driver supports, such as 12080 */
  int arch, {{ limits | join(", ") }};
} kb_card;

typedef struct {
  const kb_value* values; /* the function's arguments, in order */
  const void* const* addresses; /* the buffers among them */
  const int64_t* const* strides; /* each buffer's, or null if all are dense */
  int address_count;
  unsigned assumed_given; /* a bit for each optional buffer that counts as given though it is null */
  CUdeviceptr scratch;
  size_t scratch_bytes;
  size_t* scratch_needed; /* not null if only the size of the scratch is asked for */
  int may_allocate; /* whether scratch that does not suit the call is replaced, or refused */
  CUdeviceptr allocated;
  CUstream stream;
  CUdevice device;
  kb_card card;
  int needs_ptx;
  int is_planned; /* from then on, a failure is no reason to try another planner */
} kb_call;

KB_HELPER int64_t kb_alignment(CUdeviceptr address) {
  return INT64_C(1) << __builtin_ctzll(address | KB_ALIGNMENT);
}

/* `number` counts the function's optional buffers. Those beyond KB_MOST_ASSUMED share bits. */
KB_HELPER int64_t kb_is_given(const kb_call* call, CUdeviceptr address, int number) {
  return address || (call->assumed_given >> number % KB_MOST_ASSUMED & 1);
}

static CUresult kb_describe(kb_card* card, CUdevice device) {
  int major, minor, has_clusters;
#define KB_ASK(to, name) KB_DRIVER(cuDeviceGetAttribute, to, CU_DEVICE_ATTRIBUTE_##name, device)
  KB_DRIVER(cuDriverGetVersion, &card->driver);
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
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static kb_card cards[KB_MOST_DEVICES];
  if (call->device >= KB_MOST_DEVICES) return kb_refuse("only the first 64 devices can be used");
  pthread_mutex_lock(&mutex);
  kb_card* card = cards + call->device;
  const CUresult status = card->arch ? CUDA_SUCCESS : kb_describe(card, call->device);
  call->card = *card;
  pthread_mutex_unlock(&mutex);
  return status;
}
