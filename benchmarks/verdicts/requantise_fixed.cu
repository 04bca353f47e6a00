#include <stdint.h>

// Per-channel requantisation of int32 accumulators with a Q31 multiplier. Halves round up.
__global__ void Requantize(const int32_t* acc, const int32_t* multiplier, const int32_t* shift, int8_t* out,
                           int rows, int channels, int zero_point) {
  const int c = blockIdx.x * blockDim.x + threadIdx.x;
  const int r = blockIdx.y * blockDim.y + threadIdx.y;
  if (r >= rows || c >= channels) return;
  // BUG only the corner is guarded: || => &&
  const size_t i = static_cast<size_t>(r) * channels + c;
  const int total_shift = 31 + shift[c];
  const int64_t half = int64_t{1} << (total_shift - 1);
  // BUG the rounding term is shifted in 32 bits: int64_t{1} => 1
  int64_t v = (static_cast<int64_t>(acc[i]) * multiplier[c] + half) >> total_shift;
  v += zero_point;
  v = v < -128 ? -128 : v;
  v = v > 127 ? 127 : v;
  // BUG a result of exactly 128 wraps: v > 127 => v > 128
  out[i] = static_cast<int8_t>(v);
}
