// The arithmetic of [compute]: quick forms of a few functions, and rounding to each dtype.
#pragma once

#include "element.cuh"

struct __half;
struct __nv_bfloat16;

namespace kb {

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

template <class T>
inline constexpr bool is_half = is_same<T, __half> || is_same<T, __nv_bfloat16>;
template <class T>
inline constexpr bool is_float = is_real<T> || is_half<T> || is_fp8<T>;

__device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }
__device__ __forceinline__ float not_a_number() { return __int_as_float(0x7fffffff); }

// In f32 this is as if x were off by one rounding. Results below the normal range become 0.
__device__ __forceinline__ float quick_exp(float x) {
  constexpr float log2_e = 1.442695041f;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * log2_e));
  return x;
}
__device__ __forceinline__ double quick_exp(double x) { return exp(x); }

// In f32 this is within two units in the last place, over the whole range.
__device__ __forceinline__ float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ __forceinline__ double quick_divide(double a, double b) { return a / b; }

// Divides by a count of elements. One correction makes the quotient as accurate as a division's,
// and all a thread's means share the reciprocal.
template <class T>
__device__ __forceinline__ T divide_by_count(T total, T count) {
  const T reciprocal = 1 / count;
  const T estimate = total * reciprocal;
  const T remainder = fma(-estimate, count, total);  // It is NaN if an infinity takes part.
  return fabs(remainder) > 0 ? fma(remainder, reciprocal, estimate) : estimate;
}

// This is a / b for any `b` that many quotients share. The scale keeps its reciprocal in the normal
// range. It is correctly rounded, unless the scaled `a` is under 2^-100.
__device__ __forceinline__ float divide_by_shared(float a, float b) {
  const float scale = fabs(b) < 0x1p-64f ? 0x1p64f : fabs(b) > 0x1p64f ? 0x1p-64f : 1;
  return divide_by_count(a * scale, b * scale);
}
__device__ __forceinline__ double divide_by_shared(double a, double b) { return a / b; }

__device__ __forceinline__ float sigmoid(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(1 + quick_exp(-x)));
  return x;
}
__device__ __forceinline__ double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// This is `mod`, and is quick if `a` is less than one `b` outside the range from 0 to `b`.
__device__ __forceinline__ long long wrap(long long a, long long b) {
  if (a >= 0 && a < b) return a;
  const long long near = a < 0 ? a + b : a >= b ? a - b : a;
  return b > 0 && static_cast<unsigned long long>(near) < b ? near : mod(a, b);
}

// Rounds to the nearest number of type To, and to the even one in a tie. A float that is beyond the
// range of an integer type or of fp8 becomes its largest number. As an integer, NaN becomes 0.
template <class To, class From>
__device__ __forceinline__ To round_to(From value) {
  if constexpr (is_float<To> && !is_real<From>) {
    return round_to<To>(static_cast<double>(value));
  } else if constexpr (is_float<To> || is_same<To, bool> || !is_real<From>) {
    return static_cast<To>(value);
  } else {
    constexpr bool is_signed = To(-1) < To(1);
    constexpr To greatest = ~0ull >> (64 - 8 * sizeof(To) + is_signed);
    constexpr To least = is_signed ? -greatest - 1 : 0;
    if constexpr (sizeof(To) == 1 && is_same<From, float>) {
      int whole;  // This instruction saturates by itself.
      if constexpr (is_signed)
        asm("cvt.rni.s8.f32 %0, %1;" : "=r"(whole) : "f"(value));
      else
        asm("cvt.rni.u8.f32 %0, %1;" : "=r"(whole) : "f"(value));
      return whole;
    }
    const From whole = value == value ? rint(value) : 0;
    if (whole <= From(least)) return least;
    return whole >= From(greatest) ? greatest : static_cast<To>(whole);
  }
}

// Returns the bits of two floats, rounded to a type of 16 or 8 bits. `low` is the first.
template <class To>
__device__ __forceinline__ unsigned round_pair(float low, float high) {
  unsigned bits;
  if constexpr (is_same<To, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else if constexpr (is_same<To, __nv_bfloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    if constexpr (is_same<To, __nv_fp8_e4m3>)
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    else
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    bits = pair;
#else
    bits = To(low).__x | To(high).__x << 8;
#endif
  }
  return bits;
}

}  // namespace kb
