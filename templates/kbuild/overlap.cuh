// The start of a kernel whose launch has `overlap_stream`.
#pragma once

namespace kb {

// Waits until the kernel ahead has finished, and then lets the next one start its own prologue.
// Call it before the first access to global memory. Before sm_90, it does nothing.
__device__ __forceinline__ void wait_for_stream() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace kb
