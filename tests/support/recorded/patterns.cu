// One warp reads global or shared memory at a stride, in words, pairs or fours.
__global__ void patterns(const float* x, float* y, int mode, int stride, int shift) {
  __shared__ __align__(16) float tile[2048];
  const int at = threadIdx.x * stride + shift;
  if (mode >= 2) {
    for (int i = threadIdx.x; i < 2048; i += 32) static_cast<volatile float*>(tile)[i] = i;
    __syncthreads();
  }
  float4 v = {};
  if (mode == 0) v.x = x[at];
  if (mode == 1) v = reinterpret_cast<const float4*>(x)[at];
  if (mode == 2) v.x = tile[at];
  if (mode == 3) reinterpret_cast<float2&>(v) = reinterpret_cast<float2*>(tile)[at];
  if (mode == 4) v = reinterpret_cast<float4*>(tile)[at];
  y[threadIdx.x] = v.x + v.y + v.z + v.w;
}
