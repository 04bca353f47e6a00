// The kernels of a [compute] stage with no reduction. The threads are numbered through the whole
// array, and each works out which row it is in, so that no lane idles at the end of a row.
// compute_rows.cuh says what a Stage is.
#pragma once

#include "compute_access.cuh"
#include "compute_prefetch.cuh"

namespace kb {

// A unit is a vector or an element, depending on the kernel. There are fewer than 2^31 of them.
struct FlatSchedule {
  unsigned units;
  unsigned row_units;   // how many of them a row has
  unsigned multiplier;  // This is 2^31 * (the next power of two) / row_units + 1.
  unsigned units_per_thread;
  EarlyPrefetch prefetch;
};

// This says in which row a unit lies, and how many come before it there.
struct FlatPlace {
  unsigned row, in_row;

  __device__ FlatPlace(const FlatSchedule& schedule, unsigned unit)
      : row(__umulhi(2 * unit, schedule.multiplier) >> 32 - __clz(schedule.row_units - 1)),
        in_row(unit - row * schedule.row_units) {}

  __device__ void advance(const FlatSchedule& schedule) {
    if (++in_row < schedule.row_units) return;
    ++row;
    in_row = 0;
  }
};

// Each thread takes up to `Units` vectors of `Width`, which are a block's threads apart. The rows
// must be aligned for such vectors, and be made of whole ones.
template <int Width, int Units, class Stage>
__device__ __forceinline__ void run_flat(const Stage& given, const FlatSchedule& schedule) {
  using Walk = SpanWalk<Stage, ShortSpan<Width>>;
  const Stage stage = given.with_short_rows().with_small_strides();
  const unsigned first = blockIdx.x * schedule.units_per_thread * blockDim.x + threadIdx.x;
  const unsigned end = min(schedule.units, first + schedule.units_per_thread * blockDim.x);
  Walk walks[Units];
  const auto for_each_unit = [&](auto visit) {
#pragma unroll
    for (unsigned i = 0, unit = first; i < Units && unit < end; ++i, unit += blockDim.x)
      visit(walks[i], FlatPlace(schedule, unit));
  };
  schedule.prefetch.start(stage, [&](bool with_own) {
    for_each_unit([&](Walk& walk, const FlatPlace& place) {
      walk.start(stage, place.row, place.in_row * Width);
      if (walk.leads()) stage.prefetch_scalars(walk.row);
      prefetch_inputs(stage, walk.row, walk.span, with_own, place.row == 0);
    });
  });
  wait_for_stream();
  for_each_unit([&](Walk& walk, const FlatPlace& place) {
    walk.start(stage, place.row, place.in_row * Width);
    walk.load(stage);
  });
  for_each_unit([&](Walk& walk, const FlatPlace&) { walk.run(stage); });
}

template <int Width, class T>
__device__ __forceinline__ void load_tile(const T* global, T* tile) {
  const auto vector = Vector<T, Width>::load(global);
  memcpy(tile, &vector, sizeof vector);
}

template <int Width, class T>
__device__ __forceinline__ void store_tile(T* global, const T* tile) {
  Vector<T, Width> vector;
  memcpy(&vector, tile, sizeof vector);
  vector.store(global);
}

// Rows that lie end to end can move as aligned vectors even if those cross the rows' ends. This
// works on the vector that starts at element `first`. The pointers of its walks lead to the
// vector's place in this thread's registers. If it may cross a row's end, each element has its own
// walk.
template <int Width, class Stage>
__device__ __forceinline__ void run_crossing_vector(const Stage& stage,
                                                    const FlatSchedule& schedule, unsigned first) {
  Bits<16> tiles[Stage::own_buffers] = {};
  const auto for_each_tile = [&](typename Stage::Row& row, auto visit) {
    Bits<16>* tile = tiles;
    stage.for_each_own(row, [&](auto*& pointer, Access access) {
      visit(pointer, as_elements_of(pointer, tile++), access);
    });
  };
  typename Stage::Row start = stage.row(0, first);
  for_each_tile(start, [](auto* global, auto* tile, Access access) {
    if (access.reads) load_tile<Width>(global, tile);
  });

  FlatPlace place(schedule, first);
  const auto run_spans = [&](auto span) {
    constexpr int size = decltype(span)::size;
    SpanWalk<Stage, decltype(span)> walks[Width / size];
#pragma unroll
    for (int i = 0; i < Width / size; ++i, place.advance(schedule)) {
      walks[i].start(stage, place.row, place.in_row);
      for_each_tile(walks[i].row, [&](auto*& pointer, auto* tile, Access) { pointer = tile + i; });
      walks[i].load(stage);
    }
#pragma unroll
    for (int i = 0; i < Width / size; ++i) walks[i].run(stage);
  };
  // All the lanes of a warp take the same branch.
  const unsigned before = threadIdx.x % 32 * Width;
  if (place.in_row >= before && place.in_row - before + 32 * Width <= schedule.row_units)
    run_spans(LooseSpan<Width>{});
  else
    run_spans(LooseSpan<1>{});

  for_each_tile(start, [](auto* global, auto* tile, Access access) {
    if (access.writes) store_tile<Width>(as_elements_of(global, global), tile);
  });
}

// Each thread takes one vector. The last block takes the elements after the last whole vector.
template <int Width, class Stage>
__device__ __forceinline__ void run_crossing(const Stage& given, const FlatSchedule& schedule) {
  const Stage stage = given.with_short_rows().with_small_strides();
  const unsigned first = (blockIdx.x * blockDim.x + threadIdx.x) * Width;
  const unsigned in_vectors = schedule.units / Width * Width;
  SpanWalk<Stage, ShortSpan<1>> single;
  schedule.prefetch.start(stage, [&](bool) {
    if (first >= in_vectors) return;
    const FlatPlace place(schedule, first);
    single.start(stage, place.row, place.in_row);
    if (place.in_row < Width) stage.prefetch_scalars(single.row);
    prefetch_inputs(stage, single.row, single.span, false, place.row == 0);
  });
  wait_for_stream();
  if (first < in_vectors) {
    run_crossing_vector<Width>(stage, schedule, first);
  } else if (blockIdx.x == gridDim.x - 1 && in_vectors + threadIdx.x < schedule.units) {
    const FlatPlace place(schedule, in_vectors + threadIdx.x);
    single.start(stage, place.row, place.in_row);
    single.load(stage);
    single.run(stage);
  }
}

}  // namespace kb
