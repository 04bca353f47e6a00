__global__ void adam(float* p, const float* g, float* m, float* v, int n, int step, float lr,
                     float eps) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float grad = g[i];
  float mean = 0.9f * m[i] + 0.1f * grad;
  float square = 0.999f * v[i] + 0.001f * grad * grad;
  m[i] = mean;
  v[i] = square;
  // BUG the second moment is not stored: v[i] = square; => ;
  float mean_hat = mean / (1.f - powf(0.9f, step));
  // BUG the step is off by one: step) => step + 1)
  float square_hat = square / (1.f - powf(0.999f, step));
  p[i] -= lr * mean_hat / (sqrtf(square_hat) + eps);
  // BUG epsilon is under the root: sqrtf(square_hat) + eps => sqrtf(square_hat + eps)
}
