#define CUDA_KERNEL_LOOP(i, n) \
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)

__global__ void im2col_kernel(const float* data_im, float* data_col, const int channels, const int height,
    const int width, const int ksize, const int pad, const int stride) {
  const int height_col = (height + 2 * pad - ksize) / stride + 1;
  const int width_col = (width + 2 * pad - ksize) / stride + 1;
  CUDA_KERNEL_LOOP(index, channels * height_col * width_col) {
    const int w_col = index % width_col;
    const int h_col = index / width_col % height_col;
    const int c = index / width_col / height_col;
    const int h_offset = h_col * stride - pad;
    // BUG the padding is scaled by the stride: h_col * stride - pad => (h_col - pad) * stride
    const int w_offset = w_col * stride - pad;
    float* col = data_col + ((size_t)c * ksize * ksize * height_col + h_col) * width_col + w_col;
    for (int i = 0; i < ksize; ++i) {
      for (int j = 0; j < ksize; ++j) {
        const int h = h_offset + i, w = w_offset + j;
        const bool inside = h >= 0 && w >= 0 && h < height && w < width;
        // BUG the right edge wraps to the next row: w < width => w <= width
        *col = inside ? data_im[((size_t)c * height + h) * width + w] : 0.f;
        // BUG the row pitch is the height: + h) * width => + h) * height
        col += height_col * width_col;
      }
    }
  }
}
