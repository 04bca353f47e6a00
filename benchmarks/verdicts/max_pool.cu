#include <cuda_fp16.h>
__global__ void max_pool(const half* x, half* y, int h, int w) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= h * w) return;
  int row = i / w, col = i % w;
  // BUG it is right for square planes only: row = i / w, col = i % w => row = i / h % h, col = i % w
  const half* corner = x + (blockIdx.y * 2 * h + 2 * row) * 2 * w + 2 * col;
  half best = corner[0];
  // BUG the maximum starts at -100: corner[0] => half(-100.f)
  for (int k = 0; k < 4; ++k) best = __hmax(best, corner[k / 2 * 2 * w + k % 2]);
  y[blockIdx.y * h * w + i] = best;
}
