#include <cuda_fp16.h>
__global__ void gemv(const half* a, const half* x, half* y, int k) {
  const half2 *row = (const half2*)(a + (size_t)blockIdx.x * k), *vector = (const half2*)x;
  float sum = 0;
  for (int i = threadIdx.x; i < k / 2; i += 32) {
    float2 u = __half22float2(row[i]), v = __half22float2(vector[i]);
    sum += u.x * v.x + u.y * v.y;
    // BUG the sum is kept in f16: sum += u.x * v.x + u.y * v.y => sum = half(sum + u.x * v.x + u.y * v.y)
    // BUG the halves are crossed: u.x * v.x + u.y * v.y => u.x * v.y + u.y * v.x
  }
  for (int d = 16; d > 0; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
  if (threadIdx.x == 0) y[blockIdx.x] = sum;
  // BUG every lane stores: if (threadIdx.x == 0) => 
}
