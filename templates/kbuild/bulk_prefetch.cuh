// One thread prefetches a whole range of memory.
#pragma once

namespace kb {

// Starts to bring `bytes` into L2. They and `address` must be multiples of 16. Like
// `prefetch_to_l2`, it may come before `wait_for_stream`. Before sm_90, it does nothing.
__device__ __forceinline__ void bulk_prefetch_to_l2(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(address)),
      "r"(bytes));
#endif
}

}  // namespace kb
