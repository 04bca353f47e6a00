#include <cooperative_groups.h>
namespace cg = cooperative_groups;
__global__ void normalise(const float* x, float* y, int cols) {
  __shared__ float part;
  cg::cluster_group cluster = cg::this_cluster();
  x += blockIdx.y * cols, y += blockIdx.y * cols;
  int first = cluster.block_rank() * 32 + threadIdx.x;
  float squares = 0;
  for (int c = first; c < cols; c += 128) squares += x[c] * x[c];
  for (int d = 16; d > 0; d /= 2) squares += __shfl_xor_sync(~0u, squares, d);
  if (threadIdx.x == 0) part = squares;
  cluster.sync();
  // BUG only the block waits: cluster.sync() => __syncthreads()
  float total = 0;
  for (int rank = 0; rank < 4; ++rank) total += *cluster.map_shared_rank(&part, rank);
  cluster.sync();
  // BUG a block may exit while others read it: cluster.sync(); => ;
  for (int c = first; c < cols; c += 128) y[c] = x[c] / fmaxf(sqrtf(total), 1e-12f);
}
