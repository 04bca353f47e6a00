__global__ void convolve(const float* x, const float* weights, float* y, int channels, int h, int w) {
  __shared__ float tile[18][18];
  int col = blockIdx.x * 16 + threadIdx.x, row = blockIdx.y * 16 + threadIdx.y;
  float sum = 0;
  for (int c = 0; c < channels; ++c) {
    for (int k = threadIdx.y * 16 + threadIdx.x; k < 18 * 18; k += 256) {
      int r = blockIdx.y * 16 + k / 18 - 1, q = blockIdx.x * 16 + k % 18 - 1;
      bool inside = r >= 0 && r < h && q >= 0 && q < w;
      // BUG the right edge takes the next row's start: q < w => (q < w || (q == w && r + 1 < h))
      tile[k / 18][k % 18] = inside ? x[(c * h + r) * w + q] : 0.f;
    }
    __syncthreads();
    for (int i = 0; i < 3; ++i)
      for (int j = 0; j < 3; ++j) sum += tile[threadIdx.y + i][threadIdx.x + j] * weights[c * 9 + i * 3 + j];
      // BUG the filter is transposed: i * 3 + j => j * 3 + i
    __syncthreads();
    // BUG the next channel overwrites the tile: __syncthreads(); => ;
  }
  if (row < h && col < w) y[row * w + col] = sum;
}
