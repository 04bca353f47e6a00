__global__ void bce(const float* x, const float* label, float* loss, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float v = x[i];
  loss[i] = fmaxf(v, 0.f) - v * label[i] + log1pf(expf(-fabsf(v)));
  // BUG the form that overflows: fmaxf(v, 0.f) - v * label[i] + log1pf(expf(-fabsf(v))) => log1pf(expf(v)) - v * label[i]
  // BUG the integer absolute value: fabsf(v) => (float)abs((int)v)
}
