// The warp-wide matrix instructions: ldmatrix, stmatrix, movmatrix and mma.sync.
#pragma once

#include "tensor_sums.hpp"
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

// The WarpOperation of movmatrix, which transposes an 8 x 8 matrix of 16-bit elements.
inline void transpose_matrix(void* const* records, u32 members) {
  KB_FOR_EACH_LANE(lane, members) {
    for (u32 half = 0; half < 2; ++half) {
      const u32 source_row = lane % 4 * 2 + half;
      const u32 source_column = lane / 4;
      const u64 pair = record_of<Exchange>(records, 4 * source_row + source_column / 2).operand;
      const u16 element = pair >> (16 * (source_column % 2));
      record_of<Exchange>(records, lane).result |= u32(element) << (16 * half);
    }
  }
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
  static constexpr TensorAlignment alignment = alignment_for(T::format.min_exponent());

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
      registers[i] =
          fp_fma<f64, Modifiers>(bit_cast<u64>(row[k]), bit_cast<u64>(column[k]), registers[i]);
  } else if constexpr (is_same<Accumulator, f32>) {
    const double c = decode<f32>(registers[i]);
    const double total = kb_tensor_dot(row, column, K, c, MmaElement<A>::alignment);
    registers[i] = round_f32_sum(total);
  } else {
    u64& pair = registers[i / 2];
    const int shift = 16 * (i % 2);
    const double c = decode<f16>(pair >> shift);
    const double total = kb_tensor_dot(row, column, K, c, MmaElement<A>::alignment);
    pair = (pair & ~(0xffffull << shift)) | (u64(round_f16_sum(total)) << shift);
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

// Multiplies in several steps of K each, and so rounds the sums after each. A step takes the next
// of the lanes' registers of A and B.
template <int Steps, int M, int K, class A, class B, class Accumulator, u64 Modifiers>
void mma_in_steps(void* const* records, u32 members) {
  constexpr int b_registers = K / (4 * MmaElement<A>::per_register);
  constexpr int a_registers = b_registers * M / 8;
  mma<M, K, A, B, Accumulator, Modifiers>(records, members);
  for (int step = 1; step < Steps; ++step) {
    KB_FOR_EACH_LANE(lane, members) {
      MmaFragments& mine = record_of<MmaFragments>(records, lane);
      for (int r = 0; r < a_registers; ++r) mine.a[r] = mine.a[step * a_registers + r];
      for (int r = 0; r < b_registers; ++r) mine.b[r] = mine.b[step * b_registers + r];
    }
    mma<M, K, A, B, Accumulator, Modifiers>(records, members);
  }
}

// Widens `count` registers of fp8 to twice as many of f16: the low halves, and then the high ones.
template <class Fp8>
KB_INLINE void widen_fp8_registers(u64* registers, int count) {
  const auto widen_pair = [](u32 pair) {
    return pack_halves(cvt_float_float<f16, Fp8, 0>(pair), cvt_float_float<f16, Fp8, 0>(pair >> 8));
  };
  for (int r = 0; r < count; ++r) {
    registers[count + r] = widen_pair(registers[r] >> 16);
    registers[r] = widen_pair(registers[r]);
  }
}

// The WarpOperation of mma.sync for fp8. Hopper has no such instruction, so ptxas multiplies in
// f16, in two steps that start from zero, and then adds C with an ordinary addition.
template <int K, class A, class B, class Accumulator>
void mma_fp8(void* const* records, u32 members) {
  u64 addends[32][4];
  KB_FOR_EACH_LANE(lane, members) {
    MmaFragments& mine = record_of<MmaFragments>(records, lane);
    widen_fp8_registers<A>(mine.a, K / 8);
    widen_fp8_registers<B>(mine.b, K / 16);
    for (int i = 0; i < 4; ++i) {
      addends[lane][i] = mine.accumulators[i];
      mine.accumulators[i] = 0;
    }
  }
  mma_in_steps<2, 16, K / 2, f16, f16, Accumulator, 0>(records, members);
  KB_FOR_EACH_LANE(lane, members) {
    for (int i = 0; i < 4; ++i) {
      u64& sum = record_of<MmaFragments>(records, lane).accumulators[i];
      const u64 c = addends[lane][i];
      if constexpr (is_same<Accumulator, f32>)
        sum = fp_add<f32, 0>(sum, c);
      else
        sum = pack_halves(fp_add<f16, 0>(sum, c), fp_add<f16, 0>(sum >> 16, c >> 16));
    }
  }
}
