// Packs x > 0 into a validity bitmask, and counts the set bits.
__global__ void valid_if(const float* x, unsigned int* mask, unsigned int* valid_count, int size)
{
  __shared__ unsigned int block_count;
  if (threadIdx.x == 0) { block_count = 0; }
  __syncthreads();
  // BUG the counter may be cleared after a warp has added to it: __syncthreads(); => ;

  int const i               = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned int const active = __ballot_sync(0xffffffffu, i < size);
  if (i < size) {
    unsigned int const word = __ballot_sync(active, x[i] > 0.0f);
    // BUG zeros count as positive: x[i] > 0.0f => x[i] >= 0.0f
    if (threadIdx.x % 32 == 0) {
      mask[i / 32] = word;
      atomicAdd(&block_count, __popc(word));
    }
  }
  __syncthreads();
  // BUG the block's count is read before the other warps add: __syncthreads(); => __syncwarp();
  if (threadIdx.x == 0) { atomicAdd(valid_count, block_count); }
}
