#define STATE 16
#define LOG2E 1.4426950408889634f

// Mamba's selective scan. A thread takes one channel and keeps its state in registers.
__global__ void selective_scan(const float* u, const float* delta, const float* A, const float* B, const float* C,
                               const float* D, float* y, int length, int dim) {
  const int d = blockIdx.x * blockDim.x + threadIdx.x;
  if (d >= dim) return;
  // BUG one thread past the last channel runs: d >= dim => d > dim
  float a[STATE], h[STATE];
  for (int s = 0; s < STATE; ++s) {
    a[s] = A[d * STATE + s] * LOG2E;
    // BUG log2 of e has four digits: LOG2E => 1.443f
    h[s] = 0.f;
  }
  for (int t = 0; t < length; ++t) {
    const float raw = delta[t * dim + d], x = u[t * dim + d];
    const float dt = raw <= 20.f ? log1pf(expf(raw)) : raw;
    // BUG softplus overflows for a large step: raw <= 20.f ? log1pf(expf(raw)) : raw => log1pf(expf(raw))
    float out = D[d] * x;
#pragma unroll
    for (int s = 0; s < STATE; ++s) {
      h[s] = exp2f(dt * a[s]) * h[s] + dt * x * B[t * STATE + s];
      out += h[s] * C[t * STATE + s];
    }
    y[t * dim + d] = out;
  }
}
