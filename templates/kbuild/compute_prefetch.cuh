// What the blocks of a [compute] stage bring into L2 while the kernel ahead of theirs ends.
// compute_rows.cuh says what a Stage is.
#pragma once

#include "bulk_prefetch.cuh"
#include "hopper.cuh"
#include "overlap.cuh"

namespace kb {

// Prefetches of one address wait for each other, so only one row's threads take what rows share.
template <class Stage, class Span>
__device__ __forceinline__ void prefetch_inputs(const Stage& stage, const typename Stage::Row& row,
                                                Span span, bool with_own, bool with_shared) {
  stage.for_each_input(row, [&](const auto* start, bool is_shared) {
    if (is_shared ? with_shared : with_own) span.prefetch(start);
  });
}

struct EarlyPrefetch {
  unsigned blocks;  // In these, each thread prefetches what it will load first.
  // If the rows lie end to end, their first `bulk_elements` are prefetched in bulk instead. Each of
  // the first `bulk_blocks` takes a share, whichever block will load it.
  unsigned bulk_elements, bulk_blocks, bulk_share;

  // In an early block, this calls prefetch_thread(with_own). That prefetches what the thread will
  // load first, but its own rows only `with_own`, which is when no bulk covers them.
  template <class Stage, class PrefetchThread>
  __device__ __forceinline__ void start(const Stage& stage, PrefetchThread prefetch_thread) const {
    start_bulk(stage);
    if (blockIdx.x < blocks) prefetch_thread(bulk_blocks == 0);
  }

  template <class Stage>
  __device__ __forceinline__ void start_bulk(const Stage& stage) const {
    if (blockIdx.x >= bulk_blocks || threadIdx.x + threadIdx.y > 0) return;
    const unsigned first = blockIdx.x * bulk_share;
    const unsigned count = min(bulk_share, bulk_elements - first);
    stage.for_each_input(stage.first_row(), [&](const auto* start, bool is_shared) {
      if (is_shared) return;
      const char* address = reinterpret_cast<const char*>(start + first);
      const unsigned before = reinterpret_cast<unsigned long long>(address) % 16;
      bulk_prefetch_to_l2(address - before, (before + count * sizeof *start + 15) / 16 * 16);
    });
  }
};

// This says when the next kernel's blocks may start. That is normally as soon as this kernel has
// waited. If this one leaves room for only some of them, the others would then crowd onto the first
// SMs to finish. So it `is_late`, and holds them all back until it has loaded its inputs.
struct NextStart {
  bool is_late;

  __device__ __forceinline__ void wait_for_stream() const {
#if __CUDA_ARCH__ >= 900
    wait_for_previous_grid();
    if (!is_late) launch_dependent_grids();
#endif
  }

  __device__ __forceinline__ void after_loads() const {
#if __CUDA_ARCH__ >= 900
    if (is_late) launch_dependent_grids();
#endif
  }
};

// A kernel that only works on a few partial results is too short to hide the start of the next one.
// So it lets that start at once, while the kernel that computes the parts is still ending.
__device__ __forceinline__ void wait_for_partials() {
#if __CUDA_ARCH__ >= 900
  launch_dependent_grids();
  wait_for_previous_grid();
#endif
}

}  // namespace kb
