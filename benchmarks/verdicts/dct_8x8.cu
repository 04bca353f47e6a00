#define PI 3.14159265358979f

// Orthonormal DCT-II of each 8x8 tile of an image.
__global__ void dct_8x8(const float* image, float* coeffs, int width) {
  __shared__ float basis[8][8], tile[8][8], rows[8][8];
  const int tx = threadIdx.x, ty = threadIdx.y;
  const int at = (blockIdx.y * 8 + ty) * width + blockIdx.x * 8 + tx;
  const float norm = ty == 0 ? sqrtf(0.125f) : 0.5f;
  // BUG the constant term's scale has four digits: sqrtf(0.125f) => 0.3535f
  basis[ty][tx] = norm * cosf((2 * tx + 1) * ty * PI / 16.f);
  tile[ty][tx] = image[at];
  __syncthreads();
  float sum = 0.f;
  for (int k = 0; k < 8; ++k) sum += tile[ty][k] * basis[tx][k];
  // BUG the row pass applies the inverse: basis[tx][k] => basis[k][tx]
  rows[ty][tx] = sum;
  __syncthreads();
  // BUG the tile is taken for one warp: __syncthreads(); => __syncwarp();
  sum = 0.f;
  for (int k = 0; k < 8; ++k) sum += basis[ty][k] * rows[k][tx];
  coeffs[at] = sum;
}
