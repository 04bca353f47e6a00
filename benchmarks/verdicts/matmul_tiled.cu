__global__ void matmul(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float as[16][16], bs[16][16];
  int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * 16 + ty, col = blockIdx.x * 16 + tx;
  float sum = 0;
  for (int t = 0; t < (k + 15) / 16; ++t) {
    // BUG the last partial tile is dropped: (k + 15) / 16 => k / 16
    as[ty][tx] = row < m && t * 16 + tx < k ? a[row * k + t * 16 + tx] : 0.f;
    bs[ty][tx] = col < n && t * 16 + ty < k ? b[(t * 16 + ty) * n + col] : 0.f;
    // BUG b's stride is m: * n + col => * m + col
    __syncthreads();
    for (int i = 0; i < 16; ++i) sum += as[ty][i] * bs[i][tx];
    __syncthreads();
    // BUG the next tile overwrites this one: __syncthreads(); => ;
  }
  if (row < m && col < n) c[row * n + col] = sum;
}
