// A circular buffer of stages that a producer warp fills by TMA, and that consumer warps drain.
#pragma once

#include "hopper.cuh"
#include "tile.cuh"

namespace kb {

// Returns true in one lane of the warp, the same each time. All lanes must call it together.
__device__ __forceinline__ bool elect_one() {
  unsigned is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected;
}

// Each stage has a full barrier, on which the consumers wait, and an empty one for the producer.
// They are the two rows of the shared tile `Barriers`. If a cluster's `Blocks` fill one another's
// stages by multicast, the consumers of all release each stage. A thread has a Pipeline of its own.
template <class Barriers, int Blocks>
class Pipeline {
 public:
  static constexpr int stages = Barriers::cols;
  static constexpr int blocks = Blocks;

  // The threads from 0 to `stages` initialise the barriers. A barrier of all `blocks` must follow.
  __device__ static void init(unsigned producer_arrivals, unsigned consumer_warps) {
    if (threadIdx.x < stages) {
      full(threadIdx.x).init(producer_arrivals);
      empty(threadIdx.x).init(blocks * consumer_warps);
    }
  }

  __device__ unsigned stage() const { return state_.stage; }
  __device__ void advance() { state_.advance(); }

  // The producer waits until the stage is empty, and gets the barrier for its copies.
  __device__ MBarrier acquire() const {
    empty(stage()).wait(state_.parity ^ 1);
    return full(stage());
  }

  // The producer calls this last. A block must not exit while another can arrive at its barriers.
  __device__ void drain() {
    if constexpr (Blocks > 1) {
      for (int i = 0; i < stages; ++i) {
        acquire();
        advance();
      }
    }
  }

  __device__ void wait_until_full() const { full(stage()).wait(state_.parity); }

  // Each consumer warp calls this once all its lanes have read a stage.
  __device__ static void release(unsigned stage) {
    const unsigned lane = threadIdx.x % 32;
    if constexpr (Blocks > 1) {
      if (lane < blocks) empty(stage).arrive_remote(lane);
    } else if (lane == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty(stage).address())
                   : "memory");
    }
  }

 private:
  __device__ static MBarrier full(unsigned stage) { return {Barriers()(0, stage)}; }
  __device__ static MBarrier empty(unsigned stage) { return {Barriers()(1, stage)}; }

  PipelineState<stages> state_;
};

// Starts to copy one word that TMA cannot reach, such as a scale. It writes 0 if `exists` is false.
__device__ __forceinline__ void copy_word_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(exists ? 4 : 0)
               : "memory");
}

// Arrives at `barrier` once this thread's copies of words have landed.
__device__ __forceinline__ void arrive_after_copies(MBarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// A Box is where one TMA copy starts, in a tensor map of two axes or, if `Batched`, of three.
template <bool Batched>
struct Box {
  const TensorMap& map;
  int batch, row, col;

  // These take the same arguments as tma_load, tma_load_multicast and tma_store.
  __device__ void load(void* to, MBarrier barrier, CachePolicy policy) const {
    if constexpr (Batched)
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(to)),
          "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(barrier.address()), "l"(policy.bits)
          : "memory");
    else
      tma_load(to, map, row, col, barrier, policy);
  }

  __device__ void multicast(void* to, MBarrier barrier, CachePolicy policy,
                            unsigned short ranks) const {
    if constexpr (Batched)
      asm volatile(
          "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
              shared_address(to)),
          "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(barrier.address()), "h"(ranks),
          "l"(policy.bits)
          : "memory");
    else
      tma_load_multicast(to, map, row, col, barrier, policy, ranks);
  }

  __device__ void store(const void* from) const {
    if constexpr (Batched)
      asm volatile(
          "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
          " cp.async.bulk.commit_group;" ::"l"(&map),
          "r"(col), "r"(row), "r"(batch), "r"(shared_address(from))
          : "memory");
    else
      tma_store(map, row, col, from);
  }
};

// A TmaOperand loads one operand of a product for one tile, a step at a time. `Shared` is its
// swizzled shared tile, which has the operand's own layout: k runs along its rows if `KMajor`.
//
// A box is one swizzled panel wide. It is as high as the tile, unless several blocks of a cluster
// are `Sharers` of the operand: each then multicasts its slice. Their ranks are `RankStride` apart.
//
// TMA is slow to fill rows that lie outside the tensor with zeros, so a k-major operand has a
// second map, whose box has just the last rows. The tile's other rows keep stale data, which
// reaches only sums that are never stored.
template <class Shared, bool KMajor, bool Batched, int Sharers = 1, int RankStride = 1>
class TmaOperand {
  static constexpr int element_bytes = sizeof(*Shared().data());
  static constexpr int panel = Shared::swizzle / element_bytes;

 public:
  using Tile = Shared;
  static constexpr int depth = KMajor ? Shared::cols : Shared::rows;  // along k

  // Starts to fetch the maps that an axis of `size` needs, for tiles that have `extent` of it.
  __device__ static void prefetch_maps(const TensorMap& map, const TensorMap& edge_map, int size,
                                       int extent) {
    if (!KMajor || size >= box_rows(extent)) prefetch_tensor_map(map);
    if (KMajor && size % box_rows(extent)) prefetch_tensor_map(edge_map);
  }

  // The tile has `extent` of an axis of `size`, from `start` on.
  __device__ TmaOperand(const TensorMap& map, const TensorMap& edge_map, int size, int batch,
                        int start, int extent, bool is_read_once)
      : batch_(batch), start_(start), policy_(is_read_once) {
    inside_ = max(0, min(size - start, extent));
    first_row_ = slice() * box_rows(extent);
    map_ = KMajor && inside_ - first_row_ < box_rows(extent) ? &edge_map : &map;
  }

  // Returns how many bytes reach this block in each step.
  __device__ unsigned bytes() const {
    return (KMajor ? inside_ : (inside_ + panel - 1) / panel * panel) * depth * element_bytes;
  }

  __device__ __forceinline__ void load(unsigned stage, int step, MBarrier full) const {
#pragma unroll
    for (int col = 0; col < Shared::cols; col += panel) {
      if ((KMajor ? first_row_ : col) >= inside_) return;
      const Box<Batched> box{*map_, batch_, (KMajor ? start_ : step * depth) + first_row_,
                             (KMajor ? step * depth : start_) + col};
      void* to = Shared(stage).data() + Shared::index(0, col) + first_row_ * panel;
      if constexpr (Sharers > 1)
        box.multicast(to, full, policy_, sharers());
      else
        box.load(to, full, policy_);
    }
  }

  // Returns WGMMA's descriptor of a stage, from `first` on m or n and from `k` on.
  __device__ __forceinline__ static unsigned long long descriptor(unsigned stage, int first,
                                                                  int k) {
    if constexpr (KMajor) {
      return wgmma_descriptor(Shared(stage), first, k);
    } else {
      // The leading offset, in units of 16 bytes, leads from one panel to the next.
      constexpr unsigned long long leading_offset = Shared::rows * Shared::swizzle / 16;
      return wgmma_descriptor(Shared(stage), k, first) | leading_offset << 16;
    }
  }

 private:
  __device__ static int slice() { return Sharers > 1 ? cluster_rank() / RankStride % Sharers : 0; }
  __device__ static int box_rows(unsigned extent) { return (KMajor ? extent : depth) / Sharers; }

  // Returns a bit for the rank of each sharer.
  __device__ static unsigned short sharers() {
    unsigned from_first = 0;
#pragma unroll
    for (int i = 0; i < Sharers; ++i) from_first |= 1 << i * RankStride;
    return from_first << (cluster_rank() - slice() * RankStride);
  }

  const TensorMap* map_;
  int batch_, start_;
  int inside_;     // how much of the tile's extent lies inside the tensor
  int first_row_;  // of this block's slice
  CachePolicy policy_;
};

}  // namespace kb
