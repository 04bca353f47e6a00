__device__ float fetch(const float* src, int y, int x, int height, int width) {
  return x >= 0 && x < width && y >= 0 && y < height ? src[y * width + x] : 0.f;
  // BUG the right border wraps into the next row: x < width => x <= width
}

// Rotates about the centre, with bilinear sampling and zeros outside the image.
__global__ void rotate_image(const float* src, float* dst, int height, int width, float degrees) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const float theta = degrees * 0.017453292519943295f;
  const float c = cosf(theta), s = sinf(theta);
  const float cx = (width - 1) * 0.5f, cy = (height - 1) * 0.5f;
  // BUG the centre is found by integer division: (width - 1) * 0.5f => (width - 1) / 2
  const float sx = c * (x - cx) + s * (y - cy) + cx;
  const float sy = -s * (x - cx) + c * (y - cy) + cy;
  const int x0 = (int)floorf(sx), y0 = (int)floorf(sy);
  // BUG negative coordinates round towards zero: (int)floorf(sx) => (int)sx
  const float fx = sx - x0, fy = sy - y0;
  const float top = (1.f - fx) * fetch(src, y0, x0, height, width) + fx * fetch(src, y0, x0 + 1, height, width);
  const float low = (1.f - fx) * fetch(src, y0 + 1, x0, height, width) + fx * fetch(src, y0 + 1, x0 + 1, height, width);
  dst[y * width + x] = (1.f - fy) * top + fy * low;
}
