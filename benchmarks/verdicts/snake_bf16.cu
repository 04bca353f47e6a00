#include <cuda_bf16.h>

// The vocoders' Snake activation, x + sin(alpha x)^2 / alpha, with one alpha for each channel.
__global__ void snake_bf16(const __nv_bfloat16* x, const float* alpha, __nv_bfloat16* y, int channels, int length) {
  const int row = blockIdx.x;
  const float a = alpha[row % channels];
  // BUG alpha is indexed by the batch too: row % channels => row
  const float inverse = __fdividef(1.f, a + 1e-9f);
  for (int t = threadIdx.x; t < length; t += blockDim.x) {
    const float v = __bfloat162float(x[(size_t)row * length + t]);
    const float s = __sinf(a * v);
    // BUG the sine's argument lacks alpha: a * v => v
    y[(size_t)row * length + t] = __float2bfloat16(v + inverse * s * s);
    // BUG the result is truncated to bf16: __float2bfloat16( => __float2bfloat16_rz(
  }
}
