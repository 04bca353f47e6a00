// The kernels of a [compute] stage that works along rows. kbuild writes a `Stage` from the
// formulas, and this header decides which thread takes which elements. A `Stage` is the kernel's
// arguments, and:
//
//   partials, arrivals           scratch for the partial results of blocks, and their counters
//   merges                       how many times its threads merge their reductions
//   passes                       how many times they go over the row
//   state_words                  the size of its largest Reducer
//   finds_positions              whether it has an argmin or argmax, which needs its order
//   Row, row(number, col)        where a column of a row lies in each buffer
//   first_row()                  the same for the first column of the first row
//   leading_pointer(row)         that of the buffer whose alignment the vectors follow
//   for_each_input(row, visit)   calls visit(pointer, whether rows share it) for each input
//   Scalars, load_scalars(row)   the inputs that have one element for the row
//   prefetch_scalars(row)        prefetches those of them that no other row shares
//   own_buffers                  how many of its inputs and outputs the rows do not share
//   for_each_own(row, visit)     calls visit(pointer, Access) for each of those
//   Held<Span>, load(row, span)  the inputs that stay in registers if the row fits
//   Shared<Span>, load_shared    the same for those that every row shares, such as a weight
//   with_short_rows()            a copy whose sizes along the row are known to fit in 30 bits
//   with_small_strides()         one whose strides and other sizes are known to fit in 32 bits
//   with_cols(cols)              one whose rows are known to have this length
//   run(row, scalars, walk)      the formulas: a `pass` and a `merge` for each level of reductions
//
// The threads of a row lie along the block's x, and the block's rows along its y.
#pragma once

#include "compute_prefetch.cuh"
#include "compute_reducer.cuh"
#include "hopper.cuh"

namespace kb {

inline constexpr int max_cluster_blocks = 8;  // the largest portable cluster

struct RowSchedule {
  long long rows, cols;
  unsigned parts;            // how many blocks of this launch share a row
  unsigned chunk;            // the most elements that one of them takes
  unsigned rows_per_thread;  // which is 1 unless the rows are short
  bool is_dense;             // whether the rows lie end to end in each of their own buffers
  bool is_brief;             // whether it only ends the work of the kernel ahead
  EarlyPrefetch prefetch;
  NextStart next;
  Merge merge;
  // Blocks that merge through scratch make one pass in each launch. It is the one that follows so
  // many merges.
  int merges_before;
  unsigned partial_count;  // for each row and reduction
};

// A thread loads `Vectors` of `Width` elements at a time. If it `Holds` them, those are all its
// elements, and they stay in registers. Otherwise each pass loads them again.
//
// Unless rows are `Aligned`, the vectors start at each row's first aligned element. The elements
// before and after them are its edges, of which a thread takes one at a time.
template <int Width, int Vectors, bool Aligned, bool Holds>
struct RowTile {
  static constexpr int width = Width;
  static constexpr int vectors = Vectors;
  static constexpr bool aligned = Aligned;
  static constexpr bool holds = Holds;
};

// These are the ways in which the warps and the blocks of a row exchange their partial results.
template <class Stage>
class RowExchange {
 public:
  // Gives the results of all the row's threads in this block to its first warp, or `to_all`. A
  // block that takes several rows in turn must alternate the `turn`.
  template <class... Reducers>
  __device__ __forceinline__ static void in_block(unsigned turn, bool to_all,
                                                  Reducers&... reducers) {
    (reducers.merge_lanes(blockDim.x), ...);
    if (blockDim.x <= 32) return;
    const unsigned warps = blockDim.x / 32;
    const unsigned first = turn % 2 * max_warps + threadIdx.y * warps;
    if (threadIdx.x % 32 == 0)
      ((slots<Reducers>().of_warps[first + threadIdx.x / 32] = reducers.state), ...);
    __syncthreads();
    if (to_all || threadIdx.x < 32)
      (merge_slots(reducers, slots<Reducers>().of_warps + first, warps), ...);
  }

#if __CUDA_ARCH__ >= 900
  // The blocks arrive at the cluster's barrier here and wait only in their first merge, so that the
  // loads between the two hide its latency.
  __device__ static void prepare_cluster() {
    if (threadIdx.x == 0) {
#pragma unroll
      for (int merge = 0; merge < Stage::merges; ++merge) barrier(merge).init(1);
      fence_barrier_init();
    }
    cluster_arrive_relaxed();
  }

  // Thread r sends this block's results to block r, so every block receives them all.
  template <class... Reducers>
  __device__ __forceinline__ static void in_cluster(int merge, unsigned parts,
                                                    Reducers&... reducers) {
    if (merge == 0) cluster_wait();
    if (threadIdx.x == 0) barrier(merge).arrive_expect_tx(parts * (sizeof reducers.state + ...));
    if (threadIdx.x < parts) (send(reducers, barrier(merge)), ...);
    barrier(merge).wait(0);
    (merge_slots(reducers, slots<Reducers>().of_blocks, parts), ...);
  }
#endif

 private:
  static constexpr int max_warps = 32;  // in a block

  template <class Reducer>
  struct Slots {
    typename Reducer::State of_warps[2 * max_warps];
    typename Reducer::State of_blocks[max_cluster_blocks];
  };

  template <class Reducer>
  __device__ static Slots<Reducer>& slots() {
    __shared__ Slots<Reducer> storage;
    return storage;
  }

  template <class Reducer>
  __device__ __forceinline__ static void merge_slots(Reducer& reducer,
                                                     const typename Reducer::State* states,
                                                     unsigned count) {
    const unsigned lanes = 1u << 32 - __clz(count - 1);
    const unsigned slot = threadIdx.x & lanes - 1;
    reducer.state = slot < count ? states[slot] : Reducer::Op::empty();
    reducer.merge_lanes(lanes);
  }

#if __CUDA_ARCH__ >= 900
  __device__ static MBarrier barrier(int merge) {
    __shared__ unsigned long long words[Stage::merges + 1];
    return {words[merge]};
  }

  template <class Reducer>
  __device__ __forceinline__ static void send(const Reducer& reducer, MBarrier arrival) {
    const unsigned to =
        remote_shared_address(threadIdx.x, slots<Reducer>().of_blocks + cluster_rank());
    unsigned words[sizeof reducer.state / 4];
    memcpy(words, &reducer.state, sizeof words);
#pragma unroll
    for (int i = 0; i < sizeof words / 4; ++i)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              to + 4 * i),
          "r"(words[i]), "r"(remote_shared_address(threadIdx.x, &arrival.word))
          : "memory");
  }
#endif
};

// A RowWalk is one thread's share of one row.
template <class Stage, class Tile>
class RowWalk {
  using Wide = Span<Tile::width, Tile::aligned, unsigned>;
  using Single = Span<1, true, long long>;
  using Exchange = RowExchange<Stage>;
  // The first loads of an elementwise stage then overlap those of the row's own values.
  static constexpr bool loads_ahead = Stage::merges == 0;
  using Held = typename Stage::template Held<Wide>;
  using Shared = typename Stage::template Shared<Wide>;
  // Otherwise each of a weight's vectors is loaded only after the store of the vector before it.
  static constexpr bool holds_shared =
      Tile::holds && Tile::aligned && Tile::vectors * (sizeof(Held) + sizeof(Shared)) <= 128;

 public:
  __device__ __forceinline__ RowWalk(const Stage& stage, const RowSchedule& schedule)
      : stage_(stage), schedule_(schedule) {
    const unsigned block = schedule.parts > 1 ? blockIdx.x / schedule.parts : blockIdx.x;
    part_ = blockIdx.x - block * schedule.parts;
    // A thread beyond the last row takes part in the merges, with no elements.
    const long long number = static_cast<long long>(block) * blockDim.y + threadIdx.y;
    has_row_ = number < schedule.rows;
    number_ = has_row_ ? number : 0;
    if constexpr (!Tile::aligned) {
      head_ = elements_to_alignment<Tile::width>(stage.leading_pointer(stage.row(number_, 0)));
      if (schedule.cols < head_) head_ = schedule.cols;
      edges_ = head_ + static_cast<unsigned>(schedule.cols - head_) % Tile::width;
    }
    body_ = schedule.cols - edges_;
    const long long before = static_cast<long long>(part_) * schedule.chunk;
    const int count = clamp<long long>(body_ - before, 0, schedule.chunk);
    left_ = has_row_ ? max(0, count - int(threadIdx.x * Tile::width)) : 0;
    if (part_ != 0 || !has_row_) edges_ = 0;
    first_ = before + head_ + threadIdx.x * Tile::width;
    row_ = stage.row(number_, first_);
  }

  __device__ __forceinline__ void run() {
#if __CUDA_ARCH__ >= 900
    if (Stage::merges > 0 && schedule_.merge == Merge::cluster) Exchange::prepare_cluster();
#endif
    schedule_.prefetch.start(stage_, [&](bool with_own) { prefetch(with_own); });
    if (schedule_.is_brief)
      wait_for_partials();
    else
      schedule_.next.wait_for_stream();
    if constexpr (Tile::holds || loads_ahead) {
      load_vectors(0);
      load_edge();
    }
    stage_.run(row_, stage_.load_scalars(row_), *this);
  }

  // Calls `use` with each of the thread's Spans, and with the Held and the Shared inputs there.
  template <class Use>
  __device__ __forceinline__ void pass(Use use) {
    const int early_edges = Stage::finds_positions ? min(head_, edges_) : 0;
    if constexpr (Tile::holds) {
      // Keeping what an earlier pass has computed would take more registers than the inputs do.
      if (merges_ > 0) hide_from_compiler(held_);
      const bool is_early = int(threadIdx.x) < early_edges;
      if (is_early) use_edge(threadIdx.x, held_edge_, use);
      use_vectors(0, use);
      if (!is_early && threadIdx.x < edges_) use_edge(threadIdx.x, held_edge_, use);
    } else if (!merges_in_scratch() || merges_ == schedule_.merges_before) {
      if constexpr (!loads_ahead) load_edge();  // It would otherwise wait for all the vectors.
      use_edges(0, early_edges, use);
#pragma unroll 1
      for (unsigned offset = 0; offset < left_; offset += Tile::vectors * step()) {
        if (!loads_ahead || offset > 0) load_vectors(offset);
        use_vectors(offset, use);
      }
      use_edges(early_edges, edges_, use);
    }
  }

  // Gives each thread the whole row's results. It returns false if the thread has no more to do in
  // this launch.
  template <class... Reducers>
  __device__ __forceinline__ bool merge(Reducers&... reducers) {
    const int merge = merges_++;
    if (merge == 0) schedule_.next.after_loads();
    if (merges_in_scratch()) {
      if (merge == schedule_.merges_before) {
        Exchange::in_block(1, false, reducers...);
        if (threadIdx.x == 0) ((partial<Reducers>(part_) = reducers.state), ...);
        if (schedule_.merge != Merge::last_block) return false;
        if (!is_last_block(stage_.arrivals + number_, schedule_.parts)) return false;
        part_ = 0;
      }
      (restore(reducers), ...);
    }
    const bool has_later_pass = merges_ < Stage::passes;
    Exchange::in_block(0, has_later_pass, reducers...);
#if __CUDA_ARCH__ >= 900
    if (schedule_.merge == Merge::cluster)
      Exchange::in_cluster(merge, schedule_.parts, reducers...);
#endif
    return has_later_pass || threadIdx.x == 0;
  }

  // Returns whether this is the one thread that stores the row's own results.
  __device__ bool leads() const { return threadIdx.x == 0 && part_ == 0 && has_row_; }

 private:
  __device__ static unsigned step() { return blockDim.x * Tile::width; }

  __device__ Single edge(unsigned i) const {
    const long long col = i < head_ ? i : body_ + i;
    return {col, col - first_};
  }

  __device__ bool merges_in_scratch() const {
    return !Tile::holds && Stage::merges > 0 && schedule_.partial_count > 0;
  }

  template <class Reducer>
  __device__ typename Reducer::State& partial(unsigned part) const {
    const long long line = Reducer::slot * schedule_.rows + number_;
    const long long at = (line * schedule_.partial_count + part) * Stage::state_words;
    return *reinterpret_cast<typename Reducer::State*>(
        reinterpret_cast<unsigned*>(stage_.partials) + at);
  }

  // Replaces a result with that of this thread's share of the parts in scratch.
  template <class Reducer>
  __device__ __forceinline__ void restore(Reducer& reducer) const {
    reducer = Reducer();
    for_each_loaded<4>(
        threadIdx.x, schedule_.partial_count, blockDim.x,
        [&](unsigned part) { return partial<Reducer>(part); },
        [&](const auto& state) { reducer.merge(state); });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(unsigned offset, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Tile::vectors && offset < left_; ++i, offset += step())
      visit(i, Wide{first_ + offset, offset});
  }

  __device__ __forceinline__ void prefetch(bool with_own) const {
    if (leads()) stage_.prefetch_scalars(row_);
    if (with_own || number_ == 0)
      for_each_vector(
          0, [&](int, Wide span) { prefetch_inputs(stage_, row_, span, with_own, number_ == 0); });
  }

  __device__ __forceinline__ void load_edge() {
    if (threadIdx.x < edges_) held_edge_ = stage_.load(row_, edge(threadIdx.x));
  }

  // No branch lies between these loads, so they all start before any is used.
  __device__ __forceinline__ void load_vectors(unsigned offset) {
#pragma unroll
    for (unsigned i = 0, at = offset; i < Tile::vectors; ++i, at += step())
      if (at < left_) held_[i] = stage_.load(row_, Wide{first_ + at, at});
#pragma unroll
    for (unsigned i = 0, at = offset; i < Tile::vectors && holds_shared; ++i, at += step())
      if (at < left_) shared_[i] = stage_.load_shared(row_, Wide{first_ + at, at});
  }

  template <class Use>
  __device__ __forceinline__ void use_vectors(unsigned offset, Use use) const {
    for_each_vector(offset, [&](int i, Wide span) {
      use(span, held_[i], holds_shared ? shared_[i] : stage_.load_shared(row_, span));
    });
  }

  // A row of few threads may have more edges than those, and only the first were loaded ahead.
  template <class Use>
  __device__ __forceinline__ void use_edges(unsigned begin, unsigned end, Use use) const {
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < end; i += blockDim.x)
      if (i >= begin) use_edge(i, i == threadIdx.x ? held_edge_ : stage_.load(row_, edge(i)), use);
  }

  template <class Use>
  __device__ __forceinline__ void use_edge(unsigned i,
                                           const typename Stage::template Held<Single>& held,
                                           Use use) const {
    use(edge(i), held, stage_.load_shared(row_, edge(i)));
  }

  const Stage& stage_;
  const RowSchedule& schedule_;
  typename Stage::Row row_;
  long long number_;
  bool has_row_;
  unsigned part_;
  unsigned head_ = 0, edges_ = 0;  // The edges are the head and then the tail.
  long long body_;                 // how many elements lie between the two
  long long first_;                // of this thread's columns
  unsigned left_;                  // how many of the block's columns there are from that one on
  int merges_ = 0;
  Held held_[Tile::vectors];
  Shared shared_[Tile::vectors];
  typename Stage::template Held<Single> held_edge_;
};

template <class Tile, class Stage>
__device__ __forceinline__ void run_rows(const Stage& stage, const RowSchedule& schedule) {
  RowWalk<Stage, Tile>(stage, schedule).run();
}

}  // namespace kb
