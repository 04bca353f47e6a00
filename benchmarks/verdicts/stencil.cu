__global__ void stencil(const float* x, float* y, int n) {
  __shared__ float tile[128 + 6];
  // BUG no room for the right halo: 128 + 6 => 128 + 3
  int t = threadIdx.x, i = blockIdx.x * 128 + t;
  tile[t + 3] = i < n ? x[i] : 0.f;
  // BUG the tile's end is left unwritten: tile[t + 3] = i < n ? x[i] : 0.f => if (i < n) tile[t + 3] = x[i]
  if (t < 3) {
    tile[t] = i >= 3 ? x[i - 3] : 0.f;
    tile[t + 131] = i + 128 < n ? x[i + 128] : 0.f;
    // BUG the halo misses the last element: i + 128 < n => i + 129 < n
  }
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < 7; ++k) sum += tile[t + k];
  if (i < n) y[i] = sum;
}
