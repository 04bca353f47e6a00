__device__ unsigned char to_byte(float v) {
  return (unsigned char)min(max(__float2int_rn(v), 0), 255);
  // BUG the colour is truncated: __float2int_rn(v) => (int)v
}

// Limited-range BT.601 NV12 to packed RGB.
__global__ void nv12_to_rgb(const unsigned char* luma, const unsigned char* chroma, unsigned char* rgb, int height,
                            int width) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= width || y >= height) return;
  const unsigned char* uv = chroma + (y / 2) * width + (x & ~1);
  // BUG odd pixels straddle two chroma pairs: (x & ~1) => x
  const float l = 1.164383f * (luma[y * width + x] - 16);
  // BUG luma below black wraps around: (luma[y * width + x] - 16) => (luma[y * width + x] - 16u)
  const float u = uv[0] - 128.f, v = uv[1] - 128.f;
  unsigned char* out = rgb + 3 * (y * width + x);
  out[0] = to_byte(l + 1.596027f * v);
  out[1] = to_byte(l - 0.391762f * u - 0.812968f * v);
  out[2] = to_byte(l + 2.017232f * u);
}
