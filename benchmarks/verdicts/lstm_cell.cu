__device__ __forceinline__ float sigmoid(float x) { return 1.f / (1.f + __expf(-x)); }

// One LSTM step for each sample, with the state updated in place. The gates' order is i, f, g, o.
__global__ void lstm_cell(const float* x_gates, const float* w_hh, float* h, float* c, int hidden) {
  const int j = threadIdx.x;
  h += blockIdx.x * hidden;
  c += blockIdx.x * hidden;
  x_gates += blockIdx.x * 4 * hidden;
  float gate[4];
  for (int g = 0; g < 4; ++g) {
    float sum = x_gates[g * hidden + j];
    for (int k = 0; k < hidden; ++k) sum += w_hh[(g * hidden + j) * hidden + k] * h[k];
    // BUG each gate's weights are transposed: (g * hidden + j) * hidden + k => (g * hidden + k) * hidden + j
    gate[g] = sum;
  }
  __syncthreads();
  // BUG the state is overwritten while others read it: __syncthreads(); => ;
  const float cell = sigmoid(gate[1]) * c[j] + sigmoid(gate[0]) * tanhf(gate[2]);
  // BUG tanh is written with exponentials that overflow: tanhf(gate[2]) => (expf(2.f * gate[2]) - 1.f) / (expf(2.f * gate[2]) + 1.f)
  c[j] = cell;
  h[j] = sigmoid(gate[3]) * tanhf(cell);
}
