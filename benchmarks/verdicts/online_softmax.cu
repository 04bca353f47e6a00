#include <cfloat>
__global__ void softmax(const float* x, float* y, int rows, int cols) {
  int row = blockIdx.x * 4 + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  // BUG no guard for the last block's rows: if (row >= rows) return; => ;
  x += (size_t)row * cols, y += (size_t)row * cols;
  float top = -FLT_MAX, sum = 0;
  // BUG the maximum starts at zero: -FLT_MAX => 0
  for (int c = lane; c < cols; c += 32) {
    float next = fmaxf(top, x[c]);
    sum = sum * __expf(top - next) + __expf(x[c] - next);
    // BUG the sum is not rescaled: sum * __expf(top - next) => sum
    top = next;
  }
  for (int d = 16; d > 0; d /= 2) {
    float other_top = __shfl_xor_sync(~0u, top, d), other_sum = __shfl_xor_sync(~0u, sum, d);
    float next = fmaxf(top, other_top);
    sum = sum * __expf(top - next) + other_sum * __expf(other_top - next);
    top = next;
  }
  for (int c = lane; c < cols; c += 32) y[c] = __fdividef(__expf(x[c] - top), sum);
}
