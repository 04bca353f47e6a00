__global__ void quantise(const float* x, signed char* q, float* scale, int cols) {
  x += blockIdx.x * cols, q += blockIdx.x * cols;
  float top = 0;
  for (int c = threadIdx.x; c < cols; c += 32) top = fmaxf(top, fabsf(x[c]));
  // BUG no absolute value: fabsf(x[c]) => x[c]
  for (int d = 16; d > 0; d /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, d));
  float inverse = 127.f / top;
  for (int c = threadIdx.x; c < cols; c += 32) q[c] = __float2int_rn(x[c] * inverse);
  // BUG it truncates: __float2int_rn => __float2int_rz
  // BUG negative values round up: __float2int_rn(x[c] * inverse) => int(x[c] * inverse + 0.5f)
  if (threadIdx.x == 0) scale[blockIdx.x] = top / 127.f;
}
