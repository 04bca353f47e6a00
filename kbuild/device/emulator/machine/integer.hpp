// PTX's integer and bit instructions. Each is op_<name><type, modifiers>(sources...).
#pragma once

#include "abi.hpp"
#include "modifiers.hpp"

// A comparison operator is the set of these outcomes for which it is true.
enum : u32 { less = 1, equal = 2, greater = 4, unordered = 8 };

template <class T>
constexpr bool is_signed = T(-1) < T(0);
template <class T>
constexpr u32 bits_of = 8 * sizeof(T);
template <class T>
constexpr T max_of = T(~0ull >> (64 - bits_of<T> + is_signed<T>));
template <class T>
constexpr T min_of = is_signed<T> ? -max_of<T> - 1 : 0;

template <class T, class From>
KB_INLINE T saturate(From value) {
  const __int128 wide = value;
  if (wide < min_of<T>) return min_of<T>;
  if (wide > max_of<T>) return max_of<T>;
  return T(value);
}

template <class T>
KB_INLINE u64 zero_extend(T value) {
  return u64(value) & (~0ull >> (64 - bits_of<T>));
}

KB_INLINE u64 low_mask(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

KB_INLINE u32 pack_halves(u32 low, u32 high) { return (low & 0xffff) | (high << 16); }

// Starts the definition of an instruction for the type `T` with the modifiers `M`.
#define KB_OP               \
  template <class T, u64 M> \
  KB_INLINE

KB_OP T op_add(T a, T b) {
  if constexpr (M & m_sat) return saturate<T>(s64(a) + b);
  return T(u64(a) + b);
}

KB_OP T op_sub(T a, T b) {
  if constexpr (M & m_sat) return saturate<T>(s64(a) - b);
  return T(u64(a) - b);
}

KB_OP auto op_mul(T a, T b) {
  if constexpr (M & m_wide)
    return u64(a) * u64(b);
  else if constexpr (!(M & m_hi))
    return T(u64(a) * u64(b));
  else if constexpr (sizeof(T) < 8)
    return T((u64(a) * u64(b)) >> bits_of<T>);
  else
    return T((u128(a) * u128(b)) >> 64);
}

KB_OP auto op_mad(T a, T b, decltype(op_mul<T, M>(a, b)) c) {
  return op_add<decltype(c), M & m_sat>(op_mul<T, M>(a, b), c);
}

KB_OP T op_mul24(T a, T b) {
  const T a24 = T(u32(a) << 8) >> 8;
  const T b24 = T(u32(b) << 8) >> 8;
  const s64 product = s64(a24) * b24;
  return T(M & m_hi ? product >> 16 : product);
}

KB_OP T op_mad24(T a, T b, T c) { return op_add<T, M>(op_mul24<T, M>(a, b), c); }

// `carry` is the thread's carry flag, which .cc sets. `carry_in` is what the instruction adds.
KB_OP T op_addc(bool& carry, bool carry_in, T a, T b) {
  const u128 sum = u128(zero_extend(a)) + zero_extend(b) + carry_in;
  if (M & m_cc) carry = sum >> bits_of<T>;
  return T(sum);
}

// The hardware adds the complement, so the flag is the opposite of a borrow. The code for 128-bit
// division mixes additions and subtractions, and depends on that.
KB_OP T op_subc(bool& carry, bool carry_in, T a, T b) {
  return op_addc<T, M>(carry, carry_in, a, ~b);
}

KB_OP T op_madc(bool& carry, bool carry_in, T a, T b, T c) {
  return op_addc<T, M>(carry, carry_in, op_mul<T, M>(a, b), c);
}

KB_OP T op_neg(T a) { return T(0 - u64(a)); }
KB_OP T op_abs(T a) { return a < 0 ? op_neg<T, 0>(a) : a; }

// PTX does not specify division by zero, for which Hopper gives all ones. Division by -1 is a
// special case because the host traps on INT_MIN / -1.
KB_OP T op_div(T a, T b) {
  if (b == 0) return T(-1);
  if (is_signed<T> && b == T(-1)) return op_neg<T, 0>(a);
  return a / b;
}

KB_OP T op_rem(T a, T b) {
  if (b == 0) return T(-1);
  if (is_signed<T> && b == T(-1)) return 0;
  return a % b;
}

KB_OP T op_sad(T a, T b, T c) { return T(u64(c) + (a < b ? u64(b) - u64(a) : u64(a) - u64(b))); }

KB_OP T op_max(T a, T b) {
  if ((M & m_relu) && a < 0 && b < 0) return 0;
  return a > b ? a : b;
}

KB_OP T op_min(T a, T b) {
  if ((M & m_relu) && (a < 0 || b < 0)) return 0;
  return a < b ? a : b;
}

KB_OP T op_and(T a, T b) { return a & b; }
KB_OP T op_or(T a, T b) { return a | b; }
KB_OP T op_xor(T a, T b) { return a ^ b; }
KB_OP T op_not(T a) { return a ^ T(-1); }
KB_OP T op_cnot(T a) { return a == 0; }
KB_OP T op_shl(T a, u32 count) { return count >= bits_of<T> ? 0 : T(u64(a) << count); }

KB_OP T op_shr(T a, u32 count) {
  if (count >= bits_of<T>) return T(a < 0 ? -1 : 0);
  return T(a >> count);
}

KB_OP u32 op_popc(T a) { return __builtin_popcountll(a); }
KB_OP u32 op_clz(T a) { return a ? __builtin_clzll(a) - (64 - bits_of<T>) : bits_of<T>; }

KB_OP T op_lop3(T a, T b, T c, u32 truth_table) {
  T result = 0;
  for (int row = 0; row < 8; ++row) {
    if ((truth_table >> row) & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

KB_OP T op_shf(T low, T high, u32 count) {
  if constexpr (M & m_clamp)
    count = count < 32 ? count : 32;
  else
    count &= 31;
  const u64 both = (u64(high) << 32) | low;
  return M & m_l ? (both << count) >> 32 : both >> count;
}

KB_OP T op_brev(T a) {
  T result = 0;
  for (u32 bit = 0; bit < bits_of<T>; ++bit) result = (result << 1) | ((a >> bit) & 1);
  return result;
}

KB_OP u32 op_bfind(T a) {
  if (a < 0) a = ~a;
  if (a == 0) return ~0u;
  const u32 position = 63 - __builtin_clzll(a);
  return M & m_shiftamt ? bits_of<T> - 1 - position : position;
}

KB_OP T op_bfe(T a, u32 start, u32 length) {
  start &= 255;
  length &= 255;
  if (length == 0) return 0;
  const u64 field = u64(op_shr<T, 0>(a, start));
  if (length >= bits_of<T>) return T(field);
  const bool is_negative = is_signed<T> && ((field >> (length - 1)) & 1);
  return T(is_negative ? field | ~low_mask(length) : field & low_mask(length));
}

KB_OP T op_bfi(T field, T into, u32 start, u32 length) {
  const T mask = op_shl<T, 0>(T(low_mask(length & 255)), start & 255);
  return (into & ~mask) | (op_shl<T, 0>(field, start & 255) & mask);
}

KB_OP T op_szext(T a, u32 count) {
  if ((M & m_clamp) && count >= 32) return a;
  return op_bfe<T, 0>(a, 0, count & 31);
}

KB_OP T op_bmsk(u32 start, u32 count) {
  if constexpr (!(M & m_clamp)) {
    start &= 31;
    count &= 31;
  }
  return op_shl<T, 0>(T(low_mask(count)), start);
}

KB_OP T op_prmt(T a, T b, u32 selector) {
  // With a mode, the selector's low two bits choose one of four ordinary selectors.
  static constexpr u16 selectors_by_mode[][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543},  // f4e
      {0x5670, 0x6701, 0x7012, 0x0123},  // b4e
      {0x0000, 0x1111, 0x2222, 0x3333},  // rc8
      {0x3210, 0x3211, 0x3222, 0x3333},  // ecl
      {0x0000, 0x1110, 0x2210, 0x3210},  // ecr
      {0x1010, 0x3232, 0x1010, 0x3232},  // rc16
  };
  if constexpr (M != 0) selector = selectors_by_mode[M - 1][selector & 3];
  const u64 bytes = (u64(b) << 32) | a;
  T result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 nibble = selector >> (4 * i);
    const s8 byte = bytes >> (8 * (nibble & 7));
    const bool replicates_sign = nibble & 8;
    result |= u32(u8(replicates_sign ? byte >> 7 : byte)) << (8 * i);
  }
  return result;
}

// Splits `a` into `Count` fields, and adds the product of each with a byte of `b` to `c`.
template <class A, class B, int Count>
KB_INLINE u32 dot_fields(u32 a, u32 b, u32 c) {
  constexpr u32 width = 32 / Count;
  for (int i = 0; i < Count; ++i)
    c += op_bfe<A, 0>(a, width * i, width) * op_bfe<B, 0>(b, 8 * i, 8);
  return c;
}

template <class A, class B, u64 M>
KB_INLINE u32 op_dp4a(u32 a, u32 b, u32 c) {
  return dot_fields<A, B, 4>(a, b, c);
}

template <class A, class B, u64 M>
KB_INLINE u32 op_dp2a(u32 a, u32 b, u32 c) {
  return dot_fields<A, B, 2>(a, M & m_hi ? b >> 16 : b, c);
}

// Only atomics have these four. Each returns the new value in memory.
KB_OP T op_inc(T old, T limit) { return old >= limit ? 0 : old + 1; }
KB_OP T op_dec(T old, T limit) { return old == 0 || old > limit ? limit : old - 1; }
KB_OP T op_exch(T, T value) { return value; }
KB_OP T op_cas(T old, T expected, T value) { return old == expected ? value : old; }

template <u32 Outcomes, class T>
KB_INLINE bool compare(T a, T b) {
  return ((Outcomes & less) && a < b) | ((Outcomes & equal) && a == b) |
         ((Outcomes & greater) && a > b) | ((Outcomes & unordered) && (a != a || b != b));
}

template <class T, u64 M, u32 Outcomes>
KB_INLINE bool op_compare(T a, T b) {
  return compare<Outcomes>(a, b);
}
