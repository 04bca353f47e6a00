#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cub/block/block_reduce.cuh>

namespace cg = cooperative_groups;

namespace stats {
template <typename T, int THREADS = 64>
__global__ void __launch_bounds__(THREADS) total(const T* x, T* sum, size_t n) {
  using Reduce = cub::BlockReduce<T, THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  const size_t i = (size_t)blockIdx.x * THREADS + threadIdx.x;
  const T part = Reduce(storage).Sum(i < n ? x[i] : T(0));
  if (threadIdx.x == 0) atomicAdd(sum, part);
}

namespace {
__global__ void row_sums(float* x, float* y, int rows, int cols) {
  extern __shared__ float parts[];
  const auto block = cg::this_thread_block();
  const auto warp = cg::tiled_partition<32>(block);
  float sum = 0;
  for (int c = threadIdx.x; c < cols; c += blockDim.x) sum += x[blockIdx.x * cols + c];
  sum = cg::reduce(warp, sum, cg::plus<float>());
  if (warp.thread_rank() == 0) parts[warp.meta_group_rank()] = sum;
  block.sync();
  if (threadIdx.x != 0) return;
  for (int w = 1; w < warp.meta_group_size(); ++w) sum += parts[w];
  y[blockIdx.x] = sum;
}
}  // namespace

void launch(float* x, float* y, int height, int width, cudaStream_t stream) {
  dim3 block(128), grid(height);
  const size_t shared = block.x / 32 * sizeof(float);
  row_sums<<<grid, block, shared, stream>>>(x, y, height, width);
}
}  // namespace stats
