#define MAX_RADIUS 8

// Gaussian blur with replicated borders. Each block computes the weights from sigma.
__global__ void gaussian_blur(const float* src, float* dst, int height, int width, int radius, float sigma) {
  __shared__ float weight[2 * MAX_RADIUS + 1];
  const int tid = threadIdx.y * blockDim.x + threadIdx.x;
  if (tid <= 2 * radius) {
    const float d = tid - radius;
    weight[tid] = __expf(-d * d / (2.f * sigma * sigma));
    // BUG sigma is taken for the variance: 2.f * sigma * sigma => 2.f * sigma
  }
  __syncthreads();
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  float sum = 0.f, total = 0.f;
  for (int dy = -radius; dy <= radius; ++dy) {
    // BUG the last row of taps is left out: dy <= radius => dy < radius
    const int yy = min(max(y + dy, 0), height - 1);
    // BUG rows are clamped to the width: height - 1 => width - 1
    for (int dx = -radius; dx <= radius; ++dx) {
      const int xx = min(max(x + dx, 0), width - 1);
      const float w = weight[dy + radius] * weight[dx + radius];
      sum += w * src[yy * width + xx];
      total += w;
    }
  }
  dst[y * width + x] = sum / total;
}
