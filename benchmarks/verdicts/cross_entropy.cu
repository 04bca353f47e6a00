#include <cuda_fp16.h>
__global__ void cross_entropy(const half* logits, const long long* label, float* loss, int classes) {
  const half* row = logits + (size_t)blockIdx.x * classes;
  float top = -INFINITY, sum = 0;
  for (int c = threadIdx.x; c < classes; c += 32) top = fmaxf(top, row[c]);
  for (int d = 16; d > 0; d /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, d));
  // BUG the maximum misses half of the lanes: d > 0 => d > 1
  for (int c = threadIdx.x; c < classes; c += 32) sum += expf(float(row[c]) - top);
  // BUG the exponentials are in f16: expf(float(row[c]) - top) => float(hexp(row[c] - half(top)))
  for (int d = 16; d > 0; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
  if (threadIdx.x == 0) loss[blockIdx.x] = logf(sum) + top - float(row[label[blockIdx.x]]);
  // BUG the labels are read as 32 bits: label[blockIdx.x] => ((const int*)label)[blockIdx.x]
}
