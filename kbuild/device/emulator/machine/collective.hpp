// PTX's warp-wide instructions. Each lane brings a record, and the last to arrive works for all.
#pragma once

#include "floating.hpp"

#define KB_EACH(lane, members)          \
  for (u32 lane = 0; lane < 32; ++lane) \
    if ((members) >> lane & 1)

struct Exchange {
  u64 in;
  u32 source = 0;
  u32 out = 0;
  bool flag = false;
};

template <class Record>
KB_INLINE Record& record_of(void* const* records, u32 lane) {
  return *static_cast<Record*>(records[lane]);
}

KB_INLINE Exchange exchange(Thread& t, u32 site, u32 mask, Combine combine, Exchange mine) {
  kb_meet(t, site, mask, Meeting::exchange, combine, &mine);
  return mine;
}

// What an absent lane holds is undefined. This is a NaN as f32 and as f16, so that a use shows.
constexpr u32 absent = 0x7fd57fd5;

inline void gather(void* const* records, u32 members) {
  KB_EACH(lane, members) {
    Exchange& mine = record_of<Exchange>(records, lane);
    mine.out = members >> mine.source & 1 ? record_of<Exchange>(records, mine.source).in : absent;
  }
}

enum class Shuffle { up, down, bfly, idx };

template <Shuffle Mode>
inline Exchange shuffle(Thread& t, u32 site, u32 a, u32 b, u32 c, u32 mask) {
  const int lane = t.laneid, step = b & 31, segment = c >> 8 & 31, first = lane & segment,
            limit = first | (c & 31 & ~segment);
  const int source = Mode == Shuffle::up     ? lane - step
                     : Mode == Shuffle::down ? lane + step
                     : Mode == Shuffle::bfly ? lane ^ step
                                             : first | (step & ~segment);
  const bool inside = Mode == Shuffle::up ? source >= limit : source <= limit;
  return exchange(t, site, mask, gather, {a, u32(inside ? source : lane), 0, inside});
}

enum class Vote { all, any, uni, ballot };

template <Vote Mode>
void vote(void* const* records, u32 members) {
  u32 yes = 0;
  KB_EACH(lane, members) yes |= u32(record_of<Exchange>(records, lane).in) << lane;
  const u32 out = Mode == Vote::ballot
                      ? yes
                      : (Mode != Vote::any && yes == members) || (Mode == Vote::any && yes) ||
                            (Mode == Vote::uni && !yes);
  KB_EACH(lane, members) record_of<Exchange>(records, lane).out = out;
}

template <bool All>
void match(void* const* records, u32 members) {
  KB_EACH(lane, members) {
    Exchange& mine = record_of<Exchange>(records, lane);
    KB_EACH(other, members)
    mine.out |= u32(record_of<Exchange>(records, other).in == mine.in) << other;
    mine.flag = mine.out == members;
    if (All && !mine.flag) mine.out = 0;
  }
}

template <class T, T (*Join)(T, T)>
void redux(void* const* records, u32 members) {
  T total = record_of<Exchange>(records, __builtin_ctz(members)).in;
  KB_EACH(lane, members & (members - 1)) total = Join(total, record_of<Exchange>(records, lane).in);
  KB_EACH(lane, members) record_of<Exchange>(records, lane).out = total;
}

inline void elect(void* const* records, u32 members) {
  const u32 leader = __builtin_ctz(members);
  KB_EACH(lane, members) record_of<Exchange>(records, lane) = {0, 0, leader, lane == leader};
}

// ldmatrix and stmatrix: lane 8m + r has row r of matrix m in memory, and every lane two
// neighbouring elements of each matrix in registers.
struct Matrices {
  u16 row[8];
  u16 fragments[4][2];
};

template <int Count, bool Transposed, bool Loads>
void move_matrices(void* const* records, u32) {
  for (u32 lane = 0; lane < 32; ++lane)
    for (int m = 0; m < Count; ++m)
      for (int half = 0; half < 2; ++half) {
        const u32 row = lane / 4, column = lane % 4 * 2 + half;
        u16& stored = record_of<Matrices>(records, 8 * m + (Transposed ? column : row))
                          .row[Transposed ? row : column];
        u16& held = record_of<Matrices>(records, lane).fragments[m][half];
        (Loads ? held : stored) = Loads ? stored : held;
      }
}

template <int Count, bool Transposed>
inline void load_matrices(Thread& t, u32 site, u64 address, u32* registers) {
  Matrices mine;
  kb_meet(t, site, ~0u, Meeting::whole_warp, nullptr, nullptr);
  if (t.laneid < 8 * Count) kb_load(t, site, address, mine.row, 16, weak);
  kb_meet(t, site, ~0u, Meeting::whole_warp, move_matrices<Count, Transposed, true>, &mine);
  __builtin_memcpy(registers, mine.fragments, 4 * Count);
}

template <int Count, bool Transposed>
inline void store_matrices(Thread& t, u32 site, u64 address, const u32* registers) {
  Matrices mine;
  __builtin_memcpy(mine.fragments, registers, 4 * Count);
  kb_meet(t, site, ~0u, Meeting::whole_warp, move_matrices<Count, Transposed, false>, &mine);
  if (t.laneid < 8 * Count) kb_store(t, site, address, mine.row, 16, weak);
}

// mma.sync of an M x K by a K x 8 matrix. `sums` holds C going in and D coming out.
struct Fragments {
  u64 a[8], b[4], sums[4];
};

template <class T>
struct Element {
  static constexpr int per_register =
      sizeof(typename T::Bits) >= 4 ? 1 : 4 / sizeof(typename T::Bits);
  static constexpr int least_exponent = 2 - (1 << (T::format.exponent_bits - 1));
  static double read(u64 bits, int i) {
    if constexpr (sizeof(typename T::Bits) == 4 && !T::native)
      return value<T>(u32(bits) >> 13);  // tf32
    else
      return value<T>(bits >> 32 / per_register * i);
  }
};
template <class T>
struct ByteElement {
  static constexpr int per_register = 4;
  static double read(u64 bits, int i) { return T(bits >> 8 * i); }
};
template <>
struct Element<s8> : ByteElement<s8> {};
template <>
struct Element<u8> : ByteElement<u8> {};

template <int M, int K, class A, class B, class Sum, u64 Modifiers>
void multiply_matrices(void* const* records, u32) {
  constexpr int pack = Element<A>::per_register, halves = M / 8;
  double a[M][K], b[8][K];
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& mine = record_of<Fragments>(records, lane);
    for (int part = 0; part < K / (4 * pack); ++part)
      for (int i = 0; i < pack; ++i) {
        const int k = (4 * part + lane % 4) * pack + i;
        b[lane / 4][k] = Element<B>::read(mine.b[part], i);
        for (int half = 0; half < halves; ++half)
          a[8 * half + lane / 4][k] = Element<A>::read(mine.a[part * halves + half], i);
      }
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 2 * halves; ++i) {
      const double *row = a[i / 2 * 8 + lane / 4], *column = b[lane % 4 * 2 + i % 2];
      u64* sums = record_of<Fragments>(records, lane).sums;
      if constexpr (pack == 4) {
        s64 total = s32(sums[i]);
        for (int k = 0; k < K; ++k) total += s64(row[k] * column[k]);
        sums[i] = Modifiers & m_satfinite ? saturate<s32>(total) : total;
      } else if constexpr (sizeof(typename Sum::Bits) == 8) {
        for (int k = 0; k < K; ++k)
          sums[i] = result<f64, 0>(fused(row[k], column[k], value<f64>(sums[i])));
      } else if constexpr (sizeof(typename Sum::Bits) == 4) {
        const double total =
            kb_tensor_dot(row, column, K, value<f32>(sums[i]), Element<A>::least_exponent);
        sums[i] = __builtin_fabs(total) >= 0x1p128
                      ? result<f32, 0>(total)
                      : cvt_float_float<f32, f64, m_rz>(bit_cast<u64>(total));
      } else {
        const int shift = 16 * (i % 2);
        const double total = kb_tensor_dot(row, column, K, value<f16>(sums[i / 2] >> shift),
                                           Element<A>::least_exponent);
        sums[i / 2] = (sums[i / 2] & ~(0xffffull << shift)) | u64(result<f16, 0>(total)) << shift;
      }
    }
}
