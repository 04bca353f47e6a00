constexpr int BM = 32, BN = 32, BK = 8, TM = 4, TN = 4;
constexpr int NUM_THREADS = BM * BN / (TM * TN);

// C = alpha * A @ B + beta * C, with a 4 x 4 tile of C in each thread's registers.
__global__ void __launch_bounds__(NUM_THREADS)
    sgemm2DBlocktiling(int M, int N, int K, float alpha, const float *A, const float *B, float beta, float *C) {
  __shared__ float As[BK][BM];
  __shared__ float Bs[BK][BN];
  const int rowBase = blockIdx.y * BM, colBase = blockIdx.x * BN;
  const int threadRow = threadIdx.x / (BN / TN), threadCol = threadIdx.x % (BN / TN);

  float acc[TM][TN] = {};
  for (int k0 = 0; k0 < K; k0 += BK) {
    // BUG a partial last slice of K is dropped: k0 < K => k0 + BK <= K
    for (int i = threadIdx.x; i < BM * BK; i += NUM_THREADS) {
      const int r = rowBase + i / BK, k = k0 + i % BK;
      As[i % BK][i / BK] = (r < M && k < K) ? A[(size_t)r * K + k] : 0.0f;
      // BUG A is read past the end of its rows: (r < M && k < K) => (r < M)
    }
    for (int i = threadIdx.x; i < BK * BN; i += NUM_THREADS) {
      const int k = k0 + i / BN, c = colBase + i % BN;
      Bs[i / BN][i % BN] = (k < K && c < N) ? B[(size_t)k * N + c] : 0.0f;
    }
    __syncthreads();

    for (int dotIdx = 0; dotIdx < BK; ++dotIdx) {
      float regM[TM], regN[TN];
      for (int i = 0; i < TM; ++i) regM[i] = As[dotIdx][threadRow * TM + i];
      for (int j = 0; j < TN; ++j) regN[j] = Bs[dotIdx][threadCol * TN + j];
      for (int i = 0; i < TM; ++i)
        for (int j = 0; j < TN; ++j) acc[i][j] += regM[i] * regN[j];
    }
    __syncthreads();
  }

  for (int i = 0; i < TM; ++i) {
    for (int j = 0; j < TN; ++j) {
      const int r = rowBase + threadRow * TM + i, c = colBase + threadCol * TN + j;
      if (r < M && c < N) {
        float *out = C + (size_t)r * N + c;
        // BUG the leading dimension of C is M: r * N => r * M
        *out = alpha * acc[i][j] + beta * *out;
      }
    }
  }
}
