#include <cuda_pipeline.h>
__global__ void mirrored_sum(const float* x, float* y, int rows) {
  __shared__ __align__(16) float stage[2][128];
  int t = threadIdx.x;
  auto fetch = [&](int row) {
    if (row < rows && t < 32) __pipeline_memcpy_async(&stage[row % 2][4 * t], x + row * 128 + 4 * t, 16);
    // BUG the prefetch runs past the end: row < rows && => 
    __pipeline_commit();
  };
  float sum = 0;
  fetch(0);
  for (int row = 0; row < rows; ++row) {
    fetch(row + 1);
    __pipeline_wait_prior(1);
    // BUG it waits for one group too few: prior(1) => prior(2)
    __syncthreads();
    // BUG other threads' copies are not waited for: __syncthreads(); => ;
    sum += stage[row % 2][127 - t];
    __syncthreads();
    // BUG the next copy overwrites the stage: __syncthreads(); => ;
  }
  y[t] = sum;
}
