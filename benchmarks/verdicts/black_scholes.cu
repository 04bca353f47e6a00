__global__ void price(const float* spot, const float* strike, const float* years, float* call, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const float rate = 0.02f, volatility = 0.3f;
  float spread = volatility * sqrtf(years[i]);
  float d1 = (__logf(spot[i] / strike[i]) + (rate + 0.5f * volatility * volatility) * years[i]) / spread;
  // BUG an integer half: 0.5f * => 1 / 2 *
  call[i] = spot[i] * normcdff(d1) - strike[i] * __expf(-rate * years[i]) * normcdff(d1 - spread);
  // BUG the discount is linear: __expf(-rate * years[i]) => 1.f / (1.f + rate * years[i])
}
