#include <cuda_bf16.h>
#include <cub/block/block_reduce.cuh>
using bf16 = __nv_bfloat16;
__global__ void add_rmsnorm(bf16* x, bf16* residual, const bf16* w, int cols) {
  using Reduce = cub::BlockReduce<float, 256>;
  __shared__ Reduce::TempStorage storage;
  __shared__ float scale;
  x += (size_t)blockIdx.x * cols, residual += (size_t)blockIdx.x * cols;
  float squares = 0;
  for (int c = threadIdx.x; c < cols; c += 256) {
    bf16 sum = x[c] + residual[c];
    squares += float(sum) * float(sum);
    // BUG the norm is of x alone: float(sum) * float(sum) => float(x[c]) * float(x[c])
    residual[c] = sum;
  }
  squares = Reduce(storage).Sum(squares);
  if (threadIdx.x == 0) scale = rsqrtf(squares / cols + 1e-6f);
  // BUG no epsilon: + 1e-6f => 
  // BUG one column too many is counted: / cols => / (cols + 1)
  __syncthreads();
  // BUG the scale is read too early: __syncthreads(); => ;
  for (int c = threadIdx.x; c < cols; c += 256) x[c] = bf16(float(residual[c]) * scale) * w[c];
}
