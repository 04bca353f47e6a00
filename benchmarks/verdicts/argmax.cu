#include <math_constants.h>
__device__ void keep(float& best, int& at, float value, int index) {
  if (value > best || (value == best && index < at)) best = value, at = index;
  // BUG ties go to the last: index < at => index > at
}
__global__ void argmax(const float* x, int* index, int cols) {
  __shared__ float bests[4];
  __shared__ int places[4];
  float best = -CUDART_INF_F;
  // BUG the maximum starts at the least positive float: -CUDART_INF_F => 1.17549435e-38f
  int at = cols;
  for (int c = threadIdx.x; c < cols; c += 128) keep(best, at, x[(size_t)blockIdx.x * cols + c], c);
  for (int d = 16; d > 0; d /= 2) {
    // BUG the shuffles start too low: d = 16 => d = 8
    float value = __shfl_down_sync(~0u, best, d);
    keep(best, at, value, __shfl_down_sync(~0u, at, d));
  }
  if (threadIdx.x % 32 == 0) bests[threadIdx.x / 32] = best, places[threadIdx.x / 32] = at;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int w = 1; w < 4; ++w) keep(best, at, bests[w], places[w]);
    index[blockIdx.x] = at;
  }
}
