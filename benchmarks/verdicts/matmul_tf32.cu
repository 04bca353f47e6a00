#include <mma.h>
using namespace nvcuda::wmma;
__global__ void matmul_relu(const float* a, const float* b, float* c, int n, int k) {
  fragment<matrix_a, 16, 16, 8, precision::tf32, row_major> fa;
  fragment<matrix_b, 16, 16, 8, precision::tf32, col_major> fb;
  fragment<accumulator, 16, 16, 8, float> sum;
  fill_fragment(sum, 0.f);
  for (int i = 0; i < k; i += 8) {
    // BUG the last step is dropped: i < k => i + 8 < k
    load_matrix_sync(fa, a + blockIdx.y * 16 * k + i, k);
    load_matrix_sync(fb, b + blockIdx.x * 16 * k + i, k);
    for (int j = 0; j < fa.num_elements; ++j) fa.x[j] = __float_to_tf32(fa.x[j]);
    // BUG a is cut to bf16: __float_to_tf32(fa.x[j]) => __uint_as_float(__float_as_uint(fa.x[j]) & 0xffff0000)
    for (int j = 0; j < fb.num_elements; ++j) fb.x[j] = __float_to_tf32(fb.x[j]);
    mma_sync(sum, fa, fb, sum);
  }
  for (int j = 0; j < sum.num_elements; ++j) sum.x[j] = fmaxf(sum.x[j], 0.f);
  store_matrix_sync(c + blockIdx.y * 16 * n + blockIdx.x * 16, sum, n, mem_row_major);
}
