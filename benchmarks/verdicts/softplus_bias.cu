// The step size of a selective state space layer, softplus(dt + bias).
template <typename T>
__device__ __forceinline__ T softplus(T v) {
  return v <= T(20) ? log1pf(expf(v)) : v;
  // BUG large inputs overflow: v <= T(20) ? log1pf(expf(v)) : v => log1pf(expf(v))
}

extern "C" __global__ void softplus_bias(const float* __restrict__ dt, const float* __restrict__ bias,
                                         float* __restrict__ y, int batch, int dim, int length) {
  const long long total = 1LL * batch * dim * length;
  const long long step = 1LL * gridDim.x * blockDim.x;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < total; i += step) {
    // BUG the loop strides by the whole problem, so a capped grid leaves work undone: i += step => i += total
    const int channel = (i / length) % dim;
    // BUG the channel does not wrap for the second sample: (i / length) % dim => i / length
    y[i] = softplus(dt[i] + bias[channel]);
  }
}
