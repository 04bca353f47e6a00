// What a reduction computes. Every operation has:
//   State          a partial result: `value`, and `extra` where one number is not enough
//   neutral()      an element that changes nothing, which idle lanes hold
//   empty()        the state of no elements
//   add(s, v, i)   takes in the elements v[0..N), the first at position i; positions must ascend
//   merge(a, b)    joins two states, and is commutative
//   any_order      whether the result's bits are the same in every order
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

// The least value of T, or the greatest.
template <class T, bool Least>
__device__ __forceinline__ T extreme() {
  if constexpr (is_real<T>) {
    return __int_as_float(Least ? 0xff800000 : 0x7f800000);
  } else {
    constexpr T greatest = static_cast<T>(~0ull >> (65 - 8 * sizeof(T)));
    return Least ? -greatest - 1 : greatest;
  }
}

template <int N, class T, class Join>
__device__ __forceinline__ T pairwise(const T* items, Join join) {
  if constexpr (N == 1)
    return items[0];
  else
    return join(pairwise<N / 2>(items, join), pairwise<N - N / 2>(items + N / 2, join));
}

// The operations whose state is one number, joined by Derived::join.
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

// The extreme value and its first position. NaN is more extreme than any number.
template <class T, bool Max>
struct IndexedExtremum {
  using Value = T;
  using State = kb::State<T, unsigned>;
  static constexpr bool any_order = true;
  static constexpr unsigned nowhere = ~0u;

  static __device__ T neutral() { return extreme<T, Max>(); }
  static __device__ State empty() { return {neutral(), nowhere}; }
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

  // An integer that is greater for a value that beats another, and equal for a tie.
  static __device__ int rank(T value) {
    int order;
    if constexpr (is_real<T>) {
      const int bits = __float_as_int(value + 0.0f);  // the sum makes -0 into +0
      order = bits ^ ((bits >> 31) & 0x7fffffff);
    } else {
      order = value;
    }
    return value != value ? 0x7fffffff : Max ? order : ~order;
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

  static __device__ T weight(T value, T top) {
    const T gap = value - (top == neutral() ? 0 : top);
    if constexpr (sizeof(T) == 4)
      return __expf(gap);
    else
      return exp(gap);
  }

  template <int N>
  static __device__ void add(State& state, const T (&items)[N], unsigned) {
    const T top = maximum(state.value, pairwise<N>(items, [](T a, T b) { return maximum(a, b); }));
    T weights[N];
#pragma unroll
    for (int i = 0; i < N; ++i) weights[i] = weight(items[i], top);
    const T sum = pairwise<N>(weights, [](T a, T b) { return a + b; });
    state = {top, state.extra * weight(state.value, top) + sum};
  }

  static __device__ State merge(State a, State b) {
    const T top = maximum(a.value, b.value);
    return {top, a.extra * weight(a.value, top) + b.extra * weight(b.value, top)};
  }

  static __device__ T result(State state, long long) {
    return isfinite(state.value) ? state.value + log(state.extra) : state.value;
  }
};

}  // namespace kb
