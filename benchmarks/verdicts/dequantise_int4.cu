#include <cuda_fp16.h>
__global__ void dequantise(const unsigned char* packed, const half* scale, half* y, int groups) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, group = i / 16;
  if (group >= groups) return;
  int byte = packed[i];
  // BUG the byte is signed: = packed[i] => = (signed char)packed[i]
  y[group * 32 + i % 16] = __int2half_rn((byte & 15) - 8) * scale[group];
  // BUG the zero point is 7: - 8 => - 7
  y[group * 32 + i % 16 + 16] = __int2half_rn((byte >> 4) - 8) * scale[group];
}
