// The operations of a [reduction]. Each one has:
//
//   Value                  the type in which it accumulates
//   State                  a partial result: `value`, and `extra` where one number is not enough
//   any_order              whether the result has the same bits in every order of summation
//   neutral()              returns the identity element, which idle lanes hold
//   empty()                returns the state of no elements
//   add(state, items, i)   adds an array of elements, the first at position i; i must ascend
//   merge(a, b)            joins two states, and is commutative
//   result(state, length)  returns the final value, for a reduced axis of this length
#pragma once

#include "element.cuh"

namespace kb {

template <class T, class Extra = void>
struct State {
  static constexpr bool has_extra = true;
  T value;
  Extra extra;
};

template <class T>
struct State<T, void> {
  static constexpr bool has_extra = false;
  T value;
};

// Returns the least value of T if `Least`, and otherwise the greatest. A float's are infinite.
template <class T, bool Least>
__device__ __forceinline__ T extreme() {
  if constexpr (is_real<T>) {
    constexpr unsigned infinity_bits = 0x7f800000;
    constexpr unsigned sign_bit = 0x80000000;
    return __int_as_float(Least ? sign_bit | infinity_bits : infinity_bits);
  } else {
    constexpr int value_bits = 8 * sizeof(T) - 1;
    constexpr T greatest = static_cast<T>((1ull << value_bits) - 1);
    return Least ? -greatest - 1 : greatest;
  }
}

// Reduces N items as a balanced tree.
template <int N, class T, class Join>
__device__ __forceinline__ T pairwise(const T* items, Join join) {
  if constexpr (N == 1)
    return items[0];
  else
    return join(pairwise<N / 2>(items, join), pairwise<N - N / 2>(items + N / 2, join));
}

// Fold is the base of the operations whose state is one number, which Derived::join combines.
template <class Derived, class T>
struct Fold {
  using Value = T;
  using State = kb::State<T>;
  static __device__ State empty() { return {Derived::neutral()}; }
  static __device__ State merge(State a, State b) { return {Derived::join(a.value, b.value)}; }
  static __device__ T result(State state, long long) { return state.value; }

  template <int N>
  static __device__ void add(State& state, const T (&items)[N], unsigned) {
    state = merge(state, {pairwise<N>(items, [](T a, T b) { return Derived::join(a, b); })});
  }
};

template <class T>
struct Sum : Fold<Sum<T>, T> {
  static constexpr bool any_order = !is_real<T>;
  static __device__ T neutral() { return 0; }
  static __device__ T join(T a, T b) { return a + b; }
};

template <class T>
struct Mean : Sum<T> {
  static __device__ auto result(State<T> state, long long length) {
    if constexpr (is_real<T>)
      return state.value / static_cast<T>(length);
    else
      return static_cast<double>(state.value) / static_cast<double>(length);
  }
};

template <class T, bool Max>
struct Extremum : Fold<Extremum<T, Max>, T> {
  static constexpr bool any_order = true;
  static __device__ T neutral() { return extreme<T, Max>(); }
  static __device__ T join(T a, T b) { return Max ? maximum(a, b) : minimum(a, b); }
};

// This finds the extreme value, and keeps its first position in `extra`. NaN beats every number.
template <class T, bool Max>
struct IndexedExtremum {
  using Value = T;
  using State = kb::State<T, unsigned>;
  static constexpr bool any_order = true;
  static constexpr unsigned nowhere = ~0u;

  static __device__ T neutral() { return extreme<T, Max>(); }
  static __device__ State empty() { return {neutral(), nowhere}; }

  // Returns whether `a` is strictly more extreme than `b`. Nothing beats NaN.
  static __device__ bool beats(T a, T b) { return !(Max ? a <= b : a >= b) & (b == b); }

  template <int N>
  static __device__ void add(State& state, const T (&items)[N], unsigned first) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool take = beats(items[i], state.value);
      state = {take ? items[i] : state.value, take ? first + i : state.extra};
    }
  }

  static __device__ State merge(State a, State b) {
    const bool take = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.extra < a.extra));
    return {take ? b.value : a.value, take ? b.extra : a.extra};
  }

  // Maps a 32-bit value to an integer key, so that the warp's integer reduction can find the
  // winner. A value that beats another has a greater key, and ties have equal keys.
  static __device__ int rank(T value) {
    constexpr int int_max = 0x7fffffff;
    int order;
    if constexpr (is_real<T>) {
      const int bits = __float_as_int(value + 0.0f);  // the sum makes -0 into +0
      // Negative floats sort backwards as integers, so their magnitude bits are flipped.
      order = bits ^ ((bits >> 31) & int_max);
    } else {
      order = value;
    }
    const int key = Max ? order : ~order;
    return value != value ? int_max : key;
  }

  static __device__ T result(State state, long long) { return state.value; }

  // No position is recorded when every element equals neutral(), and then the first one wins.
  static __device__ unsigned index(State state) { return state.extra == nowhere ? 0 : state.extra; }
};

// `value` is the maximum so far, and `extra` the sum of exp(element - maximum).
template <class T>
struct LogSumExp {
  using Value = T;
  using State = kb::State<T, T>;
  static constexpr bool any_order = false;

  static __device__ T neutral() { return extreme<T, true>(); }
  static __device__ State empty() { return {neutral(), 0}; }

  // Returns exp(value - largest). If both are -inf, that is 0 and not NaN.
  static __device__ T weight(T value, T largest) {
    const T gap = value - (largest == neutral() ? 0 : largest);
    if constexpr (sizeof(T) == 4)
      return __expf(gap);
    else
      return exp(gap);
  }

  template <int N>
  static __device__ void add(State& state, const T (&items)[N], unsigned) {
    const T largest =
        maximum(state.value, pairwise<N>(items, [](T a, T b) { return maximum(a, b); }));
    T weights[N];
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = weight(items[i], largest);
    const T sum = pairwise<N>(weights, [](T a, T b) { return a + b; });
    state = {largest, state.extra * weight(state.value, largest) + sum};
  }

  static __device__ State merge(State a, State b) {
    const T largest = maximum(a.value, b.value);
    return {largest, a.extra * weight(a.value, largest) + b.extra * weight(b.value, largest)};
  }

  static __device__ T result(State state, long long) {
    return isfinite(state.value) ? state.value + log(state.extra) : state.value;
  }
};

}  // namespace kb
