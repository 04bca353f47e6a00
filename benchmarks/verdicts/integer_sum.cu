#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
namespace cg = cooperative_groups;
__global__ void integer_sum(const int* x, long long* total, int n) {
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  long long sum = 0;
  for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) sum += x[i];
  // BUG the values are taken as unsigned: += x[i] => += (unsigned)x[i]
  sum = cg::reduce(warp, sum, cg::plus<long long>());
  // BUG the warp adds in 32 bits: warp, sum, cg::plus<long long> => warp, (int)sum, cg::plus<int>
  if (warp.thread_rank() == 0) atomicAdd((unsigned long long*)total, (unsigned long long)sum);
  // BUG only the first warp adds: warp.thread_rank() => threadIdx.x
}
