#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

namespace ops {
struct Shape {
  int rows, cols;
};

struct alignas(16) Job {
  bool is_negated;
  const float* __restrict__ source;
  Shape shape;
  alignas(8) int16_t steps[2];
  float* target_;
  __device__ int size() const { return shape.rows * shape.cols; }
};

__global__ void shift(Job job, int2 more) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= job.size()) return;
  const float x = job.is_negated ? -job.source[i] : job.source[i];
  job.target_[i] = x + job.steps[0] + 2 * job.steps[1] + 4 * more.x + 8 * more.y;
}

using Count = unsigned;

__global__ void scale(half* x, half factor, Count n) {
  const Count i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = x[i] * factor;
}

__global__ void scale(__nv_bfloat16* x, __nv_bfloat16 factor, Count n) {
  const Count i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] = x[i] * factor;
}
}  // namespace ops
