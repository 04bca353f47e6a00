// Copies a matrix whose rows TMA cannot read to scratch in which it can.
#pragma once

#include "tile.cuh"

namespace kb {

// The copy is dense. Its rows are a multiple of 16 bytes long, and end in zeros.
template <class Element>
struct RowPadding {
  const Element* from;
  long long stride, batch_stride;
  int rows, cols;
  Element* to;
  int padded_rows, padded_cols;
  long long vectors;  // of 16 bytes, in the whole copy

  __device__ __forceinline__ void copy_vector(long long index) const {
    constexpr int vector = 16 / sizeof(Element);
    const long long row_in_batch = index * vector / padded_cols;
    const int col = index * vector - row_in_batch * padded_cols;
    const long long batch = row_in_batch < padded_rows ? 0 : row_in_batch / padded_rows;
    const int row = row_in_batch - batch * padded_rows;
    RegisterVector<Element, vector> values;
    values.load(window(from + batch * batch_stride, rows, cols, row, col, stride));
    values.store(window(to + index * vector, vector, 0));
  }
};

}  // namespace kb
