__global__ void welford(const float* x, float* mean, float* variance, int cols) {
  float n = 0, mu = 0, m2 = 0;
  for (int c = threadIdx.x; c < cols; c += 32) {
    float v = x[(size_t)blockIdx.x * cols + c], delta = v - mu;
    n += 1;
    mu += delta / n;
    m2 += delta * (v - mu);
    // BUG the old deviation twice: (v - mu) => delta
  }
  for (int d = 16; d > 0; d /= 2) {
    float n2 = __shfl_down_sync(~0u, n, d), mu2 = __shfl_down_sync(~0u, mu, d);
    float other = __shfl_down_sync(~0u, m2, d), both = n + n2, delta = mu2 - mu;
    float share = both > 0 ? n2 / both : 0.f;
    // BUG two empty lanes divide by zero: both > 0 ? n2 / both : 0.f => n2 / both
    m2 += other + delta * delta * n * share;
    mu += delta * share;
    n = both;
  }
  if (threadIdx.x == 0) mean[blockIdx.x] = mu, variance[blockIdx.x] = m2 / cols;
  // BUG the sample's variance: m2 / cols => m2 / (cols - 1)
}
