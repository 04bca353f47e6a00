__device__ float block_sum(float v) {
  __shared__ float warps[4];
  for (int d = 16; d > 0; d /= 2) v += __shfl_xor_sync(~0u, v, d);
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
  __syncthreads();
  return warps[0] + warps[1] + warps[2] + warps[3];
}
__global__ void dot(const float* a, const float* b, float* result, int n, float* partial,
                    unsigned* count) {
  __shared__ bool is_last;
  float sum = 0;
  for (int i = blockIdx.x * 128 + threadIdx.x; i < n; i += gridDim.x * 128) sum += a[i] * b[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = sum;
    __threadfence();
    // BUG no release: __threadfence(); => ;
    // BUG the release is for the block alone: __threadfence() => __threadfence_block()
    is_last = atomicAdd(count, 1) == gridDim.x - 1;
    // BUG the last but one finishes: gridDim.x - 1 => max(gridDim.x, 2) - 2
  }
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  sum = block_sum(threadIdx.x < gridDim.x ? partial[threadIdx.x] : 0.f);
  if (threadIdx.x == 0) *result = sum, *count = 0;
  // BUG the counter is not reset: , *count = 0 => 
}
