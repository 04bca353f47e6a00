// PTX's floating-point instructions and conversions. They take and return registers' bits.
// Each instruction is fp_<name><type, modifiers>(sources...).
#pragma once

#include "integer.hpp"

// A floating-point type. `Bits` is its register, and `Real` is a host type that holds each of its
// values exactly.
template <class BitsType, class RealType, int ExponentBits, int FractionBits,
          bool HasInfinity = true>
struct FloatType {
  using Bits = BitsType;
  using Real = RealType;
  static constexpr FloatFormat format{ExponentBits, FractionBits, HasInfinity};
  static constexpr bool is_native = sizeof(Bits) == sizeof(Real);  // The host has this very type.
  static constexpr Bits sign_mask = Bits(1) << (ExponentBits + FractionBits);
  static constexpr Bits magnitude_mask = sign_mask - 1;
  static constexpr Bits exponent_mask = Bits(magnitude_mask >> FractionBits << FractionBits);
  static constexpr Bits canonical_nan = magnitude_mask;
};
using f64 = FloatType<u64, double, 11, 52>;
using f32 = FloatType<u32, float, 8, 23>;
using f16 = FloatType<u16, double, 5, 10>;
using bf16 = FloatType<u16, double, 8, 7>;
using tf32 = FloatType<u32, double, 8, 10>;
using e4m3 = FloatType<u8, double, 4, 3, /*HasInfinity=*/false>;
using e5m2 = FloatType<u8, double, 5, 2>;

// A tf32 has 19 bits, which a register holds at its top, where an f32 has the same fields.
constexpr int tf32_shift = 13;

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class F>
using Bits = typename F::Bits;

template <u64 M>
constexpr Rounding rounding = Rounding(M & 7);

// Starts the definition of a function that returns the bits of an `F`, with the modifiers `M`.
#define KB_FP               \
  template <class F, u64 M> \
  KB_INLINE Bits<F>

// With .ftz, replaces a subnormal with a zero of the same sign.
KB_FP apply_ftz(Bits<F> bits) {
  if constexpr (M & m_ftz) return bits & F::exponent_mask ? bits : bits & F::sign_mask;
  return bits;
}

template <class F, u64 M = 0>
KB_INLINE typename F::Real decode(Bits<F> bits) {
  if constexpr (F::is_native)
    return bit_cast<typename F::Real>(apply_ftz<F, M>(bits));
  else
    return kb_widen(apply_ftz<F, M>(bits), F::format);
}

// Rounds a result to `F`, and applies the modifiers. Only f64 keeps a NaN's payload.
KB_FP encode(typename F::Real x) {
  if constexpr (M & m_sat) {
    if (x > 1) x = 1;
    if (!(x > 0)) x = 0;  // This catches a NaN too.
  }
  if ((M & m_relu) && x <= 0) x = 0;
  if (!is_same<F, f64> && x != x) return F::canonical_nan;
  if constexpr (F::is_native)
    return apply_ftz<F, M>(bit_cast<Bits<F>>(x));
  else
    return apply_ftz<F, M>(kb_narrow(x, F::format, rounding<M>, M & m_satfinite));
}

KB_INLINE float host_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
KB_INLINE double host_fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

// Returns a + b, rounded to odd: an inexact sum gets its last bit set. Rounding that again to a
// narrower type gives the same answer as rounding the exact sum.
KB_INLINE double add_round_to_odd(double a, double b) {
  const double sum = a + b;
  const double rounded_b = sum - a;
  const double error = (a - (sum - rounded_b)) + (b - rounded_b);
  const u64 bits = bit_cast<u64>(sum);
  if (error == 0 || error != error || (bits & 1)) return sum;
  const bool is_too_near_zero = (error > 0) == (sum > 0);
  return bit_cast<double>(is_too_near_zero ? bits + 1 : bits - 1);
}

template <class F, u64 M, FloatOp Op>
KB_INLINE Bits<F> compute_rounded(Bits<F> x, Bits<F> y, Bits<F> z) {
  const auto a = decode<F, M>(x);
  const auto b = decode<F, M>(y);
  const auto c = decode<F, M>(z);
  if constexpr (rounding<M> != Rounding::nearest && is_same<F, f32>)
    return encode<F, M>(kb_directed_f32(Op, rounding<M>, a, b, c));
  else if constexpr (rounding<M> != Rounding::nearest)
    return encode<F, M>(kb_directed_f64(Op, rounding<M>, a, b, c));
  else if constexpr (Op == FloatOp::add)
    return encode<F, M>(a + b);
  else if constexpr (Op == FloatOp::mul)
    return encode<F, M>(a * b);
  else if constexpr (Op == FloatOp::div)
    return encode<F, M>(a / b);
  else if constexpr (Op == FloatOp::sqrt)
    return encode<F, M>(__builtin_sqrt(a));
  else if constexpr (F::is_native)
    return encode<F, M>(host_fma(a, b, c));
  else
    return encode<F, M>(add_round_to_odd(a * b, c));
}

// With .ftz, the hardware also flushes a result that would reach the smallest normal number only
// through the coarser rounding of subnormals. Twice the exact result is normal, so rounding that
// shows what happens at full precision.
template <class F, u64 M, FloatOp Op>
KB_INLINE Bits<F> compute(Bits<F> x, Bits<F> y = 0, Bits<F> z = 0) {
  const Bits<F> bits = compute_rounded<F, M, Op>(x, y, z);
  if constexpr ((M & m_ftz) && !is_same<F, f64> && Op != FloatOp::add) {
    constexpr Bits<F> min_normal = Bits<F>(1) << F::format.fraction_bits;
    if ((bits & F::magnitude_mask) == min_normal) {
      const double a = decode<F, M>(x);
      const double b = decode<F, M>(y);
      const double exact = Op == FloatOp::div ? a / b : add_round_to_odd(a * b, decode<F, M>(z));
      const u64 doubled = kb_narrow(2 * exact, F::format, rounding<M>, /*saturate=*/false);
      if ((doubled & F::magnitude_mask) < 2 * min_normal) return bits & F::sign_mask;
    }
  }
  return bits;
}

KB_FP fp_add(Bits<F> a, Bits<F> b) { return compute<F, M, FloatOp::add>(a, b); }
KB_FP fp_sub(Bits<F> a, Bits<F> b) { return compute<F, M, FloatOp::add>(a, b ^ F::sign_mask); }
KB_FP fp_mul(Bits<F> a, Bits<F> b) { return compute<F, M, FloatOp::mul>(a, b); }

// An unrolled GEMM has thousands of fma.rn.f32. Where fmaf is a call anyway, calling the machine
// instead moves the branch for NaN out of the kernel, which then compiles much faster.
KB_FP fp_fma(Bits<F> a, Bits<F> b, Bits<F> c) {
#ifndef __FP_FAST_FMAF
  if constexpr (is_same<F, f32> && M == m_rn)
    return kb_fma_f32(a, b, c);
  else
#endif
    return compute<F, M, FloatOp::fma>(a, b, c);
}

KB_FP fp_mad(Bits<F> a, Bits<F> b, Bits<F> c) { return fp_fma<F, M>(a, b, c); }
KB_FP fp_sqrt(Bits<F> a) { return compute<F, M, FloatOp::sqrt>(a); }
KB_FP fp_neg(Bits<F> a) { return encode<F, M>(-decode<F, M>(a)); }
KB_FP fp_abs(Bits<F> a) { return encode<F, M>(decode<F, M>(a & F::magnitude_mask)); }

KB_FP fp_copysign(Bits<F> sign, Bits<F> magnitude) {
  return (sign & F::sign_mask) | (magnitude & F::magnitude_mask);
}

KB_FP fp_div(Bits<F> a, Bits<F> b) {
  // div.approx multiplies by a reciprocal, which is flushed to zero when it is subnormal.
  if ((M & m_approx) && __builtin_fabs(decode<F>(b)) > 0x1p126)
    return fp_mul<F, M>(a, b & F::sign_mask);
  return compute<F, M, FloatOp::div>(a, b);
}

// Approximate instructions give the correctly rounded value, which is within their stated error.
// Their .ftz.f64 forms read and write only the upper 32 bits of the register.
template <class F, u64 M>
constexpr Bits<F> approx_mask = Bits<F>(is_same<F, f64> && (M & m_ftz) ? ~0ull << 32 : ~0ull);

KB_FP fp_rcp(Bits<F> a) {
  constexpr Bits<F> mask = approx_mask<F, M>;
  return compute<F, M, FloatOp::div>(encode<F, 0>(1), a & mask) & mask;
}

KB_FP fp_rsqrt(Bits<F> a) {
  constexpr Bits<F> mask = approx_mask<F, M>;
  return encode<F, M>(1 / __builtin_sqrt(decode<F, M>(a & mask))) & mask;
}

KB_FP fp_ex2(Bits<F> a) { return encode<F, M>(__builtin_exp2(decode<F, M>(a))); }
KB_FP fp_lg2(Bits<F> a) { return encode<F, M>(__builtin_log2(decode<F, M>(a))); }
KB_FP fp_sin(Bits<F> a) { return encode<F, M>(__builtin_sin(decode<F, M>(a))); }
KB_FP fp_cos(Bits<F> a) { return encode<F, M>(__builtin_cos(decode<F, M>(a))); }
KB_FP fp_tanh(Bits<F> a) { return encode<F, M>(__builtin_tanh(decode<F, M>(a))); }

template <class F, u64 M, bool IsMax>
KB_INLINE Bits<F> min_or_max(Bits<F> x, Bits<F> y) {
  Bits<F> sign = 0;
  if constexpr (M & m_xorsign) {  // It always comes with .abs.
    sign = (x ^ y) & F::sign_mask;
    x &= F::magnitude_mask;
    y &= F::magnitude_mask;
  }
  x = apply_ftz<F, M>(x);
  y = apply_ftz<F, M>(y);
  const auto a = decode<F>(x);
  const auto b = decode<F>(y);
  const bool gives_nan = M & m_NaN ? a != a || b != b : a != a && b != b;
  if (gives_nan) return encode<F, 0>(a + b);
  if (a == b) return sign | (IsMax ? x & y : x | y);  // +0 is greater than -0.
  const bool a_wins = b != b || (IsMax ? a > b : a < b);
  return sign | (a_wins ? x : y);
}

KB_FP fp_max(Bits<F> a, Bits<F> b) { return min_or_max<F, M, true>(a, b); }
KB_FP fp_min(Bits<F> a, Bits<F> b) { return min_or_max<F, M, false>(a, b); }

template <class F, u64 M, u32 Outcomes>
KB_INLINE bool fp_compare(Bits<F> a, Bits<F> b) {
  return compare<Outcomes>(decode<F, M>(a), decode<F, M>(b));
}

// The classes of testp, for which zero is normal.
enum : u32 { is_normal = 1, is_subnormal = 2, is_infinite = 4, is_nan = 8 };

template <class F, u32 Classes>
KB_INLINE bool fp_test(Bits<F> bits) {
  bits &= F::magnitude_mask;
  if (bits > F::exponent_mask) return Classes & is_nan;
  if (bits == F::exponent_mask) return Classes & is_infinite;
  if (bits && !(bits & F::exponent_mask)) return Classes & is_subnormal;
  return Classes & is_normal;
}

// Each conversion is cvt_<to>_<from><to type, from type, modifiers>(source).

template <u64 M>
KB_INLINE double round_to_integer(double x) {
  if constexpr (rounding<M> == Rounding::zero)
    return __builtin_trunc(x);
  else if constexpr (rounding<M> == Rounding::down)
    return __builtin_floor(x);
  else if constexpr (rounding<M> == Rounding::up)
    return __builtin_ceil(x);
  else
    return __builtin_rint(x);
}

// The modifiers that apply to the side of a conversion whose type is `F`: .ftz is only for f32.
template <class F, u64 M>
constexpr u64 modifiers_for = is_same<F, f32> ? M : M & ~m_ftz;

template <class To, class From, u64 M>
KB_INLINE To cvt_int_int(From a) {
  if constexpr (M & m_sat) return saturate<To>(a);
  return To(a);
}

template <class To, class F, u64 M>
KB_INLINE To cvt_int_float(Bits<F> a) {
  const double x = round_to_integer<M>(decode<F, modifiers_for<F, M>>(a));
  if (x != x) {
    constexpr bool has_64_bit_side = sizeof(To) == 8 || is_same<F, f64>;
    return has_64_bit_side ? To(1ull << (bits_of<To> - 1)) : 0;
  }
  if (x <= double(min_of<To>)) return min_of<To>;
  if (x >= double(max_of<To>)) return max_of<To>;
  return To(x);
}

template <class F, class From, u64 M>
KB_INLINE Bits<F> cvt_float_int(From a) {
  if constexpr (M & m_sat) {
    return encode<F, 0>(a > 0);
  } else if constexpr (F::is_native && rounding<M> == Rounding::nearest) {
    return encode<F, 0>(typename F::Real(a));
  } else {
    const u64 magnitude = a < 0 ? 0 - u64(a) : u64(a);
    return kb_round(a < 0, magnitude, 0, F::format, rounding<M>, /*saturate=*/false);
  }
}

template <class F, class From, u64 M>
KB_INLINE Bits<F> cvt_float_float(Bits<From> a) {
  double x = decode<From, modifiers_for<From, M>>(a);
  if (x != x && !(M & m_sat)) {  // Three conversions keep what they can of a NaN's bits.
    if constexpr (is_same<From, f64> && !is_same<F, f64>) {
      constexpr int fraction_bits = F::format.fraction_bits;
      const u64 sign = a >> 63 ? F::sign_mask : 0;
      const u64 quiet_bit = 1ull << (fraction_bits - 1);
      const u64 payload = (a >> (52 - fraction_bits)) & F::magnitude_mask;
      return sign | F::exponent_mask | quiet_bit | payload;
    }
    if constexpr (is_same<From, bf16> && is_same<F, f32>) return u32(a) << 16;
    if constexpr (rounding<M> == Rounding::away) return a >> tf32_shift << tf32_shift;
  }
  if constexpr (M & m_to_integer) x = round_to_integer<M>(x);
  if constexpr (is_same<F, f32> && is_same<From, f64> && rounding<M> != Rounding::nearest) {
    // The host's own conversion to float would round to nearest.
    if (x != x) return encode<F, M>(float(x));
    const u32 rounded = kb_narrow(x, F::format, rounding<M>, /*saturate=*/false);
    return encode<F, M>(bit_cast<float>(rounded));
  } else if constexpr (is_same<F, tf32>) {
    return encode<F, modifiers_for<F, M>>(x) << tf32_shift;
  } else {
    return encode<F, modifiers_for<F, M>>(x);
  }
}
