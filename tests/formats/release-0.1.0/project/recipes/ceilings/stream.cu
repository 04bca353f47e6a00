__global__ void read_all(const uint4* x, unsigned* total, long long count) {
  const long long step = gridDim.x * blockDim.x;
  unsigned sum = 0;
#pragma unroll 4
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 v = __ldg(x + i);
    sum += v.x + v.y + v.z + v.w;
  }
  __shared__ unsigned warps[8];
  sum = __reduce_add_sync(~0u, sum);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < 8; ++warp) sum += warps[warp];
  atomicAdd(total, sum);
}

__global__ void copy_all(const uint4* x, uint4* y, long long count) {
  const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i];
}
