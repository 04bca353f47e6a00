#include <cuda_bf16.h>
#include <cuda_fp8.h>
__global__ void quantise(const __nv_bfloat16* x, __nv_fp8_e4m3* q, float scale, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float v = fminf(fmaxf(float(x[i]) * scale, -448.f), 448.f);
  // BUG the limit is that of another e4m3: , 448.f) => , 240.f)
  // BUG the scale is fixed: * scale => * 16.f
  q[i].__x = __nv_cvt_float_to_fp8(v, __NV_SATFINITE, __NV_E4M3);
  // BUG the other format: __NV_E4M3 => __NV_E5M2
}
