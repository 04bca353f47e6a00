// These functions merge the states of a warp's lanes, and of a block's warps.
#pragma once

#include "reduce_ops.cuh"
#include "warp.cuh"

namespace kb {

// An operation that has rank() lets a whole warp merge with redux.sync, in place of shuffles.
template <class Op>
inline constexpr bool has_rank = false;
template <class T, bool Max>
inline constexpr bool has_rank<IndexedExtremum<T, Max>> = sizeof(T) == 4;

// Merges each lane with the one whose number differs by the bit `distance`.
template <class Op, int N>
__device__ __forceinline__ void merge_at_distance(typename Op::State (&states)[N], int distance) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    typename Op::State other;
    other.value = __shfl_xor_sync(all_lanes, states[i].value, distance);
    if constexpr (other.has_extra)
      other.extra = __shfl_xor_sync(all_lanes, states[i].extra, distance);
    states[i] = Op::merge(states[i], other);
  }
}

// Merges lanes by butterfly shuffles, at each distance in [low, high). Both are powers of two.
// Every lane of the warp must call this, and each gets its group's result.
template <class Op, int N>
__device__ __forceinline__ void merge_lanes(typename Op::State (&states)[N], int low, int high) {
  if constexpr (has_rank<Op> && N == 1) {
    if (low == 1 && high == 32) {
      const int rank = Op::rank(states[0].value);
      const bool is_best = rank == __reduce_max_sync(all_lanes, rank);
      const unsigned index = __reduce_min_sync(all_lanes, is_best ? states[0].extra : Op::nowhere);
      const int winner = __ffs(__ballot_sync(all_lanes, is_best && states[0].extra == index)) - 1;
      states[0] = {__shfl_sync(all_lanes, states[0].value, winner), index};
      return;
    }
  }
#pragma unroll
  for (int distance = 16; distance >= 1; distance /= 2) {
    if (distance >= low && distance < high) merge_at_distance<Op>(states, distance);
  }
}

// Merges the threads whose numbers are equal modulo `lanes`, a power of two, and leaves the results
// in the first `lanes` threads. Only the first `busy` threads may hold anything but empty states.
// `shared` needs room for N * lanes states for each max(lanes, 32) threads.
template <class Op, int N>
__device__ __forceinline__ void merge_block(typename Op::State (&states)[N], int lanes, int busy,
                                            typename Op::State* shared) {
  merge_lanes<Op>(states, lanes, 32);
  // Each span of threads now has `lanes` results. The first span merges those of all the spans.
  const int thread = threadIdx.x;
  const int span = max(lanes, 32);
  if (busy <= span) return;
  const int log2_span = __ffs(span) - 1;
  const int count = (blockDim.x >> log2_span) * lanes;
  if ((thread & (span - 1)) < lanes) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      shared[i * count + (thread >> log2_span) * lanes + (thread & (lanes - 1))] = states[i];
  }
  __syncthreads();
  if (thread >= span) return;
#pragma unroll
  for (int i = 0; i < N; ++i) states[i] = thread < count ? shared[i * count + thread] : Op::empty();
#pragma unroll 1
  for (int slot = thread + span; slot < count; slot += span) {
#pragma unroll
    for (int i = 0; i < N; ++i) states[i] = Op::merge(states[i], shared[i * count + slot]);
  }
  merge_lanes<Op>(states, lanes, 32);
}

}  // namespace kb
