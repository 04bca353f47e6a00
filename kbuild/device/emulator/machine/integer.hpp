// PTX's integer and bit instructions. Each is op_<name><type, modifiers>(sources...).
#pragma once

#include "abi.hpp"

// Modifiers, named as in PTX. The low three bits hold the rounding.
enum : u64 {
  m_rn = 0,
  m_rz = 1,
  m_rm = 2,
  m_rp = 3,
  m_rna = 4,
  m_ftz = 1 << 3,
  m_sat = 1 << 4,
  m_relu = 1 << 5,
  m_approx = 1 << 6,
  m_full = 0,
  m_NaN = 1 << 7,
  m_xorsign = 1 << 8,
  m_abs = 0,
  m_satfinite = 1 << 9,
  m_whole = 1 << 10,
  m_rni = m_whole,
  m_rzi = m_whole | m_rz,
  m_rmi = m_whole | m_rm,
  m_rpi = m_whole | m_rp,
  m_lo = 0,
  m_hi = 1 << 11,
  m_wide = 1 << 12,
  m_cc = 1 << 13,
  m_shiftamt = 1 << 14,
  m_l = 1 << 15,
  m_r = 0,
  m_clamp = 1 << 16,
  m_wrap = 0,
  m_f4e = 1,
  m_b4e = 2,
  m_rc8 = 3,
  m_ecl = 4,
  m_ecr = 5,
  m_rc16 = 6,
};

// A comparison or a test is the set of outcomes for which it is true.
enum : u32 { less = 1, equal = 2, greater = 4, unordered = 8 };

template <class T>
constexpr bool is_signed = T(-1) < T(0);
template <class T>
constexpr u32 bits_of = 8 * sizeof(T);
template <class T>
constexpr T greatest = T(~0ull >> (64 - bits_of<T> + is_signed<T>));
template <class T>
constexpr T least = is_signed<T> ? -greatest<T> - 1 : 0;

template <class T, class From>
KB_INLINE T saturate(From value) {
  const __int128 wide = value;
  return wide < least<T> ? least<T> : wide > greatest<T> ? greatest<T> : T(value);
}

template <class T>
KB_INLINE u64 zero_extend(T value) {
  return u64(value) & (~0ull >> (64 - bits_of<T>));
}
KB_INLINE u64 low_mask(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

#define KB_OP               \
  template <class T, u64 M> \
  KB_INLINE

KB_OP T op_add(T a, T b) { return M & m_sat ? saturate<T>(s64(a) + b) : T(u64(a) + b); }
KB_OP T op_sub(T a, T b) { return M & m_sat ? saturate<T>(s64(a) - b) : T(u64(a) - b); }

KB_OP auto op_mul(T a, T b) {
  if constexpr (M & m_wide)
    return u64(a) * u64(b);
  else if constexpr (!(M & m_hi))
    return T(u64(a) * u64(b));
  else if constexpr (sizeof(T) < 8)
    return T(u64(a) * u64(b) >> bits_of<T>);
  else
    return T((unsigned __int128)a * (unsigned __int128)b >> 64);
}

KB_OP auto op_mad(T a, T b, decltype(op_mul<T, M>(a, b)) c) {
  return op_add<decltype(c), M & m_sat>(op_mul<T, M>(a, b), c);
}

KB_OP T op_mul24(T a, T b) {
  return T(s64(T(u32(a) << 8) >> 8) * (T(u32(b) << 8) >> 8) >> (M & m_hi ? 16 : 0));
}
KB_OP T op_mad24(T a, T b, T c) { return op_add<T, M>(op_mul24<T, M>(a, b), c); }

// With carries. `carry` is the thread's flag, and `in` its value if the instruction takes it.
KB_OP T op_addc(bool& carry, bool in, T a, T b) {
  const unsigned __int128 sum = (unsigned __int128)zero_extend(a) + zero_extend(b) + in;
  if (M & m_cc) carry = sum >> bits_of<T>;
  return T(sum);
}
// The hardware adds the complement, so the flag is the opposite of a borrow. 128-bit division
// mixes the two kinds of instruction, and counts on that.
KB_OP T op_subc(bool& carry, bool in, T a, T b) { return op_addc<T, M>(carry, in, a, ~b); }
KB_OP T op_madc(bool& carry, bool in, T a, T b, T c) {
  return op_addc<T, M>(carry, in, op_mul<T, M>(a, b), c);
}

// PTX leaves division by zero to the machine. Hopper gives all ones.
KB_OP T op_div(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(0 - u64(a)) : T(a / b);
}
KB_OP T op_rem(T a, T b) { return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? T(0) : T(a % b); }
KB_OP T op_neg(T a) { return T(0 - u64(a)); }
KB_OP T op_abs(T a) { return a < 0 ? T(0 - u64(a)) : a; }
KB_OP T op_sad(T a, T b, T c) { return T(u64(c) + (a < b ? u64(b) - u64(a) : u64(a) - u64(b))); }
KB_OP T op_max(T a, T b) { return M & m_relu && a < 0 && b < 0 ? 0 : a > b ? a : b; }
KB_OP T op_min(T a, T b) { return M & m_relu && (a < 0 || b < 0) ? 0 : a < b ? a : b; }

KB_OP T op_and(T a, T b) { return a & b; }
KB_OP T op_or(T a, T b) { return a | b; }
KB_OP T op_xor(T a, T b) { return a ^ b; }
KB_OP T op_not(T a) { return a ^ T(-1); }
KB_OP T op_cnot(T a) { return a == 0; }
KB_OP T op_shl(T a, u32 by) { return by >= bits_of<T> ? 0 : T(u64(a) << by); }
KB_OP T op_shr(T a, u32 by) { return by >= bits_of<T> ? T(a < 0 ? -1 : 0) : T(a >> by); }
KB_OP u32 op_popc(T a) { return __builtin_popcountll(a); }
KB_OP u32 op_clz(T a) { return a ? __builtin_clzll(a) - (64 - bits_of<T>) : bits_of<T>; }

KB_OP T op_lop3(T a, T b, T c, u32 table) {
  T result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

KB_OP T op_shf(T low, T high, u32 by) {
  by = M & m_clamp ? (by < 32 ? by : 32) : by & 31;
  const u64 both = u64(high) << 32 | low;
  return M & m_l ? both << by >> 32 : both >> by;
}

KB_OP T op_brev(T a) {
  T result = 0;
  for (u32 bit = 0; bit < bits_of<T>; ++bit) result = result << 1 | (a >> bit & 1);
  return result;
}

KB_OP u32 op_bfind(T a) {
  if (a < 0) a = ~a;
  if (a == 0) return ~0u;
  const u32 position = 63 - __builtin_clzll(a);
  return M & m_shiftamt ? bits_of<T> - 1 - position : position;
}

KB_OP T op_bfe(T a, u32 start, u32 length) {
  start &= 255, length &= 255;
  if (length == 0) return 0;
  const u64 field = u64(op_shr<T, 0>(a, start));
  if (length >= bits_of<T>) return T(field);
  return T(is_signed<T> && field >> (length - 1) & 1 ? field | ~low_mask(length)
                                                     : field & low_mask(length));
}

KB_OP T op_bfi(T field, T into, u32 start, u32 length) {
  const T mask = op_shl<T, 0>(T(low_mask(length & 255)), start & 255);
  return (into & ~mask) | (op_shl<T, 0>(field, start & 255) & mask);
}

KB_OP T op_szext(T a, u32 count) {
  return M & m_clamp && count >= 32 ? a : op_bfe<T, 0>(a, 0, count & 31);
}

KB_OP T op_bmsk(u32 start, u32 count) {
  if (!(M & m_clamp)) start &= 31, count &= 31;
  return op_shl<T, 0>(T(low_mask(count)), start);
}

KB_OP T op_prmt(T a, T b, u32 selector) {
  static constexpr u16 modes[][4] = {
      {0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
      {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
      {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  if constexpr (M != 0) selector = modes[M - 1][selector & 3];
  T result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const s8 byte = (u64(b) << 32 | a) >> 8 * (selector & 7);
    result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

// The sum of products of `Count` fields of `a` and bytes of `b`.
template <class A, class B, int Count>
KB_INLINE u32 dot_fields(u32 a, u32 b, u32 c) {
  for (int i = 0; i < Count; ++i)
    c += op_bfe<A, 0>(a, 32 / Count * i, 32 / Count) * op_bfe<B, 0>(b, 8 * i, 8);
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

KB_OP T op_inc(T old, T limit) { return old >= limit ? 0 : old + 1; }
KB_OP T op_dec(T old, T limit) { return old == 0 || old > limit ? limit : old - 1; }
KB_OP T op_exch(T, T value) { return value; }
KB_OP T op_cas(T old, T expected, T value) { return old == expected ? value : old; }

template <u32 Outcomes, class T>
KB_INLINE bool holds(T a, T b) {
  return (Outcomes & less && a < b) | (Outcomes & equal && a == b) | (Outcomes & greater && a > b) |
         (Outcomes & unordered && (a != a || b != b));
}
template <class T, u64 M, u32 Outcomes>
KB_INLINE bool op_compare(T a, T b) {
  return holds<Outcomes>(a, b);
}

KB_INLINE u32 pair(u32 low, u32 high) { return (low & 0xffff) | high << 16; }
