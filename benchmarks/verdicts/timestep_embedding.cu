// Diffusion timestep embedding, cosines first. An odd width gets a last column of zeros.
__global__ void timestep_embedding(const float* timesteps, float* emb, int dim, float max_period) {
  const int half_dim = dim / 2;
  const int j = blockIdx.x * blockDim.x + threadIdx.x;
  float* row = emb + (size_t)blockIdx.y * dim;
  if (dim % 2 != 0 && j == 0) row[dim - 1] = 0.f;
  // BUG the padding column of an odd width is never written: row[dim - 1] = 0.f; => ;
  if (j >= half_dim) return;
  const float freq = expf(-logf(max_period) * j / half_dim);
  // BUG the frequencies follow the other convention: j / half_dim => j / (half_dim - 1)
  const float arg = timesteps[blockIdx.y] * freq;
  // BUG the timestep is truncated to an integer: timesteps[blockIdx.y] => (int)timesteps[blockIdx.y]
  row[j] = cosf(arg);
  row[j + half_dim] = sinf(arg);
}
