// Each thread packs one word. kbuild/gemm_int4.cuh describes the format.
__global__ void pack_int4(const unsigned char* __restrict__ q, unsigned* __restrict__ b,
                          long long words) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= words) return;
  const unsigned char* first = q + index / 4 * 32 + index % 4 * 2;
  unsigned word = 0;
#pragma unroll
  for (int p = 0; p < 4; ++p) {
#pragma unroll
    for (int e = 0; e < 2; ++e) word |= (first[8 * p + e] & 15u) << 4 * (p + 4 * e);
  }
  b[index] = word;
}
