__device__ float block_sum(float v) {
  __shared__ float partial[4];
  for (int m = 16; m > 0; m >>= 1) v += __shfl_xor_sync(0xffffffff, v, m);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  v = partial[0] + partial[1] + partial[2] + partial[3];
  __syncthreads();
  // BUG the next sum overwrites this one: __syncthreads(); => ;
  return v;
}

// One block of 128 threads for each row. The statistics are recomputed.
__global__ void layernorm_backward(const float* dy, const float* x, const float* gamma, float* dx, float* dgamma,
                                   float* dbeta, int cols, float eps) {
  const size_t base = (size_t)blockIdx.x * cols;
  dy += base, x += base, dx += base;
  float sum = 0.f;
  for (int i = threadIdx.x; i < cols; i += 128) sum += x[i];
  const float mean = block_sum(sum) / cols;
  float squares = 0.f;
  for (int i = threadIdx.x; i < cols; i += 128) squares += (x[i] - mean) * (x[i] - mean);
  const float rstd = rsqrtf(block_sum(squares) / cols + eps);
  // BUG epsilon is added outside the root: rsqrtf(block_sum(squares) / cols + eps) => 1.f / (sqrtf(block_sum(squares) / cols) + eps)
  float c1 = 0.f, c2 = 0.f;
  for (int i = threadIdx.x; i < cols; i += 128) {
    const float g = dy[i] * gamma[i];
    c1 += g;
    c2 += g * (x[i] - mean) * rstd;
  }
  c1 = block_sum(c1) / cols;
  c2 = block_sum(c2) / cols;
  for (int i = threadIdx.x; i < cols; i += 128) {
    const float norm = (x[i] - mean) * rstd;
    dx[i] = (dy[i] * gamma[i] - c1 - norm * c2) * rstd;
    atomicAdd(&dgamma[i], dy[i] * norm);
    atomicAdd(&dbeta[i], dy[i]);
    // BUG the rows add to the bias gradient without atomics: atomicAdd(&dbeta[i], dy[i]) => dbeta[i] += dy[i]
  }
}
