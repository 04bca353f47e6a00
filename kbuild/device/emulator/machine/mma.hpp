// The warp-wide matrix instructions: ldmatrix, stmatrix and mma.sync.
#pragma once

#include "floating.hpp"
#include "warp.hpp"

// A lane's record for ldmatrix and stmatrix, which move up to four 8 x 8 matrices.
struct MatrixRecord {
  u16 row[8];           // Lane 8 * m + r loads or stores row r of matrix m.
  u16 fragments[4][2];  // Every lane has two neighbouring elements of each matrix in a register.
};

template <int Count, bool IsTransposed, bool IsLoad>
void distribute_matrices(void* const* records, u32) {
  for (u32 lane = 0; lane < 32; ++lane) {
    for (int m = 0; m < Count; ++m) {
      for (int half = 0; half < 2; ++half) {
        const u32 fragment_row = lane / 4;
        const u32 fragment_column = lane % 4 * 2 + half;
        const u32 row = IsTransposed ? fragment_column : fragment_row;
        const u32 column = IsTransposed ? fragment_row : fragment_column;
        u16& in_memory = record_of<MatrixRecord>(records, 8 * m + row).row[column];
        u16& in_register = record_of<MatrixRecord>(records, lane).fragments[m][half];
        if constexpr (IsLoad)
          in_register = in_memory;
        else
          in_memory = in_register;
      }
    }
  }
}

template <int Count, bool IsTransposed>
inline void ldmatrix(Thread& t, u32 site, u64 address, u32* registers) {
  MatrixRecord mine;
  // The instruction synchronises the warp before any lane reads.
  kb_warp_sync(t, site, full_mask, WarpSync::whole_warp, nullptr, nullptr);
  if (t.laneid < 8 * Count) kb_load(t, site, address, mine.row, sizeof mine.row, weak);
  kb_warp_sync(t, site, full_mask, WarpSync::whole_warp,
               distribute_matrices<Count, IsTransposed, /*IsLoad=*/true>, &mine);
  __builtin_memcpy(registers, mine.fragments, 4 * Count);
}

template <int Count, bool IsTransposed>
inline void stmatrix(Thread& t, u32 site, u64 address, const u32* registers) {
  MatrixRecord mine;
  __builtin_memcpy(mine.fragments, registers, 4 * Count);
  kb_warp_sync(t, site, full_mask, WarpSync::whole_warp,
               distribute_matrices<Count, IsTransposed, /*IsLoad=*/false>, &mine);
  if (t.laneid < 8 * Count) kb_store(t, site, address, mine.row, sizeof mine.row, weak);
}

// A lane's record for mma.sync: its registers. `accumulators` holds C going in, and D coming out.
struct MmaFragments {
  u64 a[8];
  u64 b[4];
  u64 accumulators[4];
};

// Says how elements of type T are packed in a register of A or B.
template <class T>
struct MmaElement {
  static constexpr bool is_integer = false;
  static constexpr int per_register = sizeof(Bits<T>) >= 4 ? 1 : 4 / sizeof(Bits<T>);
  static constexpr int min_exponent = 2 - (1 << (T::format.exponent_bits - 1));

  static double read(u64 bits, int i) {
    if constexpr (is_same<T, tf32>)
      return decode<T>(u32(bits) >> tf32_shift);
    else
      return decode<T>(bits >> (32 / per_register * i));
  }
};

template <class T>
struct MmaByteElement {
  static constexpr bool is_integer = true;
  static constexpr int per_register = 4;

  static double read(u64 bits, int i) { return T(bits >> (8 * i)); }
};

template <>
struct MmaElement<s8> : MmaByteElement<s8> {};
template <>
struct MmaElement<u8> : MmaByteElement<u8> {};

// Adds the dot product of a row and a column to a lane's element number `i` of the accumulator.
template <int K, class A, class Accumulator, u64 Modifiers>
KB_INLINE void accumulate_dot(const double* row, const double* column, u64* registers, int i) {
  if constexpr (MmaElement<A>::is_integer) {
    s64 total = s32(registers[i]);
    for (int k = 0; k < K; ++k) total += s64(row[k] * column[k]);
    registers[i] = Modifiers & m_satfinite ? saturate<s32>(total) : total;
  } else if constexpr (is_same<Accumulator, f64>) {
    for (int k = 0; k < K; ++k)
      registers[i] = encode<f64, 0>(host_fma(row[k], column[k], decode<f64>(registers[i])));
  } else if constexpr (is_same<Accumulator, f32>) {
    const double c = decode<f32>(registers[i]);
    const double total = kb_tensor_dot(row, column, K, c, MmaElement<A>::min_exponent);
    // Tensor cores round an f32 sum towards zero, but a sum of 2^128 or more becomes infinite.
    if (__builtin_fabs(total) >= 0x1p128)
      registers[i] = encode<f32, 0>(total);
    else
      registers[i] = cvt_float_float<f32, f64, m_rz>(bit_cast<u64>(total));
  } else {
    u64& pair = registers[i / 2];
    const int shift = 16 * (i % 2);
    const double c = decode<f16>(pair >> shift);
    const double total = kb_tensor_dot(row, column, K, c, MmaElement<A>::min_exponent);
    pair = (pair & ~(0xffffull << shift)) | (u64(encode<f16, 0>(total)) << shift);
  }
}

// The WarpOperation of mma.sync, which multiplies an M x K matrix by a K x 8 one.
template <int M, int K, class A, class B, class Accumulator, u64 Modifiers>
void mma(void* const* records, u32) {
  constexpr int per_register = MmaElement<A>::per_register;
  constexpr int row_groups = M / 8;
  double rows[M][K];
  double columns[8][K];
  for (int lane = 0; lane < 32; ++lane) {
    const MmaFragments& mine = record_of<MmaFragments>(records, lane);
    for (int r = 0; r < K / (4 * per_register); ++r) {
      for (int i = 0; i < per_register; ++i) {
        const int k = (4 * r + lane % 4) * per_register + i;
        columns[lane / 4][k] = MmaElement<B>::read(mine.b[r], i);
        for (int group = 0; group < row_groups; ++group)
          rows[8 * group + lane / 4][k] = MmaElement<A>::read(mine.a[r * row_groups + group], i);
      }
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    u64* accumulators = record_of<MmaFragments>(records, lane).accumulators;
    for (int i = 0; i < 2 * row_groups; ++i) {
      const double* row = rows[i / 2 * 8 + lane / 4];
      const double* column = columns[lane % 4 * 2 + i % 2];
      accumulate_dot<K, A, Accumulator, Modifiers>(row, column, accumulators, i);
    }
  }
}
