#include <cuda_bf16.h>
__global__ void column_sum(const __nv_bfloat16* x, __nv_bfloat16* y, int rows, int cols) {
  __shared__ float tile[8][33];
  int c = blockIdx.x * 32 + threadIdx.x;
  float sum = 0;
  if (c < cols)
    for (int r = threadIdx.y; r < rows; r += 8) sum += float(x[(size_t)r * cols + c]);
    // BUG the sum is kept in bf16: sum += float(x[(size_t)r * cols + c]) => sum = __nv_bfloat16(sum) + x[(size_t)r * cols + c]
  tile[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  // BUG a warp's barrier for the block's: __syncthreads => __syncwarp
  if (threadIdx.y == 0 && c < cols) {
    for (int k = 1; k < 8; ++k) sum += tile[k][threadIdx.x];
    y[c] = __float2bfloat16(sum);
    // BUG it rounds toward zero: __float2bfloat16 => __float2bfloat16_rz
  }
}
