// Evaluates a Chebyshev series on [-1, 1] by Clenshaw's recurrence.
__global__ void chebyshev_series(const float* x, const float* coeffs, float* y, int n, int terms) {
  extern __shared__ float c[];
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  for (int k = threadIdx.x; k < terms; k += blockDim.x) c[k] = coeffs[k];
  // BUG threads past the end load no coefficients: k < terms => i < n && k < terms
  __syncthreads();
  if (i >= n) return;
  const float t = x[i];
  float b1 = 0.f, b2 = 0.f;
  for (int k = terms - 1; k >= 1; --k) {
    // BUG the count of terms is taken for the degree: k = terms - 1 => k = terms
    const float b0 = fmaf(2.f * t, b1, c[k] - b2);
    b2 = b1;
    b1 = b0;
  }
  y[i] = fmaf(t, b1, c[0] - b2);
  // BUG the first coefficient is halved: c[0] => 0.5f * c[0]
}
