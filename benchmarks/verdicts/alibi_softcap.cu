#include <cuda_fp16.h>

// Causal attention probabilities from raw scores, with a soft cap and then ALiBi. One warp takes a row.
__device__ float logit(half score, float scale, float cap, float slope, int distance) {
  return cap * tanhf(__half2float(score) * scale / cap) - slope * distance;
  // BUG the soft cap is a hard clamp: tanhf(__half2float(score) * scale / cap) => fminf(fmaxf(__half2float(score) * scale / cap, -1.f), 1.f)
}

__global__ void alibi_softcap(const half* scores, half* probs, int heads, int length, float scale, float cap) {
  const int query = blockIdx.x, head = blockIdx.y, lane = threadIdx.x;
  const size_t base = ((size_t)head * length + query) * length;
  const float slope = exp2f(-8.f * (head + 1) / heads);
  // BUG the slope's exponent is divided as an integer: -8.f => -8
  float top = -INFINITY;
  for (int j = lane; j <= query; j += 32) top = fmaxf(top, logit(scores[base + j], scale, cap, slope, query - j));
  for (int m = 16; m > 0; m >>= 1) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, m));
  float sum = 0.f;
  for (int j = lane; j <= query; j += 32) sum += __expf(logit(scores[base + j], scale, cap, slope, query - j) - top);
  for (int m = 16; m > 0; m >>= 1) sum += __shfl_xor_sync(0xffffffff, sum, m);
  const float inverse = __fdividef(1.f, sum);
  for (int j = lane; j < length; j += 32) {
    // BUG the masked positions are never written: j < length => j <= query
    const float p = j <= query ? __expf(logit(scores[base + j], scale, cap, slope, query - j) - top) * inverse : 0.f;
    probs[base + j] = __float2half(p);
  }
}
