__global__ void fft(const float2* x, float2* y) {
  __shared__ float2 data[256];
  int t = threadIdx.x;
  for (int i = t; i < 256; i += 128) data[__brev(i) >> 24] = x[blockIdx.x * 256 + i];
  for (int span = 1; span < 256; span *= 2) {
    __syncthreads();
    // BUG the first step does not wait for the loads: __syncthreads(); => if (span > 1) __syncthreads();
    int k = t % span, i = t / span * 2 * span + k;
    float s, c;
    sincosf(-3.14159265f * k / span, &s, &c);
    // BUG pi has three digits: 3.14159265f => 3.14f
    // BUG the inverse's sign: -3.14159265f => 3.14159265f
    float2 a = data[i], b = data[i + span];
    float2 turned = {b.x * c - b.y * s, b.x * s + b.y * c};
    data[i] = {a.x + turned.x, a.y + turned.y};
    data[i + span] = {a.x - turned.x, a.y - turned.y};
  }
  __syncthreads();
  for (int i = t; i < 256; i += 128) y[blockIdx.x * 256 + i] = data[i];
}
