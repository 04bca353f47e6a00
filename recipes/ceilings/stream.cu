// Many short blocks, so that fast SMs take over work from slow ones.
__global__ void __launch_bounds__(512, 2) read_all(const uint4* x, unsigned* sums) {
  x += blockIdx.x * (16ll * 512) + threadIdx.x;
  unsigned sum = 0;
#pragma unroll 8
  for (int i = 0; i < 16; ++i) {
    const uint4 v = __ldg(x + i * 512);
    sum += v.x + v.y + v.z + v.w;
  }
  sum = __reduce_add_sync(~0u, sum);
  if (threadIdx.x % 32 == 0) sums[blockIdx.x * 16 + threadIdx.x / 32] = sum;
}

__global__ void copy_all(const uint4* x, uint4* y, long long count) {
  const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i];
}
