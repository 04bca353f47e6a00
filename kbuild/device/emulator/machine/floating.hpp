// PTX's floating-point instructions and conversions. Each is fp_<name><format, modifiers>(bits...).
#pragma once

#include "integer.hpp"

// A format: its bits in a register, and a host type that holds each of its values exactly.
template <class B, class R, int Exponent, int Fraction, bool Infinity = true>
struct Floating {
  using Bits = B;
  using Real = R;
  static constexpr Format format{Exponent, Fraction, Infinity};
  static constexpr bool native = sizeof(B) == sizeof(R);
  static constexpr B sign = B(1) << (Exponent + Fraction), nan = sign - 1;
  static constexpr B exponent_mask = B(nan >> Fraction << Fraction);
};
using f64 = Floating<u64, double, 11, 52>;
using f32 = Floating<u32, float, 8, 23>;
using f16 = Floating<u16, double, 5, 10>;
using bf16 = Floating<u16, double, 8, 7>;
using tf32 = Floating<u32, double, 8, 10>;
using e4m3 = Floating<u8, double, 4, 3, false>;
using e5m2 = Floating<u8, double, 5, 2>;

template <u64 M>
constexpr Rounding rounding = Rounding(M & 7);

#define KB_FP               \
  template <class F, u64 M> \
  KB_INLINE typename F::Bits
#define KB_BITS typename F::Bits

KB_FP flush(KB_BITS bits) {
  return M & m_ftz && !(bits & F::exponent_mask) ? bits & F::sign : bits;
}

template <class F, u64 M = 0>
KB_INLINE typename F::Real value(KB_BITS bits) {
  if constexpr (F::native)
    return bit_cast<typename F::Real>(flush<F, M>(bits));
  else
    return kb_widen(flush<F, M>(bits), F::format);
}

// The bits of a result. Only f64 keeps a NaN's payload.
KB_FP result(typename F::Real x) {
  if (M & m_sat) x = x > 1 ? 1 : x > 0 ? x : 0;
  if (M & m_relu && x <= 0) x = 0;
  if (sizeof(KB_BITS) < 8 && x != x) return F::nan;
  if constexpr (F::native)
    return flush<F, M>(bit_cast<KB_BITS>(x));
  else
    return flush<F, M>(kb_narrow(x, F::format, rounding<M>, M & m_satfinite));
}

KB_INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KB_INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

// a + b with the last bit set if it is inexact, so that rounding it again gives the right answer.
KB_INLINE double add_to_odd(double a, double b) {
  const double sum = a + b, part = sum - a, error = (a - (sum - part)) + (b - part);
  if (error == 0 || error != error || bit_cast<u64>(sum) & 1) return sum;
  return bit_cast<double>(bit_cast<u64>(sum) + ((error > 0) == (sum > 0) ? 1 : -1));
}

template <class F, u64 M, Operation Op>
KB_INLINE KB_BITS rounded(KB_BITS x, KB_BITS y, KB_BITS z) {
  const auto a = value<F, M>(x), b = value<F, M>(y), c = value<F, M>(z);
  if constexpr (rounding<M> != Rounding::nearest && sizeof a == 4)
    return result<F, M>(kb_directed_f32(Op, rounding<M>, a, b, c));
  else if constexpr (rounding<M> != Rounding::nearest)
    return result<F, M>(kb_directed_f64(Op, rounding<M>, a, b, c));
  else if constexpr (Op == Operation::add)
    return result<F, M>(a + b);
  else if constexpr (Op == Operation::mul)
    return result<F, M>(a * b);
  else if constexpr (Op == Operation::div)
    return result<F, M>(a / b);
  else if constexpr (Op == Operation::sqrt)
    return result<F, M>(__builtin_sqrt(a));
  else if constexpr (F::native)
    return result<F, M>(fused(a, b, c));
  else
    return result<F, M>(add_to_odd(a * b, c));
}

// A result that reaches the least normal number only through a subnormal's coarser rounding is
// still flushed. Twice the value is normal, and shows how it rounds at full precision.
template <class F, u64 M, Operation Op>
KB_INLINE KB_BITS arithmetic(KB_BITS x, KB_BITS y = 0, KB_BITS z = 0) {
  const KB_BITS bits = rounded<F, M, Op>(x, y, z), least_normal = KB_BITS(1)
                                                                  << F::format.fraction_bits;
  if (M & m_ftz && sizeof bits < 8 && Op != Operation::add && (bits & F::nan) == least_normal) {
    const double a = value<F, M>(x), b = value<F, M>(y),
                 exact = Op == Operation::div ? a / b : add_to_odd(a * b, value<F, M>(z));
    if ((kb_narrow(2 * exact, F::format, rounding<M>, false) & F::nan) < 2 * least_normal)
      return bits & F::sign;
  }
  return bits;
}

KB_FP fp_add(KB_BITS a, KB_BITS b) { return arithmetic<F, M, Operation::add>(a, b); }
KB_FP fp_sub(KB_BITS a, KB_BITS b) { return arithmetic<F, M, Operation::add>(a, b ^ F::sign); }
KB_FP fp_mul(KB_BITS a, KB_BITS b) { return arithmetic<F, M, Operation::mul>(a, b); }
KB_FP fp_fma(KB_BITS a, KB_BITS b, KB_BITS c) { return arithmetic<F, M, Operation::fma>(a, b, c); }
KB_FP fp_mad(KB_BITS a, KB_BITS b, KB_BITS c) { return fp_fma<F, M>(a, b, c); }
KB_FP fp_sqrt(KB_BITS a) { return arithmetic<F, M, Operation::sqrt>(a); }
KB_FP fp_neg(KB_BITS a) { return result<F, M>(-value<F, M>(a)); }
KB_FP fp_abs(KB_BITS a) { return result<F, M>(value<F, M>(a & F::nan)); }
KB_FP fp_copysign(KB_BITS from, KB_BITS to) { return (from & F::sign) | (to & F::nan); }

KB_FP fp_div(KB_BITS a, KB_BITS b) {
  // The approximate form multiplies by a reciprocal, which is flushed when it is subnormal.
  if (M & m_approx && __builtin_fabs(value<F>(b)) > 0x1p126) return fp_mul<F, M>(a, b & F::sign);
  return arithmetic<F, M, Operation::div>(a, b);
}

// Approximate instructions get the correctly rounded value, which is within their stated error.
// Those of f64 that flush subnormals work on the upper half of the register.
template <class F, u64 M>
constexpr KB_BITS coarse =
    sizeof(KB_BITS) == 8 && M & m_ftz ? KB_BITS(~0ull << 32) : KB_BITS(~0ull);
KB_FP fp_rcp(KB_BITS a) {
  return arithmetic<F, M, Operation::div>(result<F, 0>(1), a & coarse<F, M>) & coarse<F, M>;
}
KB_FP fp_rsqrt(KB_BITS a) {
  return result<F, M>(1 / __builtin_sqrt(value<F, M>(a & coarse<F, M>))) & coarse<F, M>;
}
KB_FP fp_ex2(KB_BITS a) { return result<F, M>(__builtin_exp2(value<F, M>(a))); }
KB_FP fp_lg2(KB_BITS a) { return result<F, M>(__builtin_log2(value<F, M>(a))); }
KB_FP fp_sin(KB_BITS a) { return result<F, M>(__builtin_sin(value<F, M>(a))); }
KB_FP fp_cos(KB_BITS a) { return result<F, M>(__builtin_cos(value<F, M>(a))); }
KB_FP fp_tanh(KB_BITS a) { return result<F, M>(__builtin_tanh(value<F, M>(a))); }

template <class F, u64 M, bool Max>
KB_INLINE KB_BITS extremum(KB_BITS x, KB_BITS y) {
  const KB_BITS sign = M & m_xorsign ? (x ^ y) & F::sign : 0,
                keep = M & m_xorsign ? F::nan : F::nan | F::sign;
  x = flush<F, M>(x & keep), y = flush<F, M>(y & keep);
  const auto a = value<F>(x), b = value<F>(y);
  if (M & m_NaN ? a != a || b != b : a != a && b != b) return result<F, 0>(a + b);
  if (a == b) return sign | (Max ? x & y : x | y);  // +0 is greater than -0
  return sign | (b != b || (Max ? a > b : a < b) ? x : y);
}
KB_FP fp_max(KB_BITS a, KB_BITS b) { return extremum<F, M, true>(a, b); }
KB_FP fp_min(KB_BITS a, KB_BITS b) { return extremum<F, M, false>(a, b); }

template <class F, u64 M, u32 Outcomes>
KB_INLINE bool fp_compare(KB_BITS a, KB_BITS b) {
  return holds<Outcomes>(value<F, M>(a), value<F, M>(b));
}

// Zero counts as normal.
enum : u32 { is_normal = 1, is_subnormal = 2, is_infinite = 4, is_nan = 8 };
template <class F, u32 Classes>
KB_INLINE bool fp_test(KB_BITS bits) {
  bits &= F::nan;
  return Classes & (bits > F::exponent_mask              ? is_nan
                    : bits == F::exponent_mask           ? is_infinite
                    : bits && !(bits & F::exponent_mask) ? is_subnormal
                                                         : is_normal);
}

template <u64 M>
KB_INLINE double to_whole(double x) {
  return rounding<M> == Rounding::zero   ? __builtin_trunc(x)
         : rounding<M> == Rounding::down ? __builtin_floor(x)
         : rounding<M> == Rounding::up   ? __builtin_ceil(x)
                                         : __builtin_rint(x);
}

// In a conversion, .ftz concerns only the side that is f32.
template <class F, u64 M>
constexpr u64 own = F::format.fraction_bits == 23 ? M : M & ~m_ftz;

template <class To, class From, u64 M>
KB_INLINE To cvt_int_int(From a) {
  return M & m_sat ? saturate<To>(a) : To(a);
}

template <class To, class F, u64 M>
KB_INLINE To cvt_int_float(KB_BITS a) {
  const double x = to_whole<M>(value<F, own<F, M>>(a));
  if (x != x) return sizeof(To) == 8 || sizeof a == 8 ? To(1ull << (bits_of<To> - 1)) : 0;
  return x <= double(least<To>) ? least<To> : x >= double(greatest<To>) ? greatest<To> : To(x);
}

template <class F, class From, u64 M>
KB_INLINE KB_BITS cvt_float_int(From a) {
  if (M & m_sat) return result<F, 0>(a > 0);
  if constexpr (F::native && rounding<M> == Rounding::nearest)
    return result<F, 0>(typename F::Real(a));
  else
    return kb_round(a < 0, a < 0 ? 0 - u64(a) : u64(a), 0, F::format, rounding<M>, false);
}

template <class F, class From, u64 M>
KB_INLINE KB_BITS cvt_float_float(typename From::Bits a) {
  double x = value<From, own<From, M>>(a);
  if (x != x && !(M & m_sat)) {  // these three keep what they can of a NaN
    constexpr int fraction = F::format.fraction_bits, from_fraction = From::format.fraction_bits;
    if constexpr (sizeof a == 8 && sizeof(KB_BITS) < 8)
      return (a >> 63 ? F::sign : 0) | ((a >> (52 - fraction) | 1ull << (fraction - 1)) & F::nan) |
             F::exponent_mask;
    if constexpr (from_fraction == 7 && fraction == 23) return u32(a) << 16;
    if constexpr (rounding<M> == Rounding::away) return a & ~0x1fffu;
  }
  if (M & m_whole) x = to_whole<M>(x);
  if constexpr (F::format.fraction_bits == 23 && sizeof a == 8 && rounding<M> != Rounding::nearest)
    return result<F, M>(x != x ? float(x)
                               : bit_cast<float>(u32(kb_narrow(x, F::format, rounding<M>, false))));
  else if constexpr (sizeof(KB_BITS) == 4 && !F::native)
    return result<F, own<F, M>>(x) << 13;  // tf32
  else
    return result<F, own<F, M>>(x);
}
