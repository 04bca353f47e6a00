/* The arithmetic of planning expressions. What overflows or is undefined sets `*bad`. */
#include <math.h>
#include <string.h>

#define KB_HELPER __attribute__((unused)) static
#define KB_VALUE __attribute__((unused)) const

KB_HELPER int64_t kb_fail(int* bad) { return *bad = 1, 0; }
KB_HELPER int64_t kb_min(int64_t a, int64_t b) { return b < a ? b : a; }
KB_HELPER int64_t kb_max(int64_t a, int64_t b) { return b > a ? b : a; }
KB_HELPER double kb_real_min(double a, double b) { return b < a ? b : a; }
KB_HELPER double kb_real_max(double a, double b) { return b > a ? b : a; }

KB_HELPER int64_t kb_whole(int* bad, double a) {
  return a == floor(a) && fabs(a) < 0x1p63 ? (int64_t)a : kb_fail(bad);
}
KB_HELPER int64_t kb_add(int* bad, int64_t a, int64_t b) {
  return __builtin_add_overflow(a, b, &a) ? kb_fail(bad) : a;
}
KB_HELPER int64_t kb_sub(int* bad, int64_t a, int64_t b) {
  return __builtin_sub_overflow(a, b, &a) ? kb_fail(bad) : a;
}
KB_HELPER int64_t kb_mult(int* bad, int64_t a, int64_t b) {
  return __builtin_mul_overflow(a, b, &a) ? kb_fail(bad) : a;
}
KB_HELPER int64_t kb_abs(int* bad, int64_t a) { return a < 0 ? kb_sub(bad, 0, a) : a; }

KB_HELPER int64_t kb_mod(int* bad, int64_t a, int64_t b) {
  if (b == 0) return kb_fail(bad);
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
KB_HELPER int64_t kb_floordiv(int* bad, int64_t a, int64_t b) {
  if (b == 0) return kb_fail(bad);
  return b == -1 ? kb_sub(bad, 0, a) : a / b - (a % b && (a < 0) != (b < 0));
}
KB_HELPER int64_t kb_cdiv(int* bad, int64_t a, int64_t b) {
  return kb_floordiv(bad, a, b) + (kb_mod(bad, a, b) != 0);
}
KB_HELPER int64_t kb_round_up(int* bad, int64_t a, int64_t b) {
  return b == -1 ? a : kb_mult(bad, kb_cdiv(bad, a, b), b);
}
KB_HELPER int64_t kb_pow(int* bad, int64_t a, int64_t b) {
  if (b < 0) return kb_fail(bad);
  int64_t power = 1;
  for (b = b > 64 ? 64 + b % 2 : b; b > 0; --b) power = kb_mult(bad, power, a);
  return power;
}
KB_HELPER int64_t kb_lshift(int* bad, int64_t a, int64_t b) {
  if (b < 0) return kb_fail(bad);
  for (b = kb_min(b, 65); b > 0; --b) a = kb_mult(bad, a, 2);
  return a;
}
KB_HELPER int64_t kb_rshift(int* bad, int64_t a, int64_t b) {
  return b < 0 ? kb_fail(bad) : a >> kb_min(b, 63);
}
KB_HELPER int64_t kb_prev_pow2(int* bad, int64_t a) {
  return (void)bad, INT64_C(1) << (63 - __builtin_clzll((uint64_t)kb_max(a, 1)));
}
KB_HELPER int64_t kb_next_pow2(int* bad, int64_t a) {
  return a <= 1 ? 1 : kb_mult(bad, kb_prev_pow2(bad, a - 1), 2);
}
KB_HELPER int64_t kb_gcd(int* bad, int64_t a, int64_t b) {
  return b ? kb_gcd(bad, b, kb_mod(bad, a, b)) : kb_abs(bad, a);
}
KB_HELPER int64_t kb_sizeof(int* bad, int64_t word) { return word % 16 ? word % 16 : kb_fail(bad); }

KB_HELPER double kb_real_div(int* bad, double a, double b) { return b != 0 ? a / b : kb_fail(bad); }
KB_HELPER double kb_real_mod(int* bad, double a, double b) {
  const double rest = b != 0 ? fmod(a, b) : kb_fail(bad);
  return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
KB_HELPER double kb_real_floordiv(int* bad, double a, double b) {
  return round(kb_real_div(bad, a - kb_real_mod(bad, a, b), b));
}
KB_HELPER double kb_real_pow(int* bad, double a, double b) {
  const double power = pow(a, b);
  return isfinite(power) || !isfinite(a) || !isfinite(b) ? power : kb_fail(bad);
}

/* Values as a kernel takes them. Every host that CUDA supports is little-endian. */
KB_HELPER void kb_put_int(unsigned char* to, size_t size, int64_t a) { memcpy(to, &a, size); }
KB_HELPER void kb_put_f64(unsigned char* to, double a) { memcpy(to, &a, 8); }
KB_HELPER void kb_put_f32(unsigned char* to, double a) { memcpy(to, &(float){(float)a}, 4); }
KB_HELPER void kb_put_bf16(unsigned char* to, double a) {
  uint32_t bits;
  kb_put_f32((unsigned char*)&bits, a);
  kb_put_int(to, 2, isnan(a) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}
KB_HELPER void kb_put_f16(unsigned char* to, double a) {
  int64_t bits = isnan(a) ? 0x7E00 : 0x7C00;
  if (fabs(a) < 65520) {
    const int exponent = ilogb(kb_real_max(fabs(a), 0x1p-14));
    bits = ((exponent + 14) << 10) + (int64_t)nearbyint(ldexp(fabs(a), 10 - exponent));
  }
  kb_put_int(to, 2, signbit(a) ? bits | 0x8000 : bits);
}
