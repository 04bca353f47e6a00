#define MAX_N 48

// Solves (G G^T + ridge I) x = b by a Cholesky factorisation. One block takes a system, and one thread a row.
__global__ void cholesky_solve(const float* g, const float* b, float* x, int n, int rank, float ridge) {
  __shared__ float l[MAX_N][MAX_N + 1], diagonal[MAX_N], y[MAX_N];
  const int i = threadIdx.x;
  g += (size_t)blockIdx.x * n * rank;
  for (int j = 0; j <= i; ++j) {
    float sum = i == j ? ridge : 0.f;
    // BUG the ridge is added to every entry: i == j ? ridge : 0.f => ridge
    for (int k = 0; k < rank; ++k) sum += g[i * rank + k] * g[j * rank + k];
    l[i][j] = sum;
  }
  float rhs = b[blockIdx.x * n + i];
  for (int k = 0; k < n; ++k) {
    if (i == k) {
      diagonal[k] = sqrtf(l[k][k]);
      y[k] = rhs / diagonal[k];
    }
    __syncthreads();
    if (i > k) {
      l[i][k] /= diagonal[k];
      rhs -= l[i][k] * y[k];
    }
    __syncthreads();
    // BUG the rows are assumed to fit in one warp: __syncthreads(); => __syncwarp(__activemask());
    for (int j = k + 1; j <= i; ++j) l[i][j] -= l[i][k] * l[j][k];
  }
  for (int k = n - 1; k >= 0; --k) {
    if (i == k) y[k] /= diagonal[k];
    __syncthreads();
    if (i < k) y[i] -= l[k][i] * y[k];
    // BUG the back substitution reads the unwritten triangle: l[k][i] => l[i][k]
  }
  x[blockIdx.x * n + i] = y[i];
}
