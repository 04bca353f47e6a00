// The start of a kernel whose launch has `overlap_stream`.
#pragma once

namespace kb {

// Waits until the kernel ahead has finished, and then lets the next one start its own prologue.
// Call it before the first load or store in global memory. Before sm_90, it does nothing.
__device__ __forceinline__ void wait_for_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Starts to bring the sector at `address` into L2. A kernel may do this before it waits, because L2
// is coherent: whatever the kernel ahead writes there later replaces it.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

}  // namespace kb
