__global__ void recur(const float* gate, const float* x, float* h, int steps, int d) {
  int c = blockIdx.x * blockDim.x + threadIdx.x;
  if (c >= d) return;
  float state = 0;
  // BUG the state starts from the output's memory: state = 0 => state = h[c]
  for (int t = 0; t < steps; ++t) {
    float keep = 1.f / (1.f + expf(-gate[t * d + c]));
    state = keep * state + (1.f - keep) * x[t * d + c];
    h[t * d + c] = state;
    // BUG the output is transposed: t * d + c => c * steps + t
  }
}
