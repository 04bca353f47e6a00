// Integrates each column of samples over an uneven grid by the trapezoid rule, with a compensated sum.
__global__ void trapezoid_kahan(const float* y, const float* t, float* area, int samples, int channels) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= channels) return;
  float sum = 0.f, lost = 0.f, previous = y[c];
  // BUG the first sample is taken for zero: previous = y[c] => previous = 0.f
  for (int i = 1; i < samples; ++i) {
    // BUG the loop reads one sample too many: i < samples => i <= samples
    const float current = y[(size_t)i * channels + c];
    const float term = 0.5f * (current + previous) * (t[i] - t[i - 1]) - lost;
    // BUG the grid is assumed to be even: t[i] - t[i - 1] => t[1] - t[0]
    const float next = sum + term;
    lost = (next - sum) - term;
    sum = next;
    previous = current;
  }
  area[c] = sum;
}
