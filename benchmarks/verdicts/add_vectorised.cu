#include <cstdint>
__global__ void add(const float* a, const float* b, float* c, int n) {
  int i = (blockIdx.x * blockDim.x + threadIdx.x) * 4;
  bool aligned = ((uintptr_t)a | (uintptr_t)b | (uintptr_t)c) % 16 == 0;
  if (aligned && i + 3 < n) {
    // BUG the last vector overruns: i + 3 < n => i + 2 < n
    float4 u = *(const float4*)(a + i), v = *(const float4*)(b + i);
    *(float4*)(c + i) = make_float4(u.x + v.x, u.y + v.y, u.z + v.z, u.w + v.w);
    // BUG a wrong component: u.w + v.w => u.w + v.z
  } else {
    for (int k = i; k < min(i + 4, n); ++k) c[k] = a[k] + b[k];
    // BUG the scalar path drops its fourth element: i + 4 => i + 3
  }
}
