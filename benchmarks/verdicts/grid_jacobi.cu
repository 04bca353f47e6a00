#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__device__ void smooth(const float* from, float* to, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    to[i] = 0.5f * (from[(i + n - 1) % n] + from[(i + 1) % n]);
    // BUG it reads through the read-only cache: from[(i + 1) % n] => __ldg(from + (i + 1) % n)
    // BUG a negative remainder: (i + n - 1) % n => (i - 1) % n
}
__global__ void smooth_twice(const float* x, float* t, float* y, int n) {
  smooth(x, t, n);
  cg::this_grid().sync();
  // BUG only the block waits: this_grid() => this_thread_block()
  smooth(t, y, n);
}
