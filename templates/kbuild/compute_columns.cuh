// The kernels of a [compute] stage that reduces down columns. Its rows are in groups of `length`,
// and each column of each group has a result. Such a `Stage` has what compute_rows.cuh lists, and:
//
//   row(group, number, col)        in place of row(number, col)
//   row_after(row, group, n, col)  the row that comes n after that one
//   Column                         the Reducers of one column, with merge(other) and set_count
//   finish(group, col, column)     stores what follows from a column's results
//
// The block's x lies along the columns, and each of its y takes some rows of one group. A thread
// keeps the same columns throughout. If the block spans the whole row, `run` may reduce that too.
#pragma once

#include "compute_rows.cuh"
#include "tile.cuh"

namespace kb {

struct ColumnSchedule {
  long long groups, length, cols;
  unsigned tiles;    // how many blocks lie side by side
  unsigned splits;   // how many blocks share a group's rows
  unsigned sharers;  // how many of a block's y do so, which is a power of two
  EarlyPrefetch prefetch;
  NextStart next;
  Merge merge;
};

// A thread loads `Vectors` of `Width` elements at a time, from each of `Rows` rows. If those
// loads alone would leave too little in flight, it `Prefetches` the next ones.
template <int Width, int Vectors, int Rows, bool Prefetches = false>
struct ColumnTile {
  static constexpr int width = Width;
  static constexpr int vectors = Vectors;
  static constexpr int rows = Rows;
  static constexpr bool prefetches = Prefetches;
};

// This is one thread's place in the grid.
struct ColumnPlace {
  unsigned tile, split, sharer;
  long long group;

  __device__ ColumnPlace(const ColumnSchedule& schedule, unsigned splits) {
    // A cluster is neighbouring blocks. Otherwise those read neighbouring memory.
    const unsigned per_group = splits * schedule.tiles;
    const unsigned group_block = quotient(blockIdx.x, per_group);
    const unsigned in_group = blockIdx.x - group_block * per_group;
    const bool is_cluster = schedule.merge == Merge::cluster;
    const unsigned fast = is_cluster ? splits : schedule.tiles;
    const unsigned slow_place = quotient(in_group, fast);
    const unsigned fast_place = in_group - slow_place * fast;
    split = is_cluster ? fast_place : slow_place;
    tile = is_cluster ? slow_place : fast_place;
    sharer = threadIdx.y & schedule.sharers - 1;
    const long long y = static_cast<long long>(group_block) * blockDim.y + threadIdx.y;
    group = y >> __ffs(schedule.sharers) - 1;
  }

 private:
  // Most launches have one group, and many have no split.
  __device__ static unsigned quotient(unsigned a, unsigned b) {
    if (a < b) return 0;
    hide_from_compiler(a);  // The compiler would otherwise divide in either case.
    return a / b;
  }
};

// These are the partial results of N neighbouring columns, which start at `col`.
template <class Stage, int N>
class ColumnResults {
  using Column = typename Stage::Column;

 public:
  Column columns[N];

  // Leaves the results of all the block's sharers in the first of them.
  __device__ __forceinline__ void merge_sharers(const ColumnSchedule& schedule, unsigned sharer) {
#pragma unroll 1
    for (unsigned distance = schedule.sharers / 2; distance > 0; distance /= 2) {
      if (sharer >= distance && sharer < 2 * distance) share();
      __syncthreads();
      if (sharer < distance) merge_shared(shared() + distance * blockDim.x);
    }
  }

#if __CUDA_ARCH__ >= 900
  // Merges the results of a cluster's blocks, and calls finish(i, column) once for each column. Its
  // threads share out the columns, and each loads all the blocks' parts of one at the same time.
  template <class Finish>
  __device__ __forceinline__ void merge_cluster(const ColumnSchedule& schedule,
                                                const ColumnPlace& place, Finish finish) const {
    constexpr int in_flight = sizeof(Column) > 16 ? 2 : max_cluster_blocks;
    if (place.sharer == 0) share();
    cluster_sync();
#pragma unroll 1
    for (unsigned i = place.split * schedule.sharers + place.sharer; i < N;
         i += schedule.splits * schedule.sharers) {
      Column* slot = shared() + (i * blockDim.y - place.sharer) * blockDim.x;
      Column whole;
      for_each_loaded<in_flight>(
          0, schedule.splits, 1,
          [&](unsigned rank) {
            return *static_cast<Column*>(__cluster_map_shared_rank(slot, rank));
          },
          [&](const Column& part) { whole.merge(part); });
      finish(i, whole);
    }
    cluster_sync();  // A block's shared memory must outlast the others' loads.
  }
#endif

  __device__ __forceinline__ void save(const Stage& stage, const ColumnSchedule& schedule,
                                       const ColumnPlace& place, long long col) const {
    Saved saved;
    memcpy(&saved, columns, sizeof columns);
    *partial(stage, schedule, place.group, place.split, col) = saved;
  }

  // Replaces the results with those of this sharer's part of the splits.
  __device__ __forceinline__ void restore(const Stage& stage, const ColumnSchedule& schedule,
                                          const ColumnPlace& place, long long col) {
    constexpr int in_flight = sizeof(Saved) > 16 ? 1 : sizeof(Saved) > 8 ? 4 : 8;
#pragma unroll
    for (Column& column : columns) column = Column();
    for_each_loaded<in_flight>(
        place.sharer, schedule.splits, schedule.sharers,
        [&](unsigned split) { return *partial(stage, schedule, place.group, split, col); },
        [&](const Saved& saved) {
#pragma unroll
          for (int i = 0; i < N; ++i) columns[i].merge(saved.columns[i]);
        });
  }

  __device__ __forceinline__ void finish(const Stage& stage, long long group, long long col) const {
#pragma unroll
    for (int i = 0; i < N; ++i) stage.finish(group, col + i, columns[i]);
  }

 private:
  struct alignas(N * sizeof(Column) % 16 ? alignof(Column) : 16) Saved {
    Column columns[N];
  };

  __device__ static Saved* partial(const Stage& stage, const ColumnSchedule& schedule,
                                   long long group, unsigned split, long long col) {
    const long long at = (group * schedule.splits + split) * schedule.cols + col;
    return reinterpret_cast<Saved*>(reinterpret_cast<Column*>(stage.partials) + at);
  }

  // A thread's N slots are a block's threads apart.
  __device__ static Column* shared() {
    return reinterpret_cast<Column*>(dynamic_shared()) + threadIdx.y * blockDim.x + threadIdx.x;
  }

  __device__ __forceinline__ void share() const {
#pragma unroll
    for (int i = 0; i < N; ++i) shared()[i * blockDim.x * blockDim.y] = columns[i];
  }

  __device__ __forceinline__ void merge_shared(const Column* slots) {
#pragma unroll
    for (int i = 0; i < N; ++i) columns[i].merge(slots[i * blockDim.x * blockDim.y]);
  }
};

// A ColumnWalk is one thread's share of one row at a time. It has the members of a RowWalk.
template <class Stage, class Tile>
class ColumnWalk {
 public:
  // A Span here also has the partial results of its columns.
  struct Span : kb::Span<Tile::width, true> {
    typename Stage::Column* columns;
    RowCount count;
  };

  __device__ __forceinline__ ColumnWalk(const Stage& stage, const ColumnSchedule& schedule)
      : stage_(stage), schedule_(schedule), place_(schedule, schedule.splits) {
    const unsigned in_tile =
        is_wide ? threadIdx.x / 32 * 32 * Tile::vectors + threadIdx.x % 32 : threadIdx.x;
    first_ =
        (static_cast<long long>(place_.tile) * Tile::vectors * blockDim.x + in_tile) * Tile::width;
    left_ = place_.group < schedule.groups ? clamp_to_tile(schedule.cols - first_) : 0;
  }

  __device__ __forceinline__ void run() {
    const long long first_row = place_.split * schedule_.sharers;
    schedule_.prefetch.start(stage_, [&](bool with_own) {
      prefetch(first_row, with_own, place_.split + place_.sharer + place_.group == 0);
    });
    schedule_.next.wait_for_stream();
    if constexpr (holds_shared) {
      has_row_ = true;
      const Row row = stage_.row(0, 0, first_);
      for_each_vector([&](int i, Span span) { shared_[i] = stage_.load_shared(row, span); });
    }
    // All the block's threads make the same turns, since a merge along the row needs them all.
#pragma unroll 1
    for (long long top = first_row; top < schedule_.length; top += Tile::rows * step(), ++turn_) {
      Held held[Tile::rows][Tile::vectors];
      typename Stage::Scalars scalars[Tile::rows];
      for_each_row(top, [&](int r, const Row& row) {
        for_each_vector([&](int i, Span span) { held[r][i] = stage_.load(row, span); });
        if (Stage::merges > 0 || has_row_) scalars[r] = stage_.load_scalars(row);
      });
      if constexpr (Tile::prefetches) prefetch(top + Tile::rows * step(), true, false);
      for_each_row(top, [&](int r, const Row& row) {
        row_ = &row;
        held_ = held[r];
        count_.advance(has_row_);
        if (Stage::merges > 0 || has_row_) stage_.run(row, scalars[r], *this);
      });
    }
    schedule_.next.after_loads();
#pragma unroll
    for (auto& results : results_)
#pragma unroll
      for (auto& column : results.columns) column.set_count(count_);
    has_row_ = true;
    finish();
  }

  template <class Use>
  __device__ __forceinline__ void pass(Use use) {
    for_each_vector([&](int i, Span span) {
      if constexpr (Stage::merges > 0) hide_from_compiler(held_[i]);
      use(span, held_[i], holds_shared ? shared_[i] : stage_.load_shared(*row_, span));
    });
  }

  template <class... Reducers>
  __device__ __forceinline__ bool merge(Reducers&... reducers) {
    RowExchange<Stage>::in_block(turn_, true, reducers...);
    return true;
  }

  __device__ bool leads() const {
    return has_row_ && place_.group < schedule_.groups && threadIdx.x == 0 && place_.tile == 0;
  }

 private:
  using Row = typename Stage::Row;
  using Held = typename Stage::template Held<Span>;

  // A thread that also reduces its row has no registers to spare for these.
  static constexpr bool holds_shared = Stage::merges == 0;

  // Single columns lie a warp apart, so that their offsets are constants of the instructions.
  static constexpr bool is_wide = Tile::width == 1 && Tile::vectors > 1 && Stage::merges == 0;

  __device__ unsigned step() const { return schedule_.splits * schedule_.sharers; }

  __device__ static int offset_of(int vector) {
    return vector * (is_wide ? 32 : blockDim.x) * Tile::width;
  }

  // Calls `visit` with each of the thread's rows in the turn that starts at `top`.
  template <class Visit>
  __device__ __forceinline__ void for_each_row(long long top, Visit visit) {
    const long long own = top + place_.sharer;
    const int rows_left =
        place_.group < schedule_.groups ? clamp_to_tile(schedule_.length - own) : 0;
    // A thread with no row still takes part in its merges, and reads the first row's values.
    static_assert(Stage::merges == 0 || Tile::rows == 1);
    const bool is_idle = Stage::merges > 0 && rows_left == 0;
    Row row = stage_.row(is_idle ? 0 : place_.group, is_idle ? 0 : own, first_);
#pragma unroll
    for (int r = 0; r < Tile::rows; ++r) {
      // Short columns end within half a turn.
      if (is_wide && (r == 2 || r == 4) && top + r * step() >= schedule_.length) break;
      has_row_ = int(r * step()) < rows_left;
      visit(r, row);
      row = stage_.row_after(row, place_.group, step(), first_);
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(Visit visit) {
#pragma unroll
    for (int i = 0; i < Tile::vectors; ++i) {
      const int offset = offset_of(i);
      if (has_row_ && offset < left_)
        visit(i, Span{{first_ + offset, offset}, results_[i].columns, count_});
    }
  }

  __device__ __forceinline__ void prefetch(long long top, bool with_own, bool is_first) {
    if (!with_own && !is_first) return;
    for_each_row(top, [&](int r, const Row& row) {
      for_each_vector([&](int, Span span) {
        prefetch_inputs(stage_, row, span, with_own, is_first && r == 0);
      });
    });
  }

  // Calls visit(results, their first vector) for the columns that are merged at one time. Single
  // columns are merged together, which takes fewer barriers.
  template <class Visit>
  __device__ __forceinline__ void for_each_merged(Visit visit) {
    constexpr int together = is_wide ? Tile::vectors : 1;
#pragma unroll
    for (int i = 0; i < Tile::vectors; i += together) {
      ColumnResults<Stage, together * Tile::width> merged;
      memcpy(&merged, results_ + i, sizeof merged);
      visit(merged, i);
      memcpy(results_ + i, &merged, sizeof merged);
    }
  }

  __device__ __forceinline__ void merge_sharers() {
    for_each_merged([&](auto& results, int) {
      if (schedule_.sharers > 1) __syncthreads();
      results.merge_sharers(schedule_, place_.sharer);
    });
  }

  __device__ __forceinline__ void finish() {
    merge_sharers();
#if __CUDA_ARCH__ >= 900
    if (schedule_.merge == Merge::cluster) {
      for_each_merged([&](auto& results, int first_vector) {
        results.merge_cluster(schedule_, place_, [&](int i, const auto& column) {
          const int offset = offset_of(first_vector + i / Tile::width);
          if (offset < left_)
            stage_.finish(place_.group, first_ + offset + i % Tile::width, column);
        });
      });
      return;
    }
#endif
    if (schedule_.merge == Merge::second_kernel || schedule_.merge == Merge::last_block) {
      if (place_.sharer == 0)
        for_each_vector(
            [&](int i, Span span) { results_[i].save(stage_, schedule_, place_, span.first); });
      if (schedule_.merge == Merge::second_kernel) return;
      const unsigned sharing = blockIdx.x / (schedule_.splits * schedule_.tiles) * schedule_.tiles;
      if (!is_last_block(stage_.arrivals + sharing + place_.tile, schedule_.splits)) return;
      for_each_vector(
          [&](int i, Span span) { results_[i].restore(stage_, schedule_, place_, span.first); });
      merge_sharers();
    }
    if (place_.sharer == 0)
      for_each_vector(
          [&](int i, Span span) { results_[i].finish(stage_, place_.group, span.first); });
  }

  const Stage& stage_;
  const ColumnSchedule& schedule_;
  const ColumnPlace place_;
  long long first_;  // of the thread's columns
  int left_;         // how many columns there are from that one on
  unsigned turn_ = 0;
  RowCount count_;
  bool has_row_;
  const Row* row_;
  Held* held_;
  typename Stage::template Shared<Span> shared_[Tile::vectors];
  ColumnResults<Stage, Tile::width> results_[Tile::vectors];
};

template <class Tile, class Stage>
__device__ __forceinline__ void run_columns(const Stage& stage, const ColumnSchedule& schedule) {
  ColumnWalk<Stage, Tile>(stage, schedule).run();
}

// This is the kernel of Merge::second_kernel, in which each thread has a single column.
template <class Stage>
__device__ __forceinline__ void merge_columns(const Stage& stage, const ColumnSchedule& schedule) {
  const ColumnPlace place(schedule, 1);
  const long long col = static_cast<long long>(place.tile) * blockDim.x + threadIdx.x;
  const bool exists = place.group < schedule.groups && col < schedule.cols;
  ColumnResults<Stage, 1> results;
  wait_for_stream();
  if (exists) results.restore(stage, schedule, place, col);
  results.merge_sharers(schedule, place.sharer);
  if (exists && place.sharer == 0) results.finish(stage, place.group, col);
}

}  // namespace kb
