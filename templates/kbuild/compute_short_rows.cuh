// The kernels of a [compute] stage whose rows are so short that a few lanes of a warp take each.
// compute_rows.cuh says what a Stage is. A walk here has the members of a RowWalk.
#pragma once

#include "compute_rows.cuh"
#include "tile.cuh"

namespace kb {

// These are the rows of one block. Each thread takes `rows_per_thread` of them, blockDim.y apart.
struct BlockRows {
  long long first;
  unsigned most, count;  // Only the last block has fewer than the most.

  __device__ explicit BlockRows(const RowSchedule& schedule) {
    most = schedule.rows_per_thread * blockDim.y;
    first = static_cast<long long>(blockIdx.x) * most;
    count = min(schedule.rows - first, static_cast<long long>(most));
  }
};

// A thread beyond the last row takes part in the merges, with no elements.
struct ShortWalk {
  bool has_row;

  template <class... Reducers>
  __device__ __forceinline__ bool merge(Reducers&... reducers) const {
    __builtin_assume(blockDim.x <= 32);
    if (blockDim.x > 1) (reducers.merge_lanes(blockDim.x), ...);
    return true;
  }

  __device__ bool leads() const { return threadIdx.x == 0 && has_row; }
};

// This is a thread's share of a row: up to `Vectors` of `Width` elements, in registers.
template <class Stage, int Width, int Vectors>
class HeldWalk : public ShortWalk {
  using Wide = ShortSpan<Width>;

 public:
  // All the thread's rows have the same columns, so it loads these once.
  struct SharedInputs {
    typename Stage::template Shared<Wide> vectors[Vectors];
  };

  __device__ __forceinline__ void start(const Stage& stage, int cols, const BlockRows& rows,
                                        unsigned own) {
    has_row = own < rows.count;
    row_ = stage.row(has_row ? rows.first + own : 0, threadIdx.x * Width);
    left_ = has_row ? cols - threadIdx.x * Width : 0;
  }

  __device__ __forceinline__ void prefetch(const Stage& stage, bool with_own,
                                           bool is_first_row) const {
    if (leads()) stage.prefetch_scalars(row_);
    if (with_own || is_first_row)
      for_each_vector(
          [&](int, Wide span) { prefetch_inputs(stage, row_, span, with_own, is_first_row); });
  }

  __device__ __forceinline__ void load(const Stage& stage) {
    for_each_vector([&](int i, Wide span) { held_[i] = stage.load(row_, span); });
    scalars_ = stage.load_scalars(row_);
  }

  __device__ __forceinline__ void load_shared(const Stage& stage, SharedInputs& shared) const {
    for_each_vector([&](int i, Wide span) { shared.vectors[i] = stage.load_shared(row_, span); });
  }

  __device__ __forceinline__ void run(const Stage& stage, const SharedInputs& shared) {
    shared_ = &shared;
    stage.run(row_, scalars_, *this);
  }

  template <class Use>
  __device__ __forceinline__ void pass(Use use) const {
    for_each_vector([&](int i, Wide span) { use(span, held_[i], shared_->vectors[i]); });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void for_each_vector(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Vectors; ++i) {
      const int offset = i * blockDim.x * Width;
      if (offset < left_) visit(i, Wide{int(threadIdx.x) * Width + offset, offset});
    }
  }

  typename Stage::Row row_;
  int left_;  // how many columns there are from this thread's first on
  typename Stage::template Held<Wide> held_[Vectors];
  typename Stage::Scalars scalars_;
  const SharedInputs* shared_;
};

// Each thread loads its share of up to `Rows` rows before it works on any. The rows must be aligned
// for vectors of `Width`, and be made of whole ones.
template <int Width, int Vectors, int Rows, class Stage>
__device__ __forceinline__ void run_short_rows(const Stage& given, const RowSchedule& schedule) {
  using Walk = HeldWalk<Stage, Width, Vectors>;
  const Stage stage = given.with_short_rows();  // Most arithmetic on columns then takes 32 bits.
  Walk walks[Rows];
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < Rows && (i == 0 || i < schedule.rows_per_thread); ++i)
      visit(walks[i], threadIdx.y + i * blockDim.y);
  };
  const BlockRows rows(schedule);
  for_each_row([&](Walk& walk, unsigned own) { walk.start(stage, schedule.cols, rows, own); });
  schedule.prefetch.start(stage, [&](bool with_own) {
    for_each_row(
        [&](Walk& walk, unsigned own) { walk.prefetch(stage, with_own, blockIdx.x + own == 0); });
  });
  wait_for_stream();
  for_each_row([&](Walk& walk, unsigned) { walk.load(stage); });
  typename Walk::SharedInputs shared;
  walks[0].load_shared(stage, shared);
  for_each_row([&](Walk& walk, unsigned) { walk.run(stage, shared); });
}

// This is a thread's share of a row in shared memory: four elements at a time, and then the rest.
template <class Stage>
struct StagedWalk : ShortWalk {
  const Stage& stage;
  const typename Stage::Row& row;
  int cols;
  bool is_aligned;  // in fours of 16 bits, which would use few of the banks if they moved singly

  template <class Use>
  __device__ __forceinline__ void pass(Use use) const {
    if (is_aligned) return take<4, Loose::in_fours>(0, cols, use);
    const int after_fours = cols & ~3;
    const int after_twos = blockDim.x == 1 ? cols & ~1 : after_fours;
    take<4>(0, after_fours, use);
    if (blockDim.x == 1 && cols & 2) take_one<2>(after_fours, use);
    take<1>(after_twos, cols, use);
  }

  template <int N, Loose Moves = Loose::singly, class Use>
  __device__ __forceinline__ void take(int begin, int end, Use use) const {
#pragma unroll 1
    for (int col = begin + N * threadIdx.x; col < end; col += N * blockDim.x)
      take_one<N, Moves>(col, use);
  }

  template <int N, Loose Moves = Loose::singly, class Use>
  __device__ __forceinline__ void take_one(int col, Use use) const {
    const LooseSpan<N, Moves> span{{col, col}};
    use(span, stage.load(row, span), stage.load_shared(row, span));
  }
};

// Short rows that are not aligned pass through shared memory, where each buffer has a tile of the
// block's rows. If they lie end to end, they then move to and from global memory as vectors.
template <class Stage>
class StagedRows {
  using Row = typename Stage::Row;

 public:
  __device__ __forceinline__ StagedRows(const Stage& stage, const RowSchedule& schedule)
      : stage_(stage), schedule_(schedule), rows_(schedule), cols_(schedule.cols) {}

  __device__ __forceinline__ void run() const {
    schedule_.prefetch.start(stage_, [&](bool with_own) { prefetch(with_own); });
    // These are loaded only after the copy, so they would add to its latency.
    if (threadIdx.x == 0)
      for_each_row([&](const Row& row, unsigned) { stage_.prefetch_scalars(row); });
    wait_for_stream();
    copy<true>();
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
#pragma unroll 1
    for (unsigned own = threadIdx.y; own < rows_.most; own += blockDim.y) {
      const bool has_row = own < rows_.count;
      Row row = stage_.row(has_row ? rows_.first + own : 0, 0);
      for_each_tile(row, [&](auto*& pointer, auto* tile, Access) { pointer = tile + own * cols_; });
      StagedWalk<Stage> walk{{has_row}, stage_, row, has_row ? cols_ : 0, is_in_fours(row)};
      stage_.run(row, stage_.load_scalars(row), walk);
    }
    __syncthreads();
    copy<false>();
  }

 private:
  // Returns whether the row has elements of 16 bits, and they all lie in aligned groups of four.
  __device__ __forceinline__ bool is_in_fours(Row& row) const {
    bool has_halves = false;
    unsigned leftovers = cols_ % 4u;
    const auto check = [&](const auto* pointer, auto) {
      if (sizeof *pointer != 2) return;
      has_halves = true;
      leftovers |= elements_to_alignment<4>(pointer);
    };
    stage_.for_each_own(row, check);
    stage_.for_each_input(row, check);
    return has_halves && leftovers == 0;
  }

  // Calls visit(pointer, tile, access). A tile has the alignment of the block's first element.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Row& row, Visit visit) const {
    Row first = stage_.row(rows_.first, 0);
    unsigned misalignments[Stage::own_buffers + 1];
    int tile = 0;
    stage_.for_each_own(first, [&](const auto* pointer, Access) {
      misalignments[tile++] = reinterpret_cast<unsigned long long>(pointer) % 16;
    });
    unsigned char* start = dynamic_shared();
    tile = 0;
    stage_.for_each_own(row, [&](auto*& pointer, Access access) {
      visit(pointer, as_elements_of(pointer, start + misalignments[tile++]), access);
      start += (rows_.most * cols_ + 15 & ~15) * sizeof *pointer + 16;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
#pragma unroll 1
    for (unsigned own = threadIdx.y; own < rows_.count; own += blockDim.y) {
      Row row = stage_.row(rows_.first + own, 0);
      visit(row, own);
    }
  }

  __device__ __forceinline__ void prefetch(bool with_own) const {
    if (!with_own && blockIdx.x + threadIdx.y > 0) return;
    for_each_row([&](const Row& row, unsigned own) {
#pragma unroll 1
      for (int col = 8 * threadIdx.x; col < cols_; col += 8 * blockDim.x)
        prefetch_inputs(stage_, row, Span<1, true>{col, col}, with_own, blockIdx.x + own == 0);
    });
  }

  // Copies the inputs `In` to their tiles, or else the outputs from theirs.
  template <bool In>
  __device__ __forceinline__ void copy() const {
    if (schedule_.is_dense) {
      Row first = stage_.row(rows_.first, 0);
      for_each_tile(first, [&](auto* pointer, auto* tile, Access access) {
        if (In ? access.reads : access.writes) copy_run<In>(pointer, tile, rows_.count * cols_);
      });
      return;
    }
    for_each_row([&](Row& row, unsigned own) {
      for_each_tile(row, [&](auto* pointer, auto* tile, Access access) {
        if (!(In ? access.reads : access.writes)) return;
#pragma unroll 4
        for (int col = threadIdx.x; col < cols_; col += blockDim.x)
          copy_element<In>(pointer + col, tile + own * cols_ + col);
      });
    });
  }

  // The whole block copies `count` neighbouring elements. Only those at the ends move singly.
  template <bool In, class T>
  __device__ __forceinline__ static void copy_run(const T* global, T* tile, unsigned count) {
    constexpr int width = 16 / sizeof(T);
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    const unsigned head = min(elements_to_alignment<width>(global), count);
    const unsigned body = (count - head) / width * width;
#pragma unroll 1
    for (unsigned i = thread * width; i < body; i += blockDim.x * blockDim.y * width) {
      if constexpr (In)
        start_to_stage(global + head + i, tile + head + i);
      else
        Vector<T, width>::load(tile + head + i).store(const_cast<T*>(global) + head + i);
    }
    const unsigned edge = thread < head ? thread : body + thread;
    if (edge < count) copy_element<In>(global + edge, tile + edge);
  }

  template <bool In, class T>
  __device__ __forceinline__ static void copy_element(const T* global, T* staged) {
    Vector<T, 1>::load_elements(In ? global : staged)
        .store_elements(In ? staged : const_cast<T*>(global));
  }

  __device__ __forceinline__ static void start_to_stage(const void* global, void* staged) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(staged)),
                 "l"(__cvta_generic_to_global(global))
                 : "memory");
#else
    *static_cast<uint4*>(staged) = *static_cast<const uint4*>(global);
#endif
  }

  const Stage& stage_;
  const RowSchedule& schedule_;
  const BlockRows rows_;
  const int cols_;
};

template <class Stage>
__device__ __forceinline__ void run_staged_rows(const Stage& stage, const RowSchedule& schedule) {
  StagedRows<Stage>(stage, schedule).run();
}

}  // namespace kb
