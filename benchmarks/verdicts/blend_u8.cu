#include <cstdint>
__global__ void blend(const uint8_t* a, const uint8_t* b, uint8_t* mean, uint8_t* total, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int sum = a[i] + b[i];
  // BUG the sum is kept in a byte: int sum => uint8_t sum
  mean[i] = (sum + 1) >> 1;
  total[i] = sum > 255 ? 255 : sum;
  // BUG it saturates one too late: sum > 255 => sum > 256
}
