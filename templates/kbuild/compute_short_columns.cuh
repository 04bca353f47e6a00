// The kernel of a [compute] stage whose columns are so short that a few threads hold each in their
// registers, for all the passes. Such a Stage is one along rows, as in compute_rows.cuh, that sees
// its buffers transposed: each of its rows is a column, whose elements lie a stride apart.
//
// The block's x lies across the columns, and each of its y takes a part of their length.
#pragma once

#include "compute_prefetch.cuh"
#include "compute_reducer.cuh"
#include "tile.cuh"

namespace kb {

struct ShortColumnSchedule {
  unsigned columns;  // There are fewer than 2^31.
  int length;
  int part_length;  // the most elements that a thread takes
  EarlyPrefetch prefetch;
  NextStart next;
};

// This is a thread's part of one column: up to `Fours` groups of four elements, and then up to
// three more. It has the members of a RowWalk.
template <class Stage, int Fours>
class ShortColumnWalk {
  using Four = LooseSpan<4, Loose::conditional>;
  using One = LooseSpan<1, Loose::conditional>;

 public:
  __device__ __forceinline__ ShortColumnWalk(const Stage& stage,
                                             const ShortColumnSchedule& schedule)
      : stage_(stage), first_(threadIdx.y * schedule.part_length & 0xffff) {
    // A thread beyond the last column takes part in the merges, with no elements.
    const unsigned number = blockIdx.x * blockDim.x + threadIdx.x;
    has_column_ = number < schedule.columns;
    row_ = stage.row(has_column_ ? number : 0, first_);
    count_ = has_column_ ? clamp(schedule.length - first_, 0, schedule.part_length) : 0;
  }

  __device__ __forceinline__ void run(const NextStart& next) {
    for_each_span([&](auto span, auto& held) { held = stage_.load(row_, span); });
    next.after_loads();
    stage_.run(row_, stage_.load_scalars(row_), *this);
  }

  template <class Use>
  __device__ __forceinline__ void pass(Use use) {
    for_each_span([&](auto span, auto& held) {
      // Keeping what an earlier pass has computed would take more registers than the inputs do.
      if constexpr (Stage::passes > 1) hide_from_compiler(held);
      use(span, held, stage_.load_shared(row_, span));
    });
  }

  template <class... Reducers>
  __device__ __forceinline__ bool merge(Reducers&... reducers) {
    const bool has_later_pass = ++merges_ < Stage::passes;
    if (blockDim.y == 1) return true;
    ((parts<Reducers>()[threadIdx.y * blockDim.x] = reducers.state), ...);
    __syncthreads();
    if (!has_later_pass && threadIdx.y > 0) return false;
    // Every thread merges the parts in the same order, so all get the same bits.
    ((reducers.state = parts<Reducers>()[0]), ...);
#pragma unroll 2
    for (unsigned y = 1; y < blockDim.y; ++y)
      (reducers.merge(parts<Reducers>()[y * blockDim.x]), ...);
    return true;
  }

  __device__ bool leads() const { return has_column_ && threadIdx.y == 0; }

 private:
  // The parts of this thread's column are a row of the block apart.
  template <class Reducer>
  __device__ static typename Reducer::State* parts() {
    const unsigned before = Reducer::slot * blockDim.x * blockDim.y * Stage::state_words * 4;
    return reinterpret_cast<typename Reducer::State*>(dynamic_shared() + before) + threadIdx.x;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_span(Visit visit) {
#pragma unroll
    for (int i = 0; i < Fours && 4 * i + 4 <= count_; ++i)
      visit(Four{{first_ + 4 * i, 4 * i}}, fours_[i]);
#pragma unroll
    for (int i = 0; i < 3 && i < (count_ & 3); ++i) {
      const int offset = (count_ & 0xfffc) + i;
      visit(One{{first_ + offset, offset}}, rest_[i]);
    }
  }

  const Stage& stage_;
  const int first_;  // the position of this thread's first element in the column
  int count_;
  bool has_column_;
  int merges_ = 0;
  typename Stage::Row row_;
  typename Stage::template Held<Four> fours_[Fours];
  typename Stage::template Held<One> rest_[3];
};

template <int Fours, class Stage>
__device__ __forceinline__ void run_short_columns(const Stage& given,
                                                  const ShortColumnSchedule& schedule) {
  const Stage stage = given.with_small_strides();
  ShortColumnWalk<Stage, Fours> walk(stage, schedule);
  schedule.prefetch.start_bulk(stage);
  schedule.next.wait_for_stream();
  walk.run(schedule.next);
}

}  // namespace kb
