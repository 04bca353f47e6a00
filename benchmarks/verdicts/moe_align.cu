#include <stdint.h>

#define CEILDIV(x, y) (((x) + (y) - 1) / (y))

// Gives each routed token a slot, so that an expert's tokens are contiguous and start on a multiple of block_size.
__global__ void moe_align_block_size_kernel(const int32_t* __restrict__ topk_ids, int32_t* slots, int32_t* offsets,
                                            int32_t num_experts, int32_t block_size, int32_t numel) {
  extern __shared__ int32_t shared_mem[];
  int32_t* cumsum = shared_mem;                         // [num_experts + 1]
  int32_t* tokens_cnts = shared_mem + num_experts + 1;  // [blockDim.x + 1][num_experts]

  const int tokens_per_thread = CEILDIV(numel, blockDim.x);
  // BUG the remainder of the tokens is dropped: CEILDIV(numel, blockDim.x) => numel / blockDim.x
  const int start = threadIdx.x * tokens_per_thread;
  const int end = min(start + tokens_per_thread, numel);

  for (int e = 0; e < num_experts; ++e) tokens_cnts[(threadIdx.x + 1) * num_experts + e] = 0;
  for (int i = start; i < end; ++i) ++tokens_cnts[(threadIdx.x + 1) * num_experts + topk_ids[i]];
  __syncthreads();

  if (threadIdx.x < num_experts) {
    tokens_cnts[threadIdx.x] = 0;
    for (int t = 1; t <= blockDim.x; ++t)
      tokens_cnts[t * num_experts + threadIdx.x] += tokens_cnts[(t - 1) * num_experts + threadIdx.x];
  }
  __syncthreads();
  // BUG the experts are assumed to fit in one warp: __syncthreads(); => __syncwarp();

  if (threadIdx.x == 0) {
    cumsum[0] = offsets[0] = 0;
    for (int e = 0; e < num_experts; ++e) {
      const int count = tokens_cnts[blockDim.x * num_experts + e];
      cumsum[e + 1] = cumsum[e] + CEILDIV(count, block_size) * block_size;
      // BUG a full or empty expert gets a spare block: CEILDIV(count, block_size) => (count / block_size + 1)
      offsets[e + 1] = cumsum[e + 1];
    }
  }
  __syncthreads();

  for (int i = start; i < end; ++i) {
    const int32_t expert = topk_ids[i];
    slots[i] = cumsum[expert] + tokens_cnts[threadIdx.x * num_experts + expert]++;
  }
}
