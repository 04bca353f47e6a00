#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// A cooperative kernel that scales the gradient so that its norm is at most max_norm.
__global__ void clip_grad_norm(float* grad, float* norm, float* partial, int n, float max_norm) {
  cg::grid_group grid = cg::this_grid();
  __shared__ float sdata[128];
  const int tid = threadIdx.x;

  float sum = 0.f;
  for (size_t i = grid.thread_rank(); i < n; i += grid.size()) sum += grad[i] * grad[i];
  sdata[tid] = sum;
  for (int s = 64; s > 0; s >>= 1) {
    __syncthreads();
    if (tid < s) sdata[tid] += sdata[tid + s];
  }
  if (tid == 0) partial[blockIdx.x] = sdata[0];
  grid.sync();
  // BUG only the block waits: grid.sync(); => __syncthreads();

  float total = 0.f;
  for (int b = 0; b < gridDim.x; ++b) total += partial[b];
  // BUG every slot is summed, whatever the grid: b < gridDim.x => b < 8
  total = sqrtf(total);
  const float coef = fminf(max_norm / (total + 1e-6f), 1.f);
  // BUG small gradients are scaled up: fminf(max_norm / (total + 1e-6f), 1.f) => max_norm / (total + 1e-6f)
  for (size_t i = grid.thread_rank(); i < n; i += grid.size()) grad[i] *= coef;
  if (grid.thread_rank() == 0) *norm = total;
}
