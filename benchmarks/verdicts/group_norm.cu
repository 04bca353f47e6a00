constexpr int kThreads = 128;

__device__ float warp_sum(float v) {
  for (int mask = 16; mask > 0; mask >>= 1) v += __shfl_xor_sync(0xffffffff, v, mask);
  return v;
}

__device__ float block_sum(float v) {
  __shared__ float partial[kThreads / 32];
  const int lane = threadIdx.x % 32;
  v = warp_sum(v);
  if (lane == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  v = lane < kThreads / 32 ? partial[lane] : 0.0f;
  __syncthreads();
  // BUG the second reduction overwrites partials that are still being read: __syncthreads(); => ;
  return warp_sum(v);
}

// One block for each (sample, group).
__global__ void group_norm(const float* x, const float* gamma, const float* beta, float* y,
                           int channels, int hw, int groups, float eps) {
  const int per_group = channels / groups;
  const int size = per_group * hw;
  x += (size_t)blockIdx.x * size;
  y += (size_t)blockIdx.x * size;

  float acc = 0.0f;
  for (int i = threadIdx.x; i < size; i += kThreads) acc += x[i];
  const float mean = block_sum(acc) / size;

  acc = 0.0f;
  for (int i = threadIdx.x; i < size; i += kThreads) acc += (x[i] - mean) * (x[i] - mean);
  const float rstd = rsqrtf(block_sum(acc) / size + eps);
  // BUG epsilon is lost: size + eps => size

  for (int i = threadIdx.x; i < size; i += kThreads) {
    const int c = (blockIdx.x % groups) * per_group + i / hw;
    // BUG the channel is found as if the layout were channels last: i / hw => i % per_group
    y[i] = (x[i] - mean) * rstd * gamma[c] + beta[c];
  }
}
