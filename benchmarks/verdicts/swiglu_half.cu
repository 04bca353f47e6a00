#include <cuda_fp16.h>
__global__ void swiglu(const half* x, half* y, int d) {
  const half* row = x + (size_t)blockIdx.x * 2 * d;
  // BUG the row's stride is halved: * 2 * d => * d
  for (int i = threadIdx.x; i < d; i += blockDim.x) {
    float gate = __half2float(row[i]);
    half silu = __float2half(gate / (1.f + __expf(-gate)));
    // BUG a sigmoid that overflows: gate / (1.f + __expf(-gate)) => gate * __expf(gate) / (1.f + __expf(gate))
    y[(size_t)blockIdx.x * d + i] = __hmul(silu, row[d + i]);
  }
}
