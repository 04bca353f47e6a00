__global__ void sum(const float* x, float* total, int n) {
  __shared__ float partial[256];
  int t = threadIdx.x, i = blockIdx.x * 512 + t;
  partial[t] = (i < n ? x[i] : 0.f) + (i + 256 < n ? x[i + 256] : 0.f);
  // BUG the second load has the first's guard: i + 256 < n ? => i < n ?
  __syncthreads();
  // BUG no barrier after the loads: __syncthreads(); => ;
  for (int s = 128; s > 0; s >>= 1) {
    if (t < s) partial[t] += partial[t + s];
    __syncthreads();
    // BUG the last warp counts on lockstep: __syncthreads(); => if (s > 32) __syncthreads();
  }
  if (t == 0) atomicAdd(total, partial[0]);
  // BUG the blocks add without an atomic: atomicAdd(total, partial[0]) => *total += partial[0]
}
