// Adds up the parts of a tile whose k is split over several blocks, with no second launch.
//
// Each warp deals with its own accumulators, whatever their layout. The parts are always added in
// the same order, so a result has the same bits in every run. Both functions return true in one of
// the warps that hold the same accumulators. That warp then has the totals, and runs the epilogue.
#pragma once

#include "hopper.cuh"
#include "warp.cuh"

namespace kb {

// Turns `sums`, which is fragment `own`, into the total of `parts` fragments that follow one
// another. In a fragment, a thread's float4s are a warp apart. `fragments` points to its first.
template <int Count, class Load>
__device__ __forceinline__ void add_fragments(float (&sums)[Count], const float4* fragments,
                                              unsigned own, unsigned parts, Load load) {
  static_assert(Count % 4 == 0, "a thread's accumulators move as float4s");
  // A small fragment leaves registers in which to load several parts at once.
  constexpr int parts_in_flight = Count < 32 ? 32 / Count : 1;
  // The order of the first two changes no bit, so either of them can stay in its registers.
  const bool keeps_own = own < 2;
#pragma unroll
  for (int i = 0; i < Count; ++i) sums[i] = keeps_own ? sums[i] : -0.0f;
  unsigned part = own == 0 ? 1 : 0;
#pragma unroll parts_in_flight
  for (unsigned added = keeps_own ? 1 : 0; added < parts; part = ++added) {
    const float4* fragment = fragments + part * Count * 8;
#pragma unroll
    for (int i = 0; i < Count; i += 4) {
      const float4 loaded = load(fragment + i * 8);
      sums[i] += loaded.x;
      sums[i + 1] += loaded.y;
      sums[i + 2] += loaded.z;
      sums[i + 3] += loaded.w;
    }
  }
}

// This is the scratch of `sum_in_scratch`. A slot serves the warps that hold the same accumulators
// of one tile.
struct SplitScratch {
  float* partials;     // for each slot and part, 32 * Count floats
  unsigned* arrivals;  // `clean` scratch, with a counter for each slot
};

// Each warp stores its part, and the one that arrives last adds them all up. No block waits for
// another, so they need not be resident at the same time.
template <int Count>
__device__ __forceinline__ bool sum_in_scratch(float (&sums)[Count], const SplitScratch& scratch,
                                               unsigned slot, unsigned part, unsigned parts) {
  const unsigned lane = threadIdx.x % 32;
  float4* fragments = reinterpret_cast<float4*>(scratch.partials) + slot * parts * Count * 8 + lane;
  float4* own = fragments + part * Count * 8;
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    __stcg(own + i * 8, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  __syncwarp();
  unsigned earlier = 0;
  if (lane == 0)  // The last arrival wraps the counter round to zero, for the next call.
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(scratch.arrivals + slot)), "r"(parts - 1)
                 : "memory");
  __syncwarp();
  if (__shfl_sync(all_lanes, earlier, 0) != parts - 1) return false;
  add_fragments(sums, fragments, part, parts, [](const float4* at) { return __ldcg(at); });
  return true;
}

// This `cluster_sync` orders only each block's uses of its own shared memory, which spares it a
// round trip to L2.
__device__ __forceinline__ void cluster_sync_shared() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_arrive_relaxed();
  cluster_wait();
#else
  cluster_sync();
#endif
}

// The cluster's `parts` blocks hold the parts of one tile. Warp w of each sends its accumulators to
// the shared memory of block w % parts, which is quicker than a round trip through L2.
//
// `room` holds `parts` fragments for every `parts` warps. `received` is this warp's own mbarrier,
// which expects one arrival. A `cluster_sync_shared` must follow all other uses of the two.
template <int Count>
__device__ __forceinline__ bool sum_in_cluster(float (&sums)[Count], void* room, MBarrier received,
                                               unsigned warp, unsigned parts) {
  const unsigned lane = threadIdx.x % 32;
  const unsigned part = cluster_rank();
  const unsigned owner = warp % parts;
  const float4* fragments = static_cast<float4*>(room) + (warp - owner) * Count * 8 + lane;
  const unsigned target = remote_shared_address(owner, fragments + part * Count * 8);
  const unsigned barrier = remote_shared_address(owner, &received.word);
#pragma unroll
  for (int i = 0; i < Count; i += 4)
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target + i * 128),
        "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3]), "r"(barrier)
        : "memory");
  if (part != owner) return false;
  if (lane == 0) received.arrive_expect_tx(parts * Count * 128);
  received.wait(0);
  add_fragments(sums, fragments, part, parts, [](const float4* at) { return *at; });
  return true;
}

}  // namespace kb
