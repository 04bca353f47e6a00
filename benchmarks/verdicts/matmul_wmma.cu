#include <mma.h>
using namespace nvcuda::wmma;
__global__ void matmul(const half* a, const half* b, float* c, int n, int k, float beta) {
  fragment<matrix_a, 16, 16, 16, half, row_major> fa;
  fragment<matrix_b, 16, 16, 16, half, row_major> fb;
  // BUG b's layout is wrong: row_major => col_major
  fragment<accumulator, 16, 16, 16, float> sum, old;
  fill_fragment(sum, 0.f);
  for (int i = 0; i < k; i += 16) {
    load_matrix_sync(fa, a + blockIdx.y * 16 * k + i, k);
    load_matrix_sync(fb, b + i * n + blockIdx.x * 16, n);
    mma_sync(sum, fa, fb, sum);
  }
  float* tile = c + blockIdx.y * 16 * n + blockIdx.x * 16;
  load_matrix_sync(old, tile, n, mem_row_major);
  for (int i = 0; i < sum.num_elements; ++i) sum.x[i] += beta * old.x[i];
  // BUG the result takes a detour through f16: sum.x[i] += beta * old.x[i] => sum.x[i] = half(sum.x[i] + beta * old.x[i])
  // BUG half of the fragment is scaled: i < sum.num_elements => i < 4
  store_matrix_sync(tile, sum, n, mem_row_major);
}
