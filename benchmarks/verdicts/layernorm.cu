__device__ float block_sum(float v) {
  __shared__ float warps[4];
  for (int d = 16; d > 0; d /= 2) v += __shfl_xor_sync(~0u, v, d);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = v;
  __syncthreads();
  v = warps[0] + warps[1] + warps[2] + warps[3];
  __syncthreads();
  // BUG the next sum overwrites this one's parts: __syncthreads(); => ;
  return v;
}
__global__ void layernorm(const float* x, const float* w, const float* b, float* y, int cols) {
  x += (size_t)blockIdx.x * cols, y += (size_t)blockIdx.x * cols;
  float sum = 0, squares = 0;
  for (int c = threadIdx.x; c < cols; c += 128) sum += x[c];
  float mean = block_sum(sum) / cols;
  for (int c = threadIdx.x; c < cols; c += 128) squares += (x[c] - mean) * (x[c] - mean);
  // BUG the variance comes from two moments: (x[c] - mean) * (x[c] - mean) => x[c] * x[c] - mean * mean
  float scale = rsqrtf(block_sum(squares) / cols + 1e-5f);
  // BUG epsilon is ten times too small: 1e-5f => 1e-6f
  for (int c = threadIdx.x; c < cols; c += 128) y[c] = (x[c] - mean) * scale * w[c] + b[c];
}
