// A program of the runtime API that calls the `demo` library from new threads and several contexts.
#include <cuda_runtime.h>
#include <demo.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define MUST(condition)                                                                                    \
  do {                                                                                                     \
    if (!(condition)) {                                                                                    \
      std::fprintf(stderr, "line %d, %s: %s (%s)\n", __LINE__, step, #condition, demo_error());            \
      std::_Exit(1);                                                                                       \
    }                                                                                                      \
  } while (0)

static const char* step = "";

// Buffers for `k`, which sets variables, in the current context.
struct Buffers {
  float *x, *y;

  explicit Buffers(bool is_pooled = false) {
    const float host[] = {0, 1, 2, 3};
    MUST(!(is_pooled ? cudaMallocAsync(&x, 32, 0) : cudaMalloc(&x, 32)));
    y = x + 4;
    MUST(!cudaMemset(y, 0, 16) && !cudaMemcpy(x, host, 16, cudaMemcpyHostToDevice) && !cudaDeviceSynchronize());
  }

  void call(cudaStream_t stream) const {
    CUcontext before, after;
    size_t bytes;
    MUST(!cuCtxGetCurrent(&before));
    MUST(!demo_k_scratch(x, x + 2, y, 4, 2, &bytes) && !bytes);
    MUST(!demo_k(x, x + 2, y, 4, 2, nullptr, 0, stream));
    MUST(!cuCtxGetCurrent(&after) && after == before);
  }

  void check() const {
    float host[4];
    MUST(!cudaDeviceSynchronize() && !cudaMemcpy(host, y, 16, cudaMemcpyDeviceToHost));
    MUST(host[0] == 2 && host[1] == 5 && host[2] == 6 && host[3] == 11);
    MUST(!cudaMemset(y, 0, 16) && !cudaDeviceSynchronize());
  }

  void call_from_new_thread(cudaStream_t stream) const {
    std::thread([&] { call(stream); }).join();
    check();
  }
};

static cudaStream_t new_stream() {
  cudaStream_t stream;
  MUST(!cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static void use_from_everywhere() {
  const Buffers buffers;
  buffers.call(nullptr);
  buffers.check();
  for (cudaStream_t stream : {cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread, new_stream()})
    buffers.call_from_new_thread(stream);
}

static void capture_a_graph() {
  const Buffers buffers;
  const cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  MUST(!cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  buffers.call(stream);
  MUST(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiate(&executable, graph, 0));
  MUST(!cudaGraphLaunch(executable, stream));
  buffers.check();
}

static void call_while_another_thread_captures() {
  const Buffers buffers(true);
  const cudaStream_t capturing = new_stream(), other = new_stream();
  cudaGraph_t graph;
  MUST(!cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal));
  std::thread([&] { buffers.call(other); }).join();
  MUST(!cudaStreamEndCapture(capturing, &graph));
  buffers.check();
}

static void call_from_many_threads() {
  const std::vector<Buffers> all(8);
  std::vector<std::thread> threads;
  for (const Buffers& buffers : all)
    threads.emplace_back([&buffers] {
      for (int i = 0; i < 100; ++i) buffers.call(nullptr);
    });
  for (std::thread& thread : threads) thread.join();
  for (const Buffers& buffers : all) buffers.check();
}

static void use_a_context_of_its_own() {
  CUcontext context;
#if CUDA_VERSION >= 13000
  MUST(!cuCtxCreate(&context, nullptr, 0, 0));
#else
  MUST(!cuCtxCreate(&context, 0, 0));
#endif
  use_from_everywhere();
  const Buffers buffers;
  const cudaStream_t stream = new_stream();
  MUST(!cuCtxPopCurrent(&context));
  buffers.call(stream);  // while the primary context is current
  MUST(!cuCtxPushCurrent(context));
  buffers.check();
  MUST(!cuCtxDestroy(context));
}

// `scale_rows` on the last two of four columns, with and without its bias. The outputs are fp8.
static void use_a_view() {
  const float host[] = {9, 9, 1, 2, 9, 9, 3, 4, /* the bias */ 1, 0};
  const int64_t strides[] = {4, 1};
  unsigned char *y, found[8];
  float* x;
  MUST(!cudaMalloc(&x, sizeof host) && !cudaMalloc(&y, 8) && !cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice));
  MUST(!demo_scale_rows_strided(DEMO_SCALE_ROWS_T_F32, x + 2, strides, nullptr, nullptr, DEMO_SCALE_ROWS_GAIN_DEFAULT,
                                y, nullptr, 2, 2, nullptr, 0, nullptr));
  MUST(!demo_scale_rows_strided(DEMO_SCALE_ROWS_T_F32, x + 2, strides, x + 8, nullptr, 2, y + 4, nullptr, 2, 2,
                                nullptr, 0, nullptr));
  MUST(!cudaMemcpy(found, y, 8, cudaMemcpyDeviceToHost));
  const unsigned char wanted[] = {0x38, 0x40, 0x44, 0x48, 0x48, 0x48, 0x50, 0x50};  // 1 2 3 4, and 4 4 8 8
  for (int i = 0; i < 8; ++i) MUST(found[i] == wanted[i]);
}

#define STEP(...) (std::fprintf(stderr, "%s\n", step = #__VA_ARGS__), __VA_ARGS__)

int main() {
  size_t bytes;
  MUST(!demo_k_scratch(nullptr, nullptr, nullptr, 4, 2, &bytes));  // before any other call of CUDA
  STEP(capture_a_graph());                                         // the first call loads the image
  STEP(use_from_everywhere());
  STEP(Buffers(true).call_from_new_thread(nullptr));
  STEP(call_while_another_thread_captures());
  STEP(call_from_many_threads());
  STEP(use_a_view());
  for (int round = 0; round < 3; ++round) {  // a destroyed context's handle tends to come again
    STEP(use_a_context_of_its_own());
    STEP(use_from_everywhere());
    MUST(!cudaDeviceReset());
    MUST(!demo_k_scratch(nullptr, nullptr, nullptr, 4, 2, &bytes));
    STEP(Buffers(true).call_from_new_thread(nullptr));
    STEP(use_from_everywhere());
  }
  std::puts("all passed");
}
