#include <cuda_fp16.h>

// Classifier-free guidance and an Euler step of the latent, in half precision, two elements at a time.
__global__ void guidance_half2(const half* latent, const half* cond, const half* uncond, half* stepped, int n,
                               float guidance, float step) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const half2 g = __float2half2_rn(guidance), dt = __float2half2_rn(step);
  // BUG only the low lane gets the guidance: __float2half2_rn(guidance) => __floats2half2_rn(guidance, 0.f)
  if (i < n / 2) {
    // BUG the last pair overruns an odd length: n / 2 => (n + 1) / 2
    const half2 c = reinterpret_cast<const half2*>(cond)[i], u = reinterpret_cast<const half2*>(uncond)[i];
    const half2 noise = __hfma2(g, __hsub2(c, u), u);
    reinterpret_cast<half2*>(stepped)[i] = __hfma2(dt, noise, reinterpret_cast<const half2*>(latent)[i]);
  }
  if (i == 0 && n % 2) {
    const half noise = __hfma(__low2half(g), __hsub(cond[n - 1], uncond[n - 1]), uncond[n - 1]);
    // BUG the tail extrapolates from the conditional prediction: ), uncond[n - 1]); => ), cond[n - 1]);
    stepped[n - 1] = __hfma(__low2half(dt), noise, latent[n - 1]);
  }
}
