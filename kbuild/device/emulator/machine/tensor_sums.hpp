// How Hopper's tensor cores add and round, for mma.sync and for WGMMA. PTX does not specify it.
//
// A tensor core aligns the exact products and C to the largest of them, keeps some bits below that
// one's leading bit, and truncates the rest.
#pragma once

#include "floating.hpp"

// Returns the alignment for factors of any floating-point type but fp8.
constexpr TensorAlignment alignment_for(int min_exponent) {
  return {{min_exponent, min_exponent, f32::format.min_exponent()}, 25};
}

// Returns the exponent by which a factor, or C, is aligned.
KB_INLINE int aligned_exponent(double x, int min_exponent) {
  const int exponent = int((bit_cast<u64>(x) >> 52) & 0x7ff) - 1023;
  return exponent < min_exponent ? min_exponent : exponent;
}

// Even a C of zero keeps the sum from being aligned to any tiny product.
KB_INLINE int aligned_exponent_of_c(double c, const TensorAlignment& alignment) {
  return c != 0 ? aligned_exponent(c, alignment.min_exponents[2]) : -133;
}

// Returns a[0] * b[0] + ... + c, of finite terms that are each truncated to `kept_bits` below
// `max_exponent`. A product then has at most kept_bits + 2 bits, and their sum must fit in a `Sum`.
template <class Sum>
KB_INLINE double aligned_sum(const double* a, const double* b, int count, double c,
                             int max_exponent, int kept_bits) {
  const double scale = power_of_two(kept_bits - max_exponent);
  Sum products = 0;
  for (int k = 0; k < count; ++k) products += Sum(a[k] * b[k] * scale);
  return (s64(c * scale) + products) * power_of_two(max_exponent - kept_bits);
}

// An f32 sum is rounded towards zero, but a sum of 2^128 or more becomes infinite.
KB_INLINE u32 round_f32_sum(double total) {
  if (total != total) return f32::canonical_nan;
  const float nearest = total;
  const double magnitude = __builtin_fabs(total);
  const bool was_rounded_up = magnitude < 0x1p128 && __builtin_fabsf(nearest) > magnitude;
  return bit_cast<u32>(nearest) - u32(was_rounded_up);
}

KB_INLINE u16 round_f16_sum(double total) { return encode<f16, 0>(total); }
