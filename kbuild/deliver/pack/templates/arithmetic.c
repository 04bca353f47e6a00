/* The operations of planning expressions. One that fails notes why in `*failure`, and gives 0. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KB_UNUSED __attribute__((unused))
#define KB_HELPER KB_UNUSED static

enum { KB_INT, KB_FLOAT, KB_TEXT }; /* the kinds of value */
#define KB_OVERFLOW {{ failures.overflow | string }}
#define KB_DIVISION_BY_ZERO {{ failures.division | string }}
#define KB_NOT_INTEGERS {{ failures.integers | string }}

/* Text is an index into this table. `dtype` is the entry of the dtype that it spells, or 0. */
KB_UNUSED static const struct {
  const char* text;
  int dtype, dtype_bytes;
} kb_words[] = {
{% for word in words %}
    {{ '{' }}{{ word.text | string }}, {{ word.dtype }}, {{ word.dtype_bytes }}},
{% endfor %}
};

typedef const char* kb_failure;

KB_HELPER int64_t kb_fail(kb_failure* failure, const char* why) {
  if (!*failure) *failure = why;
  return 0;
}

/* A value whose kind depends on the case. */
typedef struct {
  double value;
  int kind;
} kb_any;

KB_HELPER kb_any kb_as_any(double value, int kind) { return (kb_any){value, kind}; }

KB_HELPER double kb_number(kb_failure* failure, kb_any a) {
  return a.kind == KB_TEXT ? kb_fail(failure, "this is text, and a number is needed here") : a.value;
}

KB_HELPER int64_t kb_integer(kb_failure* failure, kb_any a) {
  const double value = kb_number(failure, a);
  if (a.kind != KB_INT) return kb_fail(failure, KB_NOT_INTEGERS);
  return value >= -0x1p63 && value < 0x1p63 ? (int64_t)value : kb_fail(failure, KB_OVERFLOW);
}

/* A dtype equals each of its spellings. */
KB_HELPER int kb_equal(kb_failure* failure, kb_any a, kb_any b) {
  if (a.kind != KB_TEXT || b.kind != KB_TEXT) return kb_number(failure, a) == kb_number(failure, b);
  const int left = (int)a.value, right = (int)b.value;
  return left == right || (left && kb_words[right].dtype == left) ||
         (right && kb_words[left].dtype == right);
}

KB_HELPER int64_t kb_sizeof(kb_failure* failure, kb_any a) {
  const int bytes = a.kind == KB_TEXT ? kb_words[(int)a.value].dtype_bytes : 0;
  return bytes ? bytes : kb_fail(failure, "`sizeof` takes a dtype");
}

/* A value as a message shows it. */
typedef struct {
  char text[64];
} kb_shown;

KB_HELPER kb_shown kb_show(kb_any any, int is_quoted) {
  const double a = any.value;
  kb_shown shown;
  if (any.kind == KB_TEXT) {
    snprintf(shown.text, sizeof shown.text, is_quoted ? "'%.60s'" : "%.60s", kb_words[(int)a].text);
  } else if (any.kind == KB_INT) {
    snprintf(shown.text, sizeof shown.text, "%.0f", a);
  } else if (isnan(a)) {
    strcpy(shown.text, "nan");
  } else if (a == floor(a) && fabs(a) < 1e16) {
    snprintf(shown.text, sizeof shown.text, "%.1f", a);
  } else { /* Python prints the fewest digits that give the number back */
    for (int digits = 0; digits <= 17; ++digits) {
      snprintf(shown.text, sizeof shown.text, fabs(a) < 1e16 ? "%.*g" : "%.*e", digits, a);
      if (strtod(shown.text, NULL) == a) break;
    }
  }
  return shown;
}

/* Of equal values, these give the first, as Python does. */
#define KB_MIN(a, b) ((b) < (a) ? (b) : (a))
#define KB_MAX(a, b) ((b) > (a) ? (b) : (a))
KB_HELPER int64_t kb_min(KB_UNUSED kb_failure* failure, int64_t a, int64_t b) { return KB_MIN(a, b); }
KB_HELPER int64_t kb_max(KB_UNUSED kb_failure* failure, int64_t a, int64_t b) { return KB_MAX(a, b); }
KB_HELPER double kb_float_min(KB_UNUSED kb_failure* failure, double a, double b) { return KB_MIN(a, b); }
KB_HELPER double kb_float_max(KB_UNUSED kb_failure* failure, double a, double b) { return KB_MAX(a, b); }

KB_HELPER kb_any kb_any_min(kb_failure* failure, kb_any a, kb_any b) {
  return kb_number(failure, b) < kb_number(failure, a) ? b : a;
}

KB_HELPER kb_any kb_any_max(kb_failure* failure, kb_any a, kb_any b) {
  return kb_number(failure, b) > kb_number(failure, a) ? b : a;
}

KB_HELPER kb_any kb_any_abs(kb_failure* failure, kb_any a) {
  return kb_as_any(fabs(kb_number(failure, a)), a.kind);
}

KB_HELPER kb_any kb_any_apply(kb_failure* failure, int64_t on_integers(kb_failure*, int64_t, int64_t),
                              double on_floats(kb_failure*, double, double), kb_any a, kb_any b) {
  if (a.kind == KB_INT && b.kind == KB_INT)
    return kb_as_any(on_integers(failure, kb_integer(failure, a), kb_integer(failure, b)), KB_INT);
  return kb_as_any(on_floats(failure, kb_number(failure, a), kb_number(failure, b)), KB_FLOAT);
}

KB_HELPER int64_t kb_add(kb_failure* failure, int64_t a, int64_t b) {
  int64_t sum;
  return __builtin_add_overflow(a, b, &sum) ? kb_fail(failure, KB_OVERFLOW) : sum;
}

KB_HELPER int64_t kb_sub(kb_failure* failure, int64_t a, int64_t b) {
  int64_t difference;
  return __builtin_sub_overflow(a, b, &difference) ? kb_fail(failure, KB_OVERFLOW) : difference;
}

KB_HELPER int64_t kb_mult(kb_failure* failure, int64_t a, int64_t b) {
  int64_t product;
  return __builtin_mul_overflow(a, b, &product) ? kb_fail(failure, KB_OVERFLOW) : product;
}

/* A product of sizes. -1 stands for one that is too large, until a size of 0 empties it. */
KB_HELPER int64_t kb_byte_count(int64_t bytes, int64_t size) {
  int64_t product;
  if (size == 0) return 0;
  return bytes < 0 || __builtin_mul_overflow(bytes, size, &product) ? -1 : product;
}

KB_HELPER int64_t kb_abs(kb_failure* failure, int64_t a) { return a < 0 ? kb_sub(failure, 0, a) : a; }

/* As in Python, a quotient rounds down, and a remainder has the sign of the divisor. */
KB_HELPER int64_t kb_mod(kb_failure* failure, int64_t a, int64_t b) {
  if (b == 0) return kb_fail(failure, KB_DIVISION_BY_ZERO);
  const int64_t rest = b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

KB_HELPER int64_t kb_floordiv(kb_failure* failure, int64_t a, int64_t b) {
  if (b == 0) return kb_fail(failure, KB_DIVISION_BY_ZERO);
  if (b == -1) return kb_sub(failure, 0, a);
  const int rounded_up = a % b && (a < 0) != (b < 0);
  return rounded_up ? a / b - 1 : a / b;
}

KB_HELPER int64_t kb_cdiv(kb_failure* failure, int64_t a, int64_t b) {
  const int64_t quotient = kb_floordiv(failure, a, b);
  return kb_mod(failure, a, b) ? quotient + 1 : quotient;
}

KB_HELPER int64_t kb_round_up(kb_failure* failure, int64_t a, int64_t b) {
  return b == -1 ? a : kb_mult(failure, kb_cdiv(failure, a, b), b);
}

KB_HELPER int64_t kb_pow(kb_failure* failure, int64_t a, int64_t b) {
  if (b < 0) return kb_fail(failure, "an integer has no negative power; write the base as a float");
  if (b > 64) b = 64 + b % 2; /* any base but -1, 0 and 1 has overflowed by then */
  int64_t power = 1;
  for (; b > 0; --b) power = kb_mult(failure, power, a);
  return power;
}

KB_HELPER int64_t kb_lshift(kb_failure* failure, int64_t a, int64_t b) {
  if (b < 0) return kb_fail(failure, "negative shift count");
  for (b = KB_MIN(b, 65); b > 0; --b) a = kb_mult(failure, a, 2);
  return a;
}

KB_HELPER int64_t kb_rshift(kb_failure* failure, int64_t a, int64_t b) {
  return b < 0 ? kb_fail(failure, "negative shift count") : a >> KB_MIN(b, 63);
}

KB_HELPER int64_t kb_prev_pow2(KB_UNUSED kb_failure* failure, int64_t a) {
  return INT64_C(1) << (63 - __builtin_clzll((uint64_t)KB_MAX(a, 1)));
}

KB_HELPER int64_t kb_next_pow2(kb_failure* failure, int64_t a) {
  return a <= 1 ? 1 : kb_mult(failure, kb_prev_pow2(failure, a - 1), 2);
}

KB_HELPER int64_t kb_gcd(kb_failure* failure, int64_t a, int64_t b) {
  return b ? kb_gcd(failure, b, kb_mod(failure, a, b)) : kb_abs(failure, a);
}

KB_HELPER double kb_float_abs(KB_UNUSED kb_failure* failure, double a) { return fabs(a); }
KB_HELPER double kb_float_add(KB_UNUSED kb_failure* failure, double a, double b) { return a + b; }
KB_HELPER double kb_float_sub(KB_UNUSED kb_failure* failure, double a, double b) { return a - b; }
KB_HELPER double kb_float_mult(KB_UNUSED kb_failure* failure, double a, double b) { return a * b; }

KB_HELPER double kb_float_div(kb_failure* failure, double a, double b) {
  return b != 0 ? a / b : kb_fail(failure, KB_DIVISION_BY_ZERO);
}

KB_HELPER double kb_float_mod(kb_failure* failure, double a, double b) {
  if (b == 0) return kb_fail(failure, KB_DIVISION_BY_ZERO);
  const double rest = fmod(a, b);
  if (rest == 0) return copysign(0, b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

KB_HELPER double kb_float_floordiv(kb_failure* failure, double a, double b) {
  return round(kb_float_div(failure, a - kb_float_mod(failure, a, b), b));
}

KB_HELPER double kb_float_pow(kb_failure* failure, double a, double b) {
  const double power = pow(a, b);
  if (isfinite(power) || !isfinite(a) || !isfinite(b)) return power;
  return kb_fail(failure, isnan(power) || a == 0 ? "math domain error" : KB_OVERFLOW);
}
