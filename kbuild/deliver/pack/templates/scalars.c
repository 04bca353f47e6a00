/* Checks numbers against their dtypes and stores them, as the Python package's dtypes.py does. */

typedef struct {
  int size, precision; /* `precision` counts the significand's bits */
  int has_infinity;
  int rounds_through_f32; /* as torch does for the floats that C lacks, such as bf16 */
} kb_float_format;

/* The bits of infinity, or of the one NaN in a format that has no infinity. All below are finite. */
KB_HELPER int64_t kb_first_special(kb_float_format format) {
  const int64_t all_ones = (INT64_C(1) << (8 * format.size - 1)) - 1;
  const int fraction_bits = format.precision - 1;
  return format.has_infinity ? all_ones >> fraction_bits << fraction_bits : all_ones;
}

/* The bits of a magnitude in a format of 1 or 2 bytes. It rounds to nearest, with ties to even. */
KB_HELPER int64_t kb_magnitude_bits(kb_float_format format, double a) {
  const int fraction_bits = format.precision - 1, exponent_bits = 8 * format.size - format.precision;
  const int64_t one = INT64_C(1) << fraction_bits, special = kb_first_special(format);
  a = fabs(format.rounds_through_f32 ? (float)a : a);
  if (isnan(a)) return special | one / 2;
  if (isinf(a)) return special;
  const int least_exponent = 2 - (1 << (exponent_bits - 1));
  const int exponent = ilogb(fmax(a, ldexp(1, least_exponent)));
  const int64_t significand = (int64_t)nearbyint(ldexp(a, fraction_bits - exponent));
  return KB_MIN((exponent - least_exponent) * one + significand, special);
}

/* These store a value as a kernel takes it. Every host that CUDA supports is little-endian. */
KB_HELPER void kb_put_int(unsigned char* to, size_t size, int64_t a) { memcpy(to, &a, size); }

KB_HELPER void kb_put_float(unsigned char* to, kb_float_format format, double a) {
  const float single = (float)a;
  if (format.size == 8) {
    memcpy(to, &a, 8);
  } else if (format.size == 4) {
    memcpy(to, &single, 4);
  } else {
    const int64_t sign = signbit(a) ? INT64_C(1) << (8 * format.size - 1) : 0;
    kb_put_int(to, format.size, sign | kb_magnitude_bits(format, a));
  }
}

/* A format with the exponents of f32 takes any f32, and rounds the largest to infinity. */
KB_HELPER int kb_fits_float(kb_float_format format, double a) {
  if (isnan(a)) return 1;
  if (isinf(a)) return format.has_infinity;
  if (8 * format.size - format.precision == 8) return !isinf((float)a);
  return kb_magnitude_bits(format, a) < kb_first_special(format);
}

/* These check a scalar whose C type holds more than its dtype does. */
#define KB_DOES_NOT_FIT "`%s` must be a number that fits %s, not "

KB_HELPER CUresult kb_check_float(const char* name, const char* dtype, kb_float_format format, double a) {
  if (kb_fits_float(format, a)) return CUDA_SUCCESS;
  return kb_refuse(KB_DOES_NOT_FIT "%s", name, dtype, kb_show(kb_as_any(a, KB_FLOAT), 0).text);
}

KB_HELPER CUresult kb_check_integer(const char* name, const char* dtype, int64_t least, int64_t most, int64_t a) {
  if (least <= a && a <= most) return CUDA_SUCCESS;
  return kb_refuse(KB_DOES_NOT_FIT "%lld", name, dtype, (long long)a);
}

/* An integer comes as a double if it is a float in another variant. */
KB_HELPER CUresult kb_check_whole(const char* name, const char* dtype, int64_t least, int64_t most, double a) {
  if (a == floor(a) && a >= -0x1p63 && a < 0x1p63) return kb_check_integer(name, dtype, least, most, (int64_t)a);
  return kb_refuse(KB_DOES_NOT_FIT "%s", name, dtype, kb_show(kb_as_any(a, KB_FLOAT), 0).text);
}
