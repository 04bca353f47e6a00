#include <cuda_fp16.h>
__global__ void split(const half* q, const half* k, const half* v, float* parts, float* lse, int length) {
  int head = blockIdx.y, lane = threadIdx.x, end = min(length, (blockIdx.x + 1) * 32);
  // BUG the last split runs past the keys: min(length, (blockIdx.x + 1) * 32) => (blockIdx.x + 1) * 32
  float query = float(q[head * 32 + lane]) * rsqrtf(32.f), top = -INFINITY, total = 0, sum = 0;
  for (int t = blockIdx.x * 32; t < end; ++t) {
    float score = query * float(k[(head * length + t) * 32 + lane]);
    for (int d = 16; d > 0; d /= 2) score += __shfl_xor_sync(~0u, score, d);
    float next = fmaxf(top, score), fade = __expf(top - next), weight = __expf(score - next);
    total = total * fade + weight;
    sum = sum * fade + weight * float(v[(head * length + t) * 32 + lane]);
    top = next;
  }
  int part = head * gridDim.x + blockIdx.x;
  parts[part * 32 + lane] = sum / total;
  if (lane == 0) lse[part] = top + __logf(total);
  // BUG the logarithm has base 2: __logf => __log2f
}
__global__ void merge(const float* parts, const float* lse, half* o, int splits) {
  lse += blockIdx.x * splits, parts += blockIdx.x * splits * 32;
  float top = -INFINITY, total = 0, sum = 0;
  for (int s = 0; s < splits; ++s) top = fmaxf(top, lse[s]);
  // BUG the first split stands for the maximum: fmaxf(top, lse[s]) => lse[0]
  for (int s = 0; s < splits; ++s) {
    float weight = __expf(lse[s] - top);
    total += weight, sum += weight * parts[s * 32 + threadIdx.x];
  }
  o[blockIdx.x * 32 + threadIdx.x] = sum / total;
}
