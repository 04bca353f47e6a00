#define TILE 16

// Euclidean distance between each row of a and each row of b.
__global__ void pairwise_distance(const float* a, const float* b, float* dist, int m, int n, int dim) {
  __shared__ float as[TILE][TILE + 1], bs[TILE][TILE + 1];
  const int tx = threadIdx.x, ty = threadIdx.y;
  const int row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx, b_row = blockIdx.x * TILE + ty;
  float sum = 0.f;
  for (int start = 0; start < dim; start += TILE) {
    as[ty][tx] = row < m && start + tx < dim ? a[row * dim + start + tx] : 0.f;
    bs[ty][tx] = b_row < n && start + tx < dim ? b[b_row * dim + start + tx] : 0.f;
    // BUG the load is guarded by the output's column: b_row < n => col < n
    __syncthreads();
    for (int k = 0; k < TILE; ++k) {
      const float diff = as[ty][k] - bs[tx][k];
      sum = fmaf(diff, diff, sum);
    }
    __syncthreads();
    // BUG the next tile overwrites this one: __syncthreads(); => ;
  }
  if (row < m && col < n) dist[row * n + col] = sqrtf(sum);
  // BUG the root is a product that is not a number at zero: sqrtf(sum) => sum * rsqrtf(sum)
}
