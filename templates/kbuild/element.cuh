// Scalar helpers with NumPy's rules: NaN wins a minimum or maximum, and division floors.
#pragma once

namespace kb {

template <class T>
inline constexpr bool is_real = false;
template <>
inline constexpr bool is_real<float> = true;
template <>
inline constexpr bool is_real<double> = true;

template <class T>
__device__ __forceinline__ T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
__device__ __forceinline__ T minimum(T a, T b) {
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

template <class T>
__device__ __forceinline__ T mod(T a, T b) {
  T rest;
  if constexpr (is_real<T>)
    rest = fmod(a, b);
  else
    rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
__device__ __forceinline__ T floor_div(T a, T b) {
  if constexpr (is_real<T>)
    return b == 0 ? a / b : rint((a - mod(a, b)) / b);
  else
    return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T>
__device__ __forceinline__ T power(T base, T exponent) {
  if constexpr (is_real<T>) {
    return exponent == 2 ? base * base : exponent == 3 ? base * base * base : pow(base, exponent);
  } else {
    T result = exponent >= 0;
    for (; exponent > 0; exponent /= 2, base *= base)
      if (exponent % 2) result *= base;
    return result;
  }
}

}  // namespace kb
