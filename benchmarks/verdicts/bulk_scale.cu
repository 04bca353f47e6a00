#include <cuda/ptx>
namespace ptx = cuda::ptx;
__global__ void bulk_scale(const float* x, float* y, int tiles) {
  __shared__ __align__(128) float tile[256];
  __shared__ uint64_t full;
  if (threadIdx.x == 0) {
    ptx::mbarrier_init(&full, 1);
    ptx::fence_proxy_async(ptx::space_shared);
  }
  __syncthreads();
  unsigned phase = 0;
  for (int t = blockIdx.x; t < tiles; t += gridDim.x) {
    if (threadIdx.x == 0) {
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, 1024);
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, tile, x + t * 256, 1024, &full);
    }
    while (!ptx::mbarrier_try_wait_parity(&full, phase)) {}
    phase ^= 1;
    // BUG the phase never flips: phase ^= 1; => ;
    tile[threadIdx.x] *= 2;
    ptx::fence_proxy_async(ptx::space_shared);
    // BUG no proxy fence: ptx::fence_proxy_async(ptx::space_shared); => ;
    __syncthreads();
    if (threadIdx.x == 0) {
      ptx::cp_async_bulk(ptx::space_global, ptx::space_shared, y + t * 256, tile, 1024);
      ptx::cp_async_bulk_commit_group();
      // BUG the store is in no group: ptx::cp_async_bulk_commit_group(); => ;
      ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
  }
}
