// Exact rounding to any format, in any mode.
#include <algorithm>
#include <cfenv>
#include <cmath>

#include "abi.hpp"

u64 kb_round(bool negative, u64 significand, int exponent, Format format, Rounding mode,
             bool saturate) {
  const int fraction = format.fraction_bits, least = 2 - (1 << (format.exponent_bits - 1));
  const u64 sign = u64(negative) << (format.exponent_bits + fraction);
  if (significand == 0) return sign;
  const int top = std::max(exponent + 63 - __builtin_clzll(significand), least);
  const int dropped = std::min(top - fraction - exponent, 66);
  const bool outward = mode == (negative ? Rounding::down : Rounding::up);
  unsigned __int128 kept = significand;
  if (dropped <= 0) {
    kept <<= -dropped;
  } else {
    const unsigned __int128 half = (unsigned __int128)1 << (dropped - 1),
                            rest = kept & (2 * half - 1);
    kept >>= dropped;
    kept += mode == Rounding::nearest ? rest > half || (rest == half && kept & 1)
            : mode == Rounding::away  ? rest >= half
                                      : outward && rest;
  }
  // The significand's leading bit adds one to the exponent field, and a carry another.
  const unsigned __int128 bits = ((unsigned __int128)(top - least) << fraction) + kept;
  const u64 ones = (1ull << (format.exponent_bits + fraction)) - 1;
  const u64 overflow = format.has_infinity ? ones >> fraction << fraction : ones;
  if (bits < overflow) return sign | u64(bits);
  const bool stays_finite =
      saturate || !(outward || mode == Rounding::nearest || mode == Rounding::away);
  return sign | (overflow - stays_finite);
}

u64 kb_narrow(double x, Format format, Rounding mode, bool saturate) {
  const u64 bits = bit_cast<u64>(x), fraction = bits & ((1ull << 52) - 1);
  const int field = bits >> 52 & 0x7ff;
  if (field == 0x7ff) return kb_round(bits >> 63, 1, 1 << 12, format, Rounding::nearest, saturate);
  return kb_round(bits >> 63, fraction | u64(field > 0) << 52, std::max(field, 1) - 1075, format,
                  mode, saturate);
}

double kb_widen(u32 bits, Format format) {
  const int width = format.fraction_bits, top = (1 << format.exponent_bits) - 1;
  const u32 field = bits >> width & top, fraction = bits & ((1u << width) - 1);
  double magnitude;
  if (int(field) == top && (format.has_infinity || fraction + 1 == 1u << width)) {
    magnitude = fraction ? NAN : INFINITY;
  } else {
    const double unit =
        bit_cast<double>(u64(1023 + std::max<int>(field, 1) - top / 2 - width) << 52);
    magnitude = (fraction | u32(field > 0) << width) * unit;
  }
  return bits >> (width + format.exponent_bits) & 1 ? -magnitude : magnitude;
}

template <class Real>
static Real directed(Operation operation, Rounding mode, volatile Real a, volatile Real b,
                     volatile Real c) {
  std::fesetround(mode == Rounding::zero   ? FE_TOWARDZERO
                  : mode == Rounding::down ? FE_DOWNWARD
                                           : FE_UPWARD);
  volatile Real result = operation == Operation::add   ? a + b
                         : operation == Operation::mul ? a * b
                         : operation == Operation::div ? a / b
                         : operation == Operation::fma ? std::fma(a, b, c)
                                                       : std::sqrt(a);
  std::fesetround(FE_TONEAREST);
  return result;
}

float kb_directed_f32(Operation op, Rounding mode, float a, float b, float c) {
  return directed<float>(op, mode, a, b, c);
}
double kb_directed_f64(Operation op, Rounding mode, double a, double b, double c) {
  return directed<double>(op, mode, a, b, c);
}

// PTX leaves this open. Hopper aligns the exact products to the largest, keeps 25 bits below its
// leading one, and cuts the rest off.
double kb_tensor_dot(const double* a, const double* b, int count, double c, int least_exponent) {
  const auto exponent = [](double x, int least) {
    return std::max(int(bit_cast<u64>(x) >> 52 & 0x7ff) - 1023, least);
  };
  int top = c != 0 ? exponent(c, -126) : -133;
  double plain = c;
  for (int k = 0; k < count; ++k) {
    plain += a[k] * b[k];
    if (a[k] * b[k] != 0)
      top = std::max(top, exponent(a[k], least_exponent) + exponent(b[k], least_exponent));
  }
  if (!std::isfinite(plain)) return plain;
  const double scale = std::ldexp(1.0, 25 - top);
  s64 total = s64(c * scale);
  for (int k = 0; k < count; ++k) total += s64(a[k] * b[k] * scale);
  return total / scale;
}
