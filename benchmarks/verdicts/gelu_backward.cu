#include <cuda_bf16.h>

#define GELU_SCALE 0.7978845608028654f

struct alignas(16) Pack {
    __nv_bfloat16 v[8];
};

__device__ __forceinline__ __nv_bfloat16 gelu_grad(__nv_bfloat16 xb, __nv_bfloat16 dy) {
    float x = __bfloat162float(xb);
    float arg = GELU_SCALE * (x + 0.044715f * x * x * x);
    float t = tanhf(arg);
    // BUG tanh is built from exponentials that overflow: tanhf(arg) => (expf(2.0f * arg) - 1.0f) / (expf(2.0f * arg) + 1.0f)
    float c = coshf(arg);
    float local = 0.5f * (1.0f + t) + 0.5f * x / (c * c) * GELU_SCALE * (1.0f + 3.0f * 0.044715f * x * x);
    // BUG the cubic's derivative has no factor of three: 3.0f * 0.044715f => 0.044715f
    return __float2bfloat16(local * __bfloat162float(dy));
}

__global__ void gelu_backward(__nv_bfloat16* dinp, const __nv_bfloat16* inp, const __nv_bfloat16* dout, int n) {
    size_t idx = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * 8;
    if (idx + 8 <= n) {
    // BUG the last partial pack takes the vector path: idx + 8 <= n => idx < n
        Pack x = *reinterpret_cast<const Pack*>(inp + idx);
        Pack dy = *reinterpret_cast<const Pack*>(dout + idx);
        Pack dx;
#pragma unroll
        for (int k = 0; k < 8; ++k) dx.v[k] = gelu_grad(x.v[k], dy.v[k]);
        *reinterpret_cast<Pack*>(dinp + idx) = dx;
    } else {
        for (size_t i = idx; i < n; ++i) dinp[i] = gelu_grad(inp[i], dout[i]);
    }
}
