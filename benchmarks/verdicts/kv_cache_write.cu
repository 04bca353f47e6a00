#include <cuda_fp16.h>
#include <stdint.h>

// Copies each token's key and value into a paged cache. A negative slot marks a padding token.
__global__ void reshape_and_cache_kernel(const half* __restrict__ key, const half* __restrict__ value,
                                         half* __restrict__ key_cache,    // [pages, heads, page_size, head_size]
                                         half* __restrict__ value_cache,  // [pages, heads, head_size, page_size]
                                         const int64_t* __restrict__ slot_mapping, const int num_heads,
                                         const int head_size, const int page_size) {
  const int64_t token_idx = blockIdx.x;
  const int64_t slot_idx = slot_mapping[token_idx];
  if (slot_idx < 0) return;
  // BUG slot zero is taken for padding: slot_idx < 0 => slot_idx <= 0

  const int64_t page = slot_idx / page_size;
  const int64_t page_offset = slot_idx % page_size;
  // BUG the page size is assumed to be a power of two: slot_idx % page_size => slot_idx & (page_size - 1)
  const int n = num_heads * head_size;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    const int head_idx = i / head_size;
    const int head_offset = i % head_size;
    const int64_t base = (page * num_heads + head_idx) * head_size * page_size;
    key_cache[base + page_offset * head_size + head_offset] = key[token_idx * n + i];
    value_cache[base + head_offset * page_size + page_offset] = value[token_idx * n + i];
    // BUG values are stored in the layout of the keys: head_offset * page_size + page_offset => page_offset * head_size + head_offset
  }
}
