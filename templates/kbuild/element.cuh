// Scalar helpers with NumPy's rules: NaN wins a minimum or maximum, and division floors.
#pragma once

struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;

namespace kb {

// Floats are computed in one of these two types. Narrower ones are widened first.
template <class T>
inline constexpr bool is_real = false;
template <>
inline constexpr bool is_real<float> = true;
template <>
inline constexpr bool is_real<double> = true;

// The fp8 types only store numbers: they have no operators, and convert only explicitly.
template <class T>
inline constexpr bool is_fp8 = false;
template <>
inline constexpr bool is_fp8<__nv_fp8_e4m3> = true;
template <>
inline constexpr bool is_fp8<__nv_fp8_e5m2> = true;

// These say whether a magnitude rounds past the type's largest number, 448 or 57,344. Ties go to
// the even significand, which is the largest number's in e4m3 and not in e5m2.
__device__ __forceinline__ bool overflows(const __nv_fp8_e4m3&, float size) { return size > 464; }
__device__ __forceinline__ bool overflows(const __nv_fp8_e5m2&, float size) {
  return size >= 61440;
}

// Converts a result to an element type. CUDA's casts to fp8 saturate, whereas this overflows as f16
// and NumPy do: to infinity, or to NaN in e4m3, which has no infinity.
template <class To, class From>
__device__ __forceinline__ To narrow(From value) {
  if constexpr (is_fp8<To>) {
    const float single = static_cast<float>(value);
    To result(single);
    if (overflows(result, fabsf(single))) ++result.__x;  // the code after the largest number's
    return result;
  } else {
    return static_cast<To>(value);
  }
}

template <class T>
__device__ __forceinline__ T maximum(T a, T b) {
  if constexpr (is_fp8<T>)
    return float(a) > float(b) || isnan(float(a)) ? a : b;
  else
    return a > b || a != a ? a : b;
}

template <class T>
__device__ __forceinline__ T minimum(T a, T b) {
  if constexpr (is_fp8<T>)
    return float(a) < float(b) || isnan(float(a)) ? a : b;
  else
    return a < b || a != a ? a : b;
}

__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T>
__device__ __forceinline__ T clamp(T value, T low, T high) {
  return maximum(low, minimum(value, high));
}

template <class T>
__device__ __forceinline__ T magnitude(T value) {
  if constexpr (is_real<T>)
    return fabs(value);
  else
    return value < 0 ? -value : value;
}

// The remainder has the sign of `b`. An integer modulo 0 is 0.
template <class T>
__device__ __forceinline__ T mod(T a, T b) {
  T rest;
  if constexpr (is_real<T>)
    rest = fmod(a, b);
  else
    rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// The quotient is rounded down. An integer divided by 0 is 0.
template <class T>
__device__ __forceinline__ T floor_div(T a, T b) {
  if constexpr (is_real<T>)
    return b == 0 ? a / b : rint((a - fmod(a, b)) / b) - (mod(a, b) != fmod(a, b));
  else
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// An integer to a negative power is 0.
template <class T>
__device__ __forceinline__ T power(T base, T exponent) {
  if constexpr (is_real<T>) {
    if (exponent == 2) return base * base;
    if (exponent == 3) return base * base * base;
    return pow(base, exponent);
  } else {
    T result = exponent >= 0 ? 1 : 0;
    while (exponent > 0) {
      if (exponent % 2) result *= base;
      exponent /= 2;
      base *= base;
    }
    return result;
  }
}

}  // namespace kb
