__global__ void mish(const float* x, float* y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    // BUG one element too many: i < n => i <= n
    // BUG the second turn skips half: i += gridDim.x * blockDim.x => i += 2 * gridDim.x * blockDim.x
    float v = x[i];
    float softplus = v > 20.f ? v : log1pf(expf(v));
    // BUG the threshold is too low: v > 20.f => v > 2.f
    y[i] = v * tanhf(softplus);
  }
}
