// The partial results of [compute]'s reductions. Their operations are those of reduce_ops.cuh.
#pragma once

#include "compute_access.cuh"
#include "reduce_merge.cuh"

namespace kb {

// This sums the squares of the deviations from the mean, with no pass for that mean before it.
template <class T>
struct SquaredDeviations {
  using Value = T;
  struct State {
    T count, mean, squares;
  };

  static __device__ State empty() { return {}; }

  template <int N>
  static __device__ State of(const T (&items)[N]) {
    const T total = pairwise<N>(items, [](T a, T b) { return a + b; });
    const T mean = N & N - 1 ? divide_by_count<T>(total, N) : total / N;
    T squares = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) squares = fma(items[i] - mean, items[i] - mean, squares);
    return {N, mean, squares};
  }

  // This is Welford's update, for an item that has this share of the mean. It leaves the count.
  static __device__ void add_one(State& state, T item, T share) {
    const T gap = item - state.mean;
    state.mean = fma(gap, share, state.mean);
    state.squares = fma(gap, item - state.mean, state.squares);
  }

  // Counts are far from the ends of the range, so this needs no care for those.
  static __device__ T share(T part, T count) {
    if constexpr (is_same<T, float>)
      return __fdividef(part, count);
    else
      return part / count;
  }

  // This is the update of Chan, Golub and LeVeque.
  static __device__ State merge(State a, State b) {
    const T count = a.count + b.count;
    const T gap = b.mean - a.mean;
    const T step = a.count == 0 ? gap : gap * share(b.count, count);
    return {count, a.mean + step, fma(a.count * step, gap, a.squares + b.squares)};
  }

  static __device__ T result(State state, long long) { return state.squares; }
};

// This is LogSumExp with a quicker exponential. Its state has the maximum, and the sum of each
// exp(element - maximum), so a softmax needs only one pass for the two.
template <class T>
struct Exponentials : LogSumExp<T> {
  using State = kb::State<T, T>;

  static __device__ T shift(T largest) { return largest == -infinity() ? 0 : largest; }

  template <int N>
  static __device__ void add(State& state, const T (&items)[N], unsigned) {
    const T largest =
        maximum(state.value, pairwise<N>(items, [](T a, T b) { return maximum(a, b); }));
    T weights[N];
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = quick_exp(items[i] - shift(largest));
    state = {largest,
             rescaled(state, largest) + pairwise<N>(weights, [](T a, T b) { return a + b; })};
  }

  static __device__ T rescaled(State state, T largest) {
    return state.extra * quick_exp(state.value - shift(largest));
  }

  // As in the formula, it is NaN if every element is -inf.
  static __device__ T sum(State state, long long length) {
    return length && state.value == -infinity() ? not_a_number() : state.extra;
  }
};

// Merges each group of `count` neighbouring lanes, which is a power of two or at least 32.
template <class Op, int N>
__device__ __forceinline__ void merge_lane_groups(typename Op::State (&states)[N], int count) {
  if (count >= 32) {
    merge_lanes<Op>(states, 1, 32);
  } else {
#pragma unroll 1
    for (int distance = 1; distance < count; distance *= 2) merge_at_distance<Op>(states, distance);
  }
}

template <class Op>
__device__ __forceinline__ typename Op::State merged_lanes(typename Op::State state, int count) {
  typename Op::State states[] = {state};
  merge_lane_groups<Op>(states, count);
  return states[0];
}

template <class Op>
__device__ __forceinline__ typename Op::Value across_lanes(typename Op::Value value, int count) {
  return merged_lanes<Op>({value}, count).value;
}

template <class Op>
inline constexpr bool has_position = false;
template <class T, bool Max>
inline constexpr bool has_position<IndexedExtremum<T, Max>> = true;

// This is how many rows a thread has added to its columns.
struct RowCount {
  unsigned rows = 0;
  float turns = 0, reciprocal = 0;

  // Once a thread lacks a row, it gets no more. So the reciprocal need not wait for that test.
  __device__ void advance(bool has_row) {
    rows += has_row;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(++turns));
  }
};

// A Reducer is one reduction's partial result. `Slot` tells it apart from its stage's others.
template <class Operation, int Slot = 0>
struct Reducer {
  using Op = Operation;
  using Value = typename Op::Value;
  using State = typename Op::State;
  static constexpr int slot = Slot;
  State state = Op::empty();

  // Adds a span's elements. The spans must come in the order of their columns.
  template <class Span>
  __device__ __forceinline__ void add(Span span, const Value (&items)[Span::size]) {
    if constexpr (is_same<Op, SquaredDeviations<Value>>) {
      merge(Op::of(items));
    } else if constexpr (has_position<Op>) {
      // The operation numbers the items, and those numbers then become columns.
      State own{state.value, Op::nowhere};
      Op::add(own, items, 0);
      if (own.extra != Op::nowhere) state = {own.value, static_cast<unsigned>(span.col(own.extra))};
    } else {
      Op::add(state, items, 0);
    }
  }

  // Adds an element of a column. The positions must ascend from call to call. All a thread's
  // columns have the same `count`, which includes this element, so `set_count` stores it only at
  // the end.
  __device__ __forceinline__ void add(Value item, long long position, RowCount count) {
    const Value items[] = {item};
    if constexpr (is_same<Op, SquaredDeviations<Value>>)
      Op::add_one(state, item, is_same<Value, float> ? count.reciprocal : Value(1) / count.rows);
    else
      Op::add(state, items, static_cast<unsigned>(position));
  }

  __device__ __forceinline__ void set_count(RowCount count) {
    if constexpr (is_same<Op, SquaredDeviations<Value>>) state.count = count.rows;
  }

  __device__ __forceinline__ void merge(State other) { state = Op::merge(state, other); }

  // Every lane of the warp must call this, and each gets the result of its group of `count`.
  __device__ __forceinline__ void merge_lanes(int count) {
    using Plus = Sum<Value>;
    if constexpr (is_same<Op, Exponentials<Value>>) {
      const Value largest = across_lanes<Extremum<Value, true>>(state.value, count);
      state = {largest, across_lanes<Plus>(Op::rescaled(state, largest), count)};
    } else if constexpr (is_same<Op, SquaredDeviations<Value>>) {
      typename Plus::State sums[] = {{state.count}, {state.count * state.mean}};
      merge_lane_groups<Plus>(sums, count);
      const Value all = sums[0].value;
      const Value mean = all == 0 ? 0 : Op::share(sums[1].value, all);
      const Value gap = state.mean - mean;
      state = {all, mean, across_lanes<Plus>(state.squares + state.count * gap * gap, count)};
    } else {
      state = merged_lanes<Op>(state, count);
    }
  }

  __device__ __forceinline__ Value result() const { return Op::result(state, 0); }
  __device__ __forceinline__ Value extreme() const { return state.value; }
  __device__ __forceinline__ long long position() const { return Op::index(state); }
  __device__ __forceinline__ Value sum(long long length) const { return Op::sum(state, length); }
};

// Calls use(load(i)) for every `stride`th i from `first` to `end`, in order. It starts `InFlight`
// loads before it uses any, which the remainder of an unrolled loop would not do.
template <int InFlight, class Load, class Use>
__device__ __forceinline__ void for_each_loaded(unsigned first, unsigned end, unsigned stride,
                                                Load load, Use use) {
#pragma unroll 1
  for (; first < end; first += InFlight * stride) {
    decltype(load(first)) loaded[InFlight];
#pragma unroll
    for (int i = 0; i < InFlight; ++i)
      if (first + i * stride < end) loaded[i] = load(first + i * stride);
#pragma unroll
    for (int i = 0; i < InFlight; ++i)
      if (first + i * stride < end) use(loaded[i]);
  }
}

// This says how the blocks that share a reduction merge their partial results.
enum class Merge : int {
  none,
  second_kernel,  // They go to scratch, and the next launch merges them.
  last_block,     // They go to scratch, and the last block to end merges them.
  cluster,        // The blocks form a cluster, and merge through distributed shared memory.
};

// Returns whether this block is the last of `blocks` to get here, in which case it sees all that
// the others have written. The count wraps back to zero, so it is ready for the next launch.
__device__ __forceinline__ bool is_last_block(unsigned* arrivals, unsigned blocks) {
  __syncthreads();
  unsigned earlier = blocks;
  if (threadIdx.x == 0 && threadIdx.y == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(arrivals)), "r"(blocks - 1)
                 : "memory");
  return __syncthreads_or(earlier == blocks - 1);
}

}  // namespace kb
