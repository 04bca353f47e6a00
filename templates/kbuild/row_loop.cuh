// For kernels that loop over a row more than once, such as the backward of a softmax. Every pass
// but the first finds the row in the caches.
//
// A block has blockDim.y rows, and blockDim.x threads share each. That is a power of two.
#pragma once

#include "rows.cuh"

namespace kb {

// Returns the sums of `own.x` and of `own.y` over a row's threads, in each of them. Every thread of
// the block must call this, and only once.
__device__ __forceinline__ float2 sum_over_row(float2 own) {
  struct Sums {
    __device__ static float2 empty() { return {0, 0}; }
    __device__ static float2 merge_lanes(float2 sums, int count) {
      const auto add = [](float a, float b) { return a + b; };
      return {join_lanes(sums.x, count, add), join_lanes(sums.y, count, add)};
    }
  };
  return RowMerger<Sums>(1).merge(own);
}

// A RowLoop walks a thread's share of a row, `width` elements at a time. `Aligned` promises that
// every row starts and ends on 16 bytes. Otherwise a thread's elements lie blockDim.x apart, so that
// the accesses of a warp are still coalesced.
template <class Element, bool Aligned>
struct RowLoop {
  static constexpr int width = Aligned ? 16 / sizeof(Element) : 4;
  using Items = Pack<Element, width>;
  long long row;
  long long cols;  // 0 for the threads past the last row

  __device__ RowLoop(long long rows, long long all_cols)
      : row(static_cast<long long>(blockIdx.x) * blockDim.y + threadIdx.y),
        cols(row < rows ? all_cols : 0) {}

  // Calls `visit` with the first column of each of this thread's groups of elements.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll 1
    for (long long col = threadIdx.x * (Aligned ? width : 1); col < cols; col += width * blockDim.x)
      visit(col);
  }

  // Elements past the row's end are zero. A stride of 0 gives every row the same vector.
  __device__ Items load(const Element* matrix, long long stride, long long col) const {
    const Element* first = matrix + row * stride + col;
    if constexpr (Aligned) {
      return *reinterpret_cast<const Items*>(first);
    } else {
      Items items{};
#pragma unroll
      for (int i = 0; i < width; ++i)
        if (exists(col, i)) items.item[i] = first[i * blockDim.x];
      return items;
    }
  }

  __device__ void store(Items items, Element* matrix, long long stride, long long col) const {
    Element* first = matrix + row * stride + col;
    if constexpr (Aligned) {
      *reinterpret_cast<Items*>(first) = items;
    } else {
#pragma unroll
      for (int i = 0; i < width; ++i)
        if (exists(col, i)) first[i * blockDim.x] = items.item[i];
    }
  }

 private:
  __device__ bool exists(long long col, int i) const {
    return i * blockDim.x < clamp_to_tile(cols - col);
  }
};

}  // namespace kb
