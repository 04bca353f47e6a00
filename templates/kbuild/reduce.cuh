// The kernels of a [reduction]. The reduced axis is split into chunks, each block reduces one
// chunk, and a `Finish` merges the blocks' partial results.
#pragma once

#include "hopper.cuh"
#include "reduce_merge.cuh"
#include "reduce_scan.cuh"

namespace kb {

enum class Finish : int {
  none,           // There is one split, so each block stores its own result.
  second_kernel,  // Partial results go to global memory, and `merge_tiles` merges them.
  last_block,     // Partial results go to global memory, and the last block to end merges them.
  cluster,        // A tile's blocks form a cluster, and merge through distributed shared memory.
};

struct Schedule {
  Extents extents;
  unsigned chunk;  // how much of the reduced axis one block takes
  unsigned splits;
  int lanes;  // how many threads share a short row, or lie side by side across columns
  Finish finish;
};

// Scratch holds the partial results, as [outer, splits, inner]. `tickets` counts the finished
// blocks of each tile.
template <class T, class Extra>
struct Scratch {
  T* values;
  Extra* extras;
  unsigned* tickets;
};

// A tile is the outputs that one block reduces: one row, or `lanes` packs of N columns. This is one
// thread's view of it. The block is cut into groups of `lanes` threads, which take turns along the
// reduced axis, so the same lane of every group works on the same N outputs.
template <class Problem, int N>
struct Tile {
  using Op = typename Problem::Op;
  using State = typename Op::State;

  const Problem& problem;
  const Schedule& schedule;
  unsigned number;  // of this tile
  int lanes = 1;
  int valid = 1;  // how many of this thread's N outputs exist
  long long outer;
  long long column = 0;  // of this thread's first output
  long long inner = 1;
  State states[N];

  __device__ Tile(const Problem& problem, const Schedule& schedule, unsigned number)
      : problem(problem), schedule(schedule), number(number), outer(number) {
    if constexpr (Problem::columns) {
      lanes = schedule.lanes;
      inner = schedule.extents.inner;
      const unsigned long long packs = (inner + N - 1) / N;
      const unsigned long long pack = outer * lanes + lane();
      outer = pack < packs ? 0 : pack / packs;
      column = (pack - outer * packs) * N;
      valid = outer < schedule.extents.outer ? min(inner - column, static_cast<long long>(N)) : 0;
    }
    clear();
  }

  __device__ unsigned lane() const { return threadIdx.x & (lanes - 1); }
  __device__ unsigned group() const { return threadIdx.x >> (__ffs(lanes) - 1); }
  __device__ unsigned groups() const { return blockDim.x >> (__ffs(lanes) - 1); }
  __device__ bool is_in_first_group() const { return threadIdx.x < lanes; }

  static __device__ State* shared() {
    extern __shared__ __align__(16) unsigned char reduction_shared[];
    return reinterpret_cast<State*>(reduction_shared);
  }

  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < N; ++i) states[i] = Op::empty();
  }

  // Reduces this block's chunk, and leaves the results in the first group.
  __device__ void scan(unsigned split) {
    const long long begin = static_cast<long long>(split) * schedule.chunk;
    const unsigned count = clamp<long long>(schedule.extents.length - begin, 0, schedule.chunk);
    if constexpr (Problem::columns) {
      if (valid)
        scan_columns(problem, schedule.extents, outer, column, valid, begin, count, group(),
                     groups(), states);
    } else {
      states[0] = scan_row(problem, schedule.extents, outer, begin, count, threadIdx.x, blockDim.x);
    }
    merge_block<Op>(states, lanes, blockDim.x, shared());
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (is_in_first_group() && i < valid)
        problem.store(outer * inner + column + i, states[i], schedule.extents.length);
  }

  // Returns how many splits a thread reads before it merges any. Large states allow fewer.
  static __device__ constexpr int splits_in_flight() {
    constexpr int bytes = N * sizeof(State);
    if (bytes > 32) return 1;
    if (bytes > 16) return 2;
    return 4;
  }

  // Merges read(split, i) over the splits, and stores the result. The order is the same for every
  // kind of finish.
  template <class Read>
  __device__ void merge_splits(Read read) {
    constexpr int depth = splits_in_flight();
    const unsigned step = groups();
    const unsigned splits = valid ? schedule.splits : 0;
    clear();
#pragma unroll 1
    for (unsigned split = group(); split < splits; split += depth * step) {
      State parts[depth][N];
#pragma unroll
      for (int k = 0; k < depth; ++k) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          parts[k][i] =
              split + k * step < splits && i < valid ? read(split + k * step, i) : Op::empty();
      }
#pragma unroll
      for (int k = 0; k < depth; ++k) {
#pragma unroll
        for (int i = 0; i < N; ++i) states[i] = Op::merge(states[i], parts[k][i]);
      }
    }
    merge_block<Op>(states, lanes, min(schedule.splits, step) * lanes, shared());
    store();
  }

  // Returns the index in scratch of this thread's first partial result for a split.
  __device__ long long partial(unsigned split) const {
    return (outer * schedule.splits + split) * inner + column;
  }

  template <class Scratch>
  __device__ void save_partial(Scratch scratch, unsigned split) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!is_in_first_group() || i >= valid) continue;
      scratch.values[partial(split) + i] = states[i].value;
      if constexpr (State::has_extra) scratch.extras[partial(split) + i] = states[i].extra;
    }
  }

  template <class Scratch>
  __device__ void merge_partials(Scratch scratch) {
    merge_splits([&](unsigned split, int i) {
      State state;
      state.value = __ldcg(scratch.values + partial(split) + i);
      if constexpr (State::has_extra) state.extra = __ldcg(scratch.extras + partial(split) + i);
      return state;
    });
  }

  // Returns whether this block is the tile's last to save its partial result. The count wraps back
  // to zero, so it is ready for the next launch.
  __device__ bool is_last(unsigned* tickets) const {
    __syncthreads();
    unsigned ticket = 0;
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(ticket)
                   : "l"(__cvta_generic_to_global(tickets + number)), "r"(schedule.splits - 1)
                   : "memory");
    return __syncthreads_or(ticket == schedule.splits - 1);
  }

#if __CUDA_ARCH__ >= 900
  // Every block writes its states to the first block's shared memory. The caller has already
  // arrived once at the cluster's barrier: completing that shows that the first block is running.
  __device__ void merge_cluster(unsigned split) {
    // The inbox follows the shared memory that merge_block uses.
    State* inbox = shared() + blockDim.x / max(lanes, 32) * lanes * N;
    cluster_wait();
    if (is_in_first_group()) {
      State* remote = static_cast<State*>(__cluster_map_shared_rank(inbox, 0));
#pragma unroll
      for (int i = 0; i < N; ++i) remote[(split * N + i) * lanes + lane()] = states[i];
    }
    cluster_sync();
    if (split == 0)
      merge_splits([&](unsigned from, int i) { return inbox[(from * N + i) * lanes + lane()]; });
  }
#endif

  // ---- Compatibility names. Users' templates rely on these, so they must keep working.

  __device__ unsigned level() const { return group(); }
  __device__ unsigned levels() const { return groups(); }
  __device__ bool leads() const { return is_in_first_group(); }
};

// This is the main kernel, in which each block reduces one split of one tile.
template <class Problem, class Scratch>
__device__ __forceinline__ void reduce_tiles(const Problem& problem, const Schedule& schedule,
                                             Scratch scratch) {
  const unsigned number = blockIdx.x / schedule.splits;
  const unsigned split = blockIdx.x - number * schedule.splits;
#if __CUDA_ARCH__ >= 900
  if (schedule.finish == Finish::cluster) cluster_arrive_relaxed();
  if (schedule.finish == Finish::second_kernel) launch_dependent_grids();
#endif
  Tile<Problem, Problem::columns ? Problem::width : 1> tile(problem, schedule, number);
  tile.scan(split);
  if (schedule.finish == Finish::none) return tile.store();
#if __CUDA_ARCH__ >= 900
  if (schedule.finish == Finish::cluster) return tile.merge_cluster(split);
#endif
  tile.save_partial(scratch, split);
  if (schedule.finish == Finish::last_block && tile.is_last(scratch.tickets))
    tile.merge_partials(scratch);
}

// This is the second kernel of Finish::second_kernel, in which each block merges one tile.
template <class Problem, class Scratch>
__device__ __forceinline__ void merge_tiles(const Problem& problem, const Schedule& schedule,
                                            Scratch scratch) {
  Tile<Problem, 1> tile(problem, schedule, blockIdx.x);
#if __CUDA_ARCH__ >= 900
  wait_for_previous_grid();  // this kernel starts while the first still runs
#endif
  tile.merge_partials(scratch);
}

// This is the kernel for short rows, each of which gets `lanes` threads of one warp.
template <class Problem, class Scratch>
__device__ __forceinline__ void reduce_in_warps(const Problem& problem, const Schedule& schedule,
                                                Scratch) {
  using Op = typename Problem::Op;
  const Extents extents = schedule.extents;
  const long long thread = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  const long long row = thread >> (__ffs(schedule.lanes) - 1);
  const unsigned lane = threadIdx.x & (schedule.lanes - 1);
  const unsigned count = row < extents.outer ? extents.length : 0;
  typename Op::State states[] = {scan_row(problem, extents, row, 0, count, lane, schedule.lanes)};
  merge_lanes<Op>(states, 1, schedule.lanes);
  if (lane == 0 && row < extents.outer) problem.store(row, states[0], extents.length);
}

}  // namespace kb
