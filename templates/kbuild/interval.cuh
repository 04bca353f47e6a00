// Interval arithmetic on integers, with which a kernel can learn what a formula gives over a whole
// tile. Each result covers that of the same operation on any numbers in its operands.
#pragma once

#include "element.cuh"

namespace kb {

// Both ends are included. As a truth value, it is (0, 0), (1, 1), or (0, 1) if it may be either.
struct Interval {
  long long low, high;

  __device__ Interval(long long only) : low(only), high(only) {}
  __device__ Interval(long long low, long long high) : low(low), high(high) {}

  __device__ bool is_always_true() const { return low; }
  __device__ bool may_be_true() const { return high; }
};

// Returns the least interval that covers both.
__device__ __forceinline__ Interval hull(Interval a, Interval b) {
  return {min(a.low, b.low), max(a.high, b.high)};
}

__device__ __forceinline__ Interval minimum(Interval a, Interval b) {
  return {min(a.low, b.low), min(a.high, b.high)};
}

__device__ __forceinline__ Interval maximum(Interval a, Interval b) {
  return {max(a.low, b.low), max(a.high, b.high)};
}

__device__ __forceinline__ Interval operator-(Interval a) { return {-a.high, -a.low}; }

__device__ __forceinline__ Interval operator+(Interval a, Interval b) {
  return {a.low + b.low, a.high + b.high};
}

__device__ __forceinline__ Interval operator-(Interval a, Interval b) { return a + -b; }

__device__ __forceinline__ Interval operator*(Interval a, Interval b) {
  return hull(hull(a.low * b.low, a.low * b.high), hull(a.high * b.low, a.high * b.high));
}

__device__ __forceinline__ Interval magnitude(Interval a) { return maximum(maximum(a, -a), 0); }

// These two are tight only for a divisor that is one positive number.
__device__ __forceinline__ Interval floor_div(Interval a, Interval b) {
  if (b.low == b.high && b.low > 0) return {floor_div(a.low, b.low), floor_div(a.high, b.low)};
  return hull(a, -a);
}

__device__ __forceinline__ Interval mod(Interval a, Interval b) {
  if (b.low != b.high || b.low <= 0) return hull(b, 0);
  const long long first = mod(a.low, b.low), last = first + (a.high - a.low);
  return last < b.low ? Interval(first, last) : Interval(0, b.low - 1);
}

__device__ __forceinline__ Interval operator!(Interval a) { return {!a.high, !a.low}; }
__device__ __forceinline__ Interval operator&&(Interval a, Interval b) {
  return {a.low && b.low, a.high && b.high};
}
__device__ __forceinline__ Interval operator||(Interval a, Interval b) { return !(!a && !b); }

__device__ __forceinline__ Interval operator<(Interval a, Interval b) {
  return {a.high < b.low, a.low < b.high};
}
__device__ __forceinline__ Interval operator>(Interval a, Interval b) { return b < a; }
__device__ __forceinline__ Interval operator<=(Interval a, Interval b) { return !(b < a); }
__device__ __forceinline__ Interval operator>=(Interval a, Interval b) { return !(a < b); }
__device__ __forceinline__ Interval operator!=(Interval a, Interval b) { return a < b || b < a; }
__device__ __forceinline__ Interval operator==(Interval a, Interval b) { return !(a != b); }

// This is `test ? then : otherwise`.
__device__ __forceinline__ Interval choose(Interval test, Interval then, Interval otherwise) {
  if (test.is_always_true()) return then;
  return test.may_be_true() ? hull(then, otherwise) : otherwise;
}

}  // namespace kb
