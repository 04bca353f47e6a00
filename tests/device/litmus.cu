// Litmus tests of the PTX memory model. Each passes x to y through `data`, from other blocks.
// They share one kernel, so that it is compiled once.
#include <cooperative_groups.h>

#define PTX(text) asm volatile(text ::: "memory")

enum Release {
  no_release, st_release, st_release_cluster, threadfence, fence_gpu, fence_cluster, fence_block,
  fence_only_acquires, fence_after_flag, fence_before_barrier, fence_without_barrier,
  release_elsewhere,
};
enum Acquire {
  no_acquire, ld_acquire, fence_after_poll, fence_after_barrier, fence_before_poll, cluster_fence,
  fence_only_releases, acquire_elsewhere,
};
enum Load { plain, plain_after_neighbour, is_volatile, cache_global, non_coherent };
enum Test {
  message, release_sequence, broken_sequence, relay, ticket, lock, lock_without_release, look_back,
  flag_reset, cluster_atomics, grid_sync,
};

__device__ void store_relaxed(unsigned* p, unsigned v) { asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory"); }
__device__ void store_release(unsigned* p, unsigned v) { asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory"); }
__device__ unsigned load_relaxed(unsigned* p) { unsigned v; asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }
__device__ unsigned load_acquire(unsigned* p) { unsigned v; asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v; }
__device__ float load_plain(float* p) { float v; asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(p) : "memory"); return v; }

// Thread 40 of an even block writes. Its thread 0 sets a flag, which thread 0 of the next block
// polls. Thread 40 of that block reads.
__device__ void pass_message(const float* x, float* y, float* data, unsigned* flag, int release, int acquire, int load) {
  const int t = threadIdx.x, pair = blockIdx.x / 2;
  data += 32 * pair;
  flag += 32 * pair;
  if (blockIdx.x % 2 == 0) {
    __nanosleep(20000);  // On a GPU, this lets the reader cache the line first.
    if (t == 40) *data = x[blockIdx.x + 1], y[blockIdx.x] = x[blockIdx.x];
    if (t == 40 && (release == fence_before_barrier || release == fence_without_barrier)) __threadfence();
    if (release != fence_without_barrier) __syncthreads();
    if (t != 0) return;
    if (release == threadfence) __threadfence();
    if (release == fence_gpu) PTX("fence.acq_rel.gpu;");
    if (release == fence_cluster) PTX("fence.acq_rel.cluster;");
    if (release == fence_block) __threadfence_block();
    if (release == fence_only_acquires) PTX("fence.acquire.gpu;");
    if (release == release_elsewhere) store_release(flag + 1, 1);
    if (release == st_release) store_release(flag, 1);
    else if (release == st_release_cluster) asm volatile("st.release.cluster.u32 [%0], 1;" ::"l"(flag) : "memory");
    else store_relaxed(flag, 1);
    if (release == fence_after_flag) __threadfence();
    return;
  }
  const float zero = t == 40 && load == plain_after_neighbour ? load_plain(data + 1) : 0;
  __syncthreads();
  if (t == 0) {
    if (acquire == fence_before_poll) PTX("fence.acq_rel.gpu;");
    while (!(acquire == ld_acquire ? load_acquire(flag) : load_relaxed(flag))) {}
    if (acquire == fence_after_poll) PTX("fence.acq_rel.gpu;");
    if (acquire == cluster_fence) PTX("fence.acq_rel.cluster;");
    if (acquire == fence_only_releases) PTX("fence.release.gpu;");
    if (acquire == acquire_elsewhere) load_acquire(flag + 2);
  }
  __syncthreads();
  if (t != 40) return;
  if (acquire == fence_after_barrier) __threadfence();
  if (load == is_volatile) y[blockIdx.x] = *(volatile float*)data;
  else if (load == cache_global) y[blockIdx.x] = __ldcg(data);
  else if (load == non_coherent) y[blockIdx.x] = __ldg(data);
  else y[blockIdx.x] = load_plain(data) + zero;
}

__global__ void k(const float* x, float* y, float* data, unsigned* flag, int test, int release, int acquire, int load) {
  const int t = threadIdx.x, b = blockIdx.x, blocks = gridDim.x;
  __shared__ bool is_last;
  if (test == message) return pass_message(x, y, data, flag, release, acquire, load);
  if (test == grid_sync) {
    for (int turn = 0; turn < 3; ++turn) {
      if (t == 40) data[b] = turn * x[blocks - 1 - b] / 2;
      cooperative_groups::this_grid().sync();
      if (t == 7) y[b] = data[blocks - 1 - b];
      cooperative_groups::this_grid().sync();
    }
  } else if (test == ticket) {  // As the CUDA sample threadFenceReduction has it.
    if (t == 0) data[b] = x[b];
    __threadfence();
    if (t == 0) is_last = atomicInc(flag, blocks) == blocks - 1;
    __syncthreads();
    if (is_last && t < blocks) y[t] = data[t];
    if (is_last && t == 0) *flag = 0;
  } else if (t != 0) {
    return;
  } else if (test == lock || test == lock_without_release) {
    while (atomicCAS(flag, 0, 1)) {}
    __threadfence();
    data[0] += 1;
    if (test == lock) __threadfence();
    atomicExch(flag, 0);
    y[b] = x[b];
  } else if (test == look_back) {  // As CUB has it, for a value too wide to share the flag's word.
    if (b) {
      while (!((volatile unsigned*)flag)[b - 1]) {}
      __threadfence();
    }
    y[b] = b ? __ldcg(data + b - 1) : x[0];
    __stcg(data + b, x[(b + 1) % blocks]);
    __threadfence();
    ((volatile unsigned*)flag)[b] = 1;
  } else if (test == flag_reset) {
    if (b == 0) store_relaxed(flag, 1);
    if (b == 1) {
      while (!load_relaxed(flag)) {}
      *flag = 0;
    }
    y[b] = x[b];
  } else if (test == cluster_atomics) {
    asm volatile("red.relaxed.cluster.add.u32 [%0], 1;" ::"l"(flag) : "memory");
    y[b] = x[b];
  } else if (b == 0) {  // In the remaining tests, block 1 stands between blocks 0 and 2.
    *data = x[2];
    store_release(flag, 1);
    y[b] = x[b];
  } else if (b == 1) {
    while (!(test == relay ? load_acquire(flag) : load_relaxed(flag))) {}
    if (test == release_sequence) atomicAdd(flag, 1);
    if (test == broken_sequence) store_relaxed(flag, 2);
    if (test == relay) store_release(flag, 2);
    store_relaxed(flag + 1, 1);
    y[b] = x[b];
  } else if (b == 2) {
    while (!load_relaxed(flag + 1)) {}
    while (load_acquire(flag) != 2) {}
    y[b] = load_plain(data);
  } else {
    y[b] = x[b];
  }
}
