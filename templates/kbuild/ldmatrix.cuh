// Moves 8 x 8 matrices into the fragments that the tensor cores take.
#pragma once

#include "hopper.cuh"

namespace kb {

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 * m + r passes row r of matrix m.
template <bool Transposed>
__device__ __forceinline__ void ldmatrix_x4(unsigned (&pairs)[4], const void* row) {
  if constexpr (Transposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each lane holds one pair.
__device__ __forceinline__ unsigned movmatrix(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace kb
