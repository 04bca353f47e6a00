#include <cuda_fp16.h>
__global__ void heads_first(const half* x, half* y, int length, int heads, int d, long long total) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  // BUG the index is in 32 bits: (long long)blockIdx.x * blockDim.x + threadIdx.x => int(blockIdx.x * blockDim.x + threadIdx.x)
  if (i >= total) return;
  int k = i % d, h = i / d % heads, t = i / d / heads % length, b = i / d / heads / length;
  y[(((long long)b * heads + h) * length + t) * d + k] = x[i];
  // BUG the output's offset is in 32 bits: (long long)b => b
  // BUG the batch's stride is wrong: b * heads + h => b * length + h
}
