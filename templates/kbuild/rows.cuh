// Kernels that reduce each row and then rescale it, such as softmax. A row that fits in registers
// is read once.
//
// A row is shared by a cluster of `parts` blocks, where `parts` is a power of two. It has
// blockDim.x threads in each, which is a power of two or a multiple of 32.
//
// An `Op` describes the computation. Its state, a partial result of the reduction, is whatever
// empty() returns: a float2, or a struct of two floats that is aligned like one. An `Op` has:
//
//   reuse                     the cache hint for loading x
//   outside()                 returns the value that stands for an element outside the row
//   prepare<Tile>(start)      starts any work that need not wait for x, such as a prefetch
//   absorb(values)            returns the state of one thread's values, and may change them
//   empty()                   returns the state of no values
//   merge(a, b)               returns the state of the values of both a and b
//   merge_lanes(own, count)   merges the states of each group of `count` lanes
//   finish<Tile>(values, own, all, start)
//                             turns absorbed values into results, given their state and the row's
#pragma once

#include "element.cuh"
#include "hopper.cuh"
#include "tile.cuh"
#include "warp.cuh"

namespace kb {

// A RowMerger merges the states of a row's threads: within warps, then blocks, then the cluster.
template <class Op>
class RowMerger {
 public:
  using State = decltype(Op::empty());
  static_assert(sizeof(State) == sizeof(float2) && alignof(State) == alignof(float2),
                "an Op's state must be two floats, declared alignas(8)");

  // The blocks arrive at the cluster's barrier here and wait only in `merge`, so that the loads
  // between the two hide its latency.
  __device__ explicit RowMerger(int parts) : parts_(parts) {
#if __CUDA_ARCH__ >= 900
    if (parts == 1) return;
    if (threadIdx.x == 0) {
      MBarrier{shared().barrier}.init(1);
      MBarrier{shared().barrier}.arrive_expect_tx(parts * sizeof(State));
      fence_barrier_init();
    }
    cluster_arrive_relaxed();
#endif
  }

  // Returns the state of the whole row, in every thread.
  __device__ State merge(State own) const {
    const int lane = threadIdx.x % 32;
    const int warps = blockDim.x / 32;
    const State empty = Op::empty();
    State all = Op::merge_lanes(own, blockDim.x);
    if (warps > 1) {
      State* slots = shared().warp_states + threadIdx.y * warps;
      if (lane == 0) slots[threadIdx.x / 32] = all;
      __syncthreads();
      all = Op::merge_lanes(lane < warps ? slots[lane] : empty, 32);
    }
#if __CUDA_ARCH__ >= 900
    if (parts_ > 1) {
      // Thread r sends this block's state to block r, so every block receives them all.
      const MBarrier barrier{shared().barrier};
      cluster_wait();
      if (threadIdx.x < parts_)
        store_remote_async(threadIdx.x, shared().block_states + cluster_rank(), as_float2(all),
                           barrier);
      barrier.wait(0);
      const int part = lane % max_parts;
      all = Op::merge_lanes(part < parts_ ? shared().block_states[part] : empty, max_parts);
    }
#endif
    return all;
  }

 private:
  static constexpr int max_warps = 32;  // in a block
  static constexpr int max_parts = 8;   // the largest portable cluster

  struct Shared {
    State warp_states[max_warps];
    State block_states[max_parts];
    unsigned long long barrier;
  };

  __device__ static Shared& shared() {
    __shared__ Shared storage;
    return storage;
  }

  __device__ static float2 as_float2(State state) {
    const auto [first, second] = state;
    return {first, second};
  }

  int parts_;
};

// `Fits` promises that the row's threads can hold all of it at once. Otherwise it is read twice.
// The strides are the distances between rows, in elements.
template <class Cols, bool Fits, class Op, class Element>
__device__ __forceinline__ void rescale_rows(const Op& op, const Element* x, Element* y,
                                             long long rows, long long cols, int parts,
                                             long long x_stride, long long y_stride) {
  // The loops over a longer row need registers of their own, so a thread then holds fewer items.
  constexpr int max_items_in_loop = 16;
  constexpr int items =
      Fits || Cols::thread <= max_items_in_loop ? Cols::thread : max_items_in_loop;
  using Tile = RegisterTile<Element, typename Cols::template WithThreadTile<items>>;
  using State = typename RowMerger<Op>::State;

  const RowMerger<Op> merger(parts);
  const unsigned part = blockIdx.x & (parts - 1);
  const unsigned cluster = blockIdx.x >> (__ffs(parts) - 1);
  const long long row = static_cast<long long>(cluster) * blockDim.y + threadIdx.y;
  const long long size = row < rows ? cols : 0;
  const long long step = parts * Tile::Cols::block();
  x += row * x_stride;
  y += row * y_stride;
  // Tiles start up to a vector before the row, so that its vectors are aligned wherever it lies.
  const int misalignment = -elements_to_alignment<Tile::vector>(x) % Tile::vector;
  const long long first = static_cast<int>(part * Tile::Cols::block()) - misalignment;

  Tile tile;
  float values[Tile::size];
  const auto absorb = [&](long long start) -> State {
    const auto from = window(x, size, start);
    tile.template load<Op::reuse>(from, static_cast<Element>(Op::outside()));
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) {
      values[i] = static_cast<float>(tile[i]);
      // The cast to fp8 saturates, so an infinite outside() does not survive the load.
      if constexpr (is_fp8<Element>)
        if (!from.has(0, Tile::col(i))) values[i] = Op::outside();
    }
    return Op::absorb(values);
  };
  const auto finish = [&](long long start, State own, State all) {
    op.template finish<Tile>(values, own, all, start);
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) tile[i] = narrow<Element>(values[i]);
    tile.template store<Reuse::never>(window(y, size, start));
  };

  if constexpr (Fits) {
    op.template prepare<Tile>(first);
    const State own = absorb(first);
    finish(first, own, merger.merge(own));
  } else {
    State own = Op::empty();
    for (long long start = first; start < size; start += step) own = Op::merge(own, absorb(start));
    const State all = merger.merge(own);
    for (long long start = first; start < size; start += step) finish(start, absorb(start), all);
  }
}

// This overload is for dense rows.
template <class Cols, bool Fits, class Op, class Element>
__device__ __forceinline__ void rescale_rows(const Op& op, const Element* x, Element* y,
                                             long long rows, long long cols, int parts) {
  rescale_rows<Cols, Fits>(op, x, y, rows, cols, parts, cols, cols);
}

}  // namespace kb
