#include <cuda/atomic>
using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;
// BUG the flags have the block's scope: thread_scope_device => thread_scope_block
__global__ void scan(const int* x, int* y, int n, unsigned* ticket, int* ready, int* prefix) {
  __shared__ int tile, first_warp, before;
  if (threadIdx.x == 0) tile = atomicAdd(ticket, 1);
  __syncthreads();
  int i = tile * 64 + threadIdx.x;
  int v = i < n ? x[i] : 0;
  for (int d = 1; d < 32; d *= 2) {
    int other = __shfl_up_sync(~0u, v, d);
    if (threadIdx.x % 32 >= d) v += other;
    // BUG the thread's index stands for its lane: threadIdx.x % 32 => threadIdx.x
  }
  if (threadIdx.x == 31) first_warp = v;
  __syncthreads();
  if (threadIdx.x >= 32) v += first_warp;
  if (threadIdx.x == 63) {
    int sum = 0;
    if (tile > 0) {
      while (Flag(ready[tile - 1]).load(cuda::memory_order_acquire) == 0) {}
      // BUG no acquire: memory_order_acquire => memory_order_relaxed
      sum = prefix[tile - 1];
    }
    prefix[tile] = sum + v;
    Flag(ready[tile]).store(1, cuda::memory_order_release);
    // BUG no release: memory_order_release => memory_order_relaxed
    before = sum;
  }
  __syncthreads();
  if (i < n) y[i] = before + v;
}
