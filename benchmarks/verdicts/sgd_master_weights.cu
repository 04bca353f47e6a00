#include <cuda_fp16.h>

// Nesterov SGD on f32 master weights, with loss-scaled f16 gradients and an f16 copy for the model.
__global__ void sgd_step(float* master, float* velocity, __half* model, const __half* grad, int n,
                         float lr, float momentum, float weight_decay, float inv_scale) {
  constexpr int ILP = 4;
  const int base = blockIdx.x * blockDim.x * ILP + threadIdx.x;
  // BUG the blocks overlap: blockDim.x * ILP => blockDim.x
#pragma unroll
  for (int ii = 0; ii < ILP; ii++) {
    const int i = base + ii * blockDim.x;
    if (i >= n) break;
    float w = master[i];
    float g = __half2float(grad[i]) * inv_scale + weight_decay * w;
    // BUG the decay is unscaled along with the gradient: __half2float(grad[i]) * inv_scale + weight_decay * w => (__half2float(grad[i]) + weight_decay * w) * inv_scale
    const float v = momentum * velocity[i] + g;
    w -= lr * (g + momentum * v);
    velocity[i] = v;
    master[i] = w;
    // BUG the master copy is rounded to half: = w; => = __half2float(__float2half(w));
    model[i] = __float2half(w);
  }
}
