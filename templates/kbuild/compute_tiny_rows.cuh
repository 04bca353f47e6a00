// The kernel of a [compute] stage whose rows have fewer than eight elements, such as points or
// colours. A thread takes whole rows, and each length has its own code, since a loop and its tests
// would cost more than the formulas do. compute_rows.cuh says what a Stage is. It may also be a
// transposed one, as in compute_short_columns.cuh.
#pragma once

#include "compute_prefetch.cuh"
#include "compute_reducer.cuh"

namespace kb {

inline constexpr int longest_tiny_row = 7;

struct TinyRowSchedule {
  unsigned rows;  // There are fewer than 2^31.
  int cols;
  unsigned rows_per_thread;
  EarlyPrefetch prefetch;
};

// A thread loads up to `Rows` rows, which are a block's threads apart, before it works on any.
template <int Cols, int Rows, class Stage>
__device__ __forceinline__ void run_rows_of(const Stage& given, const TinyRowSchedule& schedule) {
  const Stage stage = given.with_cols(Cols);
  const unsigned first = blockIdx.x * schedule.rows_per_thread * blockDim.x + threadIdx.x;
  const unsigned end = min(schedule.rows, first + schedule.rows_per_thread * blockDim.x);
  if (first >= end) return;
  SpanWalk<Stage, LooseSpan<Cols>> walks[Rows];
  // A row that the thread lacks repeats its first, so that no branch lies between the loads.
#pragma unroll
  for (unsigned i = 0, number = first; i < Rows; ++i, number += blockDim.x) {
    walks[i].start(stage, number < end ? number : first, 0);
    walks[i].load(stage);
  }
  // The inputs move down by one each time, so that this loop need not be unrolled.
#pragma unroll 1
  for (unsigned number = first; number < end; number += blockDim.x) {
    walks[0].start(stage, number, 0);
    walks[0].run(stage);
#pragma unroll
    for (int i = 1; i < Rows; ++i) {
      walks[i - 1].held = walks[i].held;
      walks[i - 1].scalars = walks[i].scalars;
    }
  }
}

// A thread takes up to four rows if they have at most `Elements` in all, and otherwise up to two.
template <int Elements, int Cols = 1, class Stage>
__device__ __forceinline__ void run_rows_of_any(const Stage& stage,
                                                const TinyRowSchedule& schedule) {
  if (Cols == longest_tiny_row || schedule.cols == Cols)
    run_rows_of<Cols, 4 * Cols <= Elements ? 4 : 2>(stage, schedule);
  else if constexpr (Cols < longest_tiny_row)
    run_rows_of_any<Elements, Cols + 1>(stage, schedule);
}

template <int Elements, class Stage>
__device__ __forceinline__ void run_tiny_rows(const Stage& given, const TinyRowSchedule& schedule) {
  const Stage stage = given.with_small_strides();
  schedule.prefetch.start_bulk(stage);
  wait_for_stream();
  run_rows_of_any<Elements>(stage, schedule);
}

}  // namespace kb
