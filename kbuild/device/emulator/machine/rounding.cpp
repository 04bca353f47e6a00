// Floating-point arithmetic that the host lacks: any format, any rounding mode, and tensor cores.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "tensor_sums.hpp"

namespace {

int host_rounding_mode(Rounding mode) {
  if (mode == Rounding::zero) return FE_TOWARDZERO;
  if (mode == Rounding::down) return FE_DOWNWARD;
  return FE_UPWARD;
}

// `volatile` keeps the compiler from moving the arithmetic across the changes of mode.
template <class Real>
Real compute_directed(FloatOp op, Rounding mode, volatile Real a, volatile Real b,
                      volatile Real c) {
  std::fesetround(host_rounding_mode(mode));
  volatile Real result;
  switch (op) {
    case FloatOp::add:
      result = a + b;
      break;
    case FloatOp::mul:
      result = a * b;
      break;
    case FloatOp::div:
      result = a / b;
      break;
    case FloatOp::fma:
      result = std::fma(a, b, c);
      break;
    case FloatOp::sqrt:
      result = std::sqrt(a);
      break;
  }
  std::fesetround(FE_TONEAREST);
  return result;
}

}  // namespace

u64 kb_round(bool negative, u64 significand, int exponent, FloatFormat format, Rounding mode,
             bool saturate) {
  const int fraction_bits = format.fraction_bits;
  const int min_exponent = format.min_exponent();
  const u64 sign = u64(negative) << (format.exponent_bits + fraction_bits);
  if (significand == 0) return sign;

  const int result_exponent = std::max(exponent + 63 - __builtin_clzll(significand), min_exponent);
  const int dropped_bits = std::min(result_exponent - fraction_bits - exponent, 66);
  const bool is_towards_infinity = mode == (negative ? Rounding::down : Rounding::up);
  u128 kept = significand;
  if (dropped_bits <= 0) {
    kept <<= -dropped_bits;
  } else {
    const u128 half = u128(1) << (dropped_bits - 1);
    const u128 remainder = kept & (2 * half - 1);
    kept >>= dropped_bits;
    bool rounds_up;
    if (mode == Rounding::nearest)
      rounds_up = remainder > half || (remainder == half && (kept & 1));
    else if (mode == Rounding::away)
      rounds_up = remainder >= half;
    else
      rounds_up = is_towards_infinity && remainder;
    kept += rounds_up;
  }

  // The significand's leading bit adds one to the exponent field, and a carry adds another.
  const u128 bits = (u128(result_exponent - min_exponent) << fraction_bits) + kept;
  const u64 all_ones = (1ull << (format.exponent_bits + fraction_bits)) - 1;
  // The first code that is not finite is infinity, or NaN in a format that has no infinity.
  const u64 overflow = format.has_infinity ? all_ones >> fraction_bits << fraction_bits : all_ones;
  if (bits < overflow) return sign | u64(bits);
  const bool can_overflow =
      is_towards_infinity || mode == Rounding::nearest || mode == Rounding::away;
  return sign | (can_overflow && !saturate ? overflow : overflow - 1);
}

u64 kb_narrow(double x, FloatFormat format, Rounding mode, bool saturate) {
  const u64 bits = bit_cast<u64>(x);
  const bool negative = bits >> 63;
  const int exponent_field = (bits >> 52) & 0x7ff;
  const u64 fraction = bits & ((1ull << 52) - 1);
  if (exponent_field == 0x7ff)  // An infinity is rounded as a number too large for any format.
    return kb_round(negative, 1, 1 << 12, format, Rounding::nearest, saturate);
  const u64 leading_bit = u64(exponent_field > 0) << 52;
  return kb_round(negative, fraction | leading_bit, std::max(exponent_field, 1) - 1075, format,
                  mode, saturate);
}

double kb_widen(u32 bits, FloatFormat format) {
  const int fraction_bits = format.fraction_bits;
  const int max_field = (1 << format.exponent_bits) - 1;
  const u32 max_fraction = (1u << fraction_bits) - 1;
  const int exponent_field = (bits >> fraction_bits) & max_field;
  const u32 fraction = bits & max_fraction;
  double magnitude;
  if (exponent_field == max_field && (format.has_infinity || fraction == max_fraction)) {
    magnitude = fraction ? NAN : INFINITY;
  } else {
    const int bias = max_field / 2;
    const int ulp_exponent = std::max(exponent_field, 1) - bias - fraction_bits;
    const u32 leading_bit = u32(exponent_field > 0) << fraction_bits;
    magnitude = (fraction | leading_bit) * power_of_two(ulp_exponent);
  }
  const bool negative = (bits >> (fraction_bits + format.exponent_bits)) & 1;
  return negative ? -magnitude : magnitude;
}

float kb_directed_f32(FloatOp op, Rounding mode, float a, float b, float c) {
  return compute_directed<float>(op, mode, a, b, c);
}

double kb_directed_f64(FloatOp op, Rounding mode, double a, double b, double c) {
  return compute_directed<double>(op, mode, a, b, c);
}

// Where the toolchain can, the loader picks a version that uses the host's FMA instruction.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("fma", "default")))
#endif
u32 kb_fma_f32(u32 a, u32 b, u32 c) noexcept {
  const float result = __builtin_fmaf(bit_cast<float>(a), bit_cast<float>(b), bit_cast<float>(c));
  return result != result ? 0x7fffffff : bit_cast<u32>(result);
}

double kb_tensor_dot(const double* a, const double* b, int count, double c,
                     TensorAlignment alignment) {
  const int min_a = alignment.min_exponents[0];
  const int min_b = alignment.min_exponents[1];
  int max_exponent = aligned_exponent_of_c(c, alignment);
  double ordinary_sum = c;
  for (int k = 0; k < count; ++k) {
    const double product = a[k] * b[k];
    ordinary_sum += product;
    if (product == 0) continue;
    const int exponent = aligned_exponent(a[k], min_a) + aligned_exponent(b[k], min_b);
    max_exponent = std::max(max_exponent, exponent);
  }
  if (!std::isfinite(ordinary_sum)) return ordinary_sum;
  return aligned_sum<s64>(a, b, count, c, max_exponent, alignment.kept_bits);
}
