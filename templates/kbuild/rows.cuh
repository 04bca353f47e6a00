// Kernels that reduce each row and then rescale it, from one read while it fits in registers.
//
// A row has blockDim.x threads, a power of two or a multiple of 32, in each of `parts` blocks, a
// power of two, that form a cluster. An `Op` summarises values as a float2, and has:
//
//   reuse, outside()          how to load x, and the value of an element that does not exist
//   prepare<Tile>(start)      whatever can start before x is loaded
//   absorb(values)            a thread's summary; it may change the values
//   empty(), merge(a, b)      the summary of nothing, and two summaries as one
//   merge_lanes(own, count)   that of each group of `count` lanes
//   finish<Tile>(values, own, all, start)   turns absorbed values into results
#pragma once

#include "hopper.cuh"
#include "tile.cuh"

namespace kb {

template <class Join>
__device__ __forceinline__ float join_lanes(float value, int count, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (distance < count) value = join(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Merges the summaries of a row's threads.
template <class Op>
class RowMerger {
  struct Shared {
    float2 warps[32], blocks[8];
    unsigned long long arrived;
  };
  __device__ static Shared& shared() {
    __shared__ Shared one;
    return one;
  }
  int parts_;

 public:
  // The cluster's blocks meet here, so that the wait for them is hidden behind the loads.
  __device__ explicit RowMerger(int parts) : parts_(parts) {
#if __CUDA_ARCH__ >= 900
    if (parts == 1) return;
    if (threadIdx.x == 0) {
      Barrier{shared().arrived}.init(1);
      Barrier{shared().arrived}.arrive_expecting(parts * sizeof(float2));
      publish_barriers();
    }
    cluster_arrive();
#endif
  }

  __device__ float2 merge(float2 own) const {
    const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
    const float2 nothing = Op::empty();
    float2 all = Op::merge_lanes(own, blockDim.x);
    if (warps > 1) {
      float2* slots = shared().warps + threadIdx.y * warps;
      if (lane == 0) slots[threadIdx.x / 32] = all;
      __syncthreads();
      all = Op::merge_lanes(lane < warps ? slots[lane] : nothing, 32);
    }
#if __CUDA_ARCH__ >= 900
    if (parts_ > 1) {
      const Barrier arrived{shared().arrived};
      cluster_wait();
      if (threadIdx.x < parts_) send(threadIdx.x, shared().blocks + cluster_rank(), all, arrived);
      arrived.wait(0);
      all = Op::merge_lanes(lane % 8 < parts_ ? shared().blocks[lane % 8] : nothing, 8);
    }
#endif
    return all;
  }
};

// `Fits` says that the row's threads hold all of it at once. Otherwise it is read twice.
template <class Cols, bool Fits, class Op, class Element>
__device__ __forceinline__ void rescale_rows(const Op& op, const Element* x, Element* y,
                                             long long rows, long long cols, int parts) {
  // The loops of a longer row need registers of their own.
  constexpr int items = Fits || Cols::thread <= 16 ? Cols::thread : 16;
  using Tile = RegisterTile<Element, typename Cols::template WithThreadTile<items>>;
  const RowMerger<Op> merger(parts);
  const unsigned part = blockIdx.x & (parts - 1), group = blockIdx.x >> (__ffs(parts) - 1);
  const long long row = static_cast<long long>(group) * blockDim.y + threadIdx.y;
  const long long size = row < rows ? cols : 0, step = parts * Tile::Cols::block();
  x += row * cols, y += row * cols;
  // Tiles start up to a vector before the row, so that its vectors are aligned wherever it lies.
  const int early = -elements_to_alignment<Tile::vector>(x) % Tile::vector;
  const long long first = static_cast<int>(part * Tile::Cols::block()) - early;

  Tile tile;
  float values[Tile::size];
  const auto absorb = [&](long long start) {
    tile.template load<Op::reuse>(window(x, size, start), static_cast<Element>(Op::outside()));
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) values[i] = static_cast<float>(tile[i]);
    return Op::absorb(values);
  };
  const auto finish = [&](long long start, float2 own, float2 all) {
    op.template finish<Tile>(values, own, all, start);
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) tile[i] = static_cast<Element>(values[i]);
    tile.template store<Reuse::never>(window(y, size, start));
  };

  if constexpr (Fits) {
    op.template prepare<Tile>(first);
    const float2 own = absorb(first);
    finish(first, own, merger.merge(own));
  } else {
    float2 own = Op::empty();
    for (long long start = first; start < size; start += step) own = Op::merge(own, absorb(start));
    const float2 all = merger.merge(own);
    for (long long start = first; start < size; start += step) finish(start, absorb(start), all);
  }
}

}  // namespace kb
