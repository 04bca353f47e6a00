// A program as people keep one: kernels, their launches and a main.
#include <cassert>
#include <cstdio>
#include <vector>

#include <cuda_runtime.h>

#include "helpers.cuh"

#define BLOCK 128  // threads
#define SPAN (BLOCK + 2 * RADIUS)
#ifndef RADIUS
#define RADIUS 2
#endif
#define REPEATS 10

__constant__ float taps[2 * RADIUS + 1];
static __constant__ Affine output;

static __global__ void smooth(const real* __restrict__ in, real* out, int n) {
  __shared__ real window[SPAN];
  const int start = blockIdx.x * BLOCK;
  for (int j = threadIdx.x; j < SPAN; j += BLOCK) window[j] = padded(in, start + j - RADIUS, n);
  __syncthreads();
  real sum = 0;
  for (int j = 0; j <= 2 * RADIUS; ++j) sum += taps[j] * window[threadIdx.x + j];
  if (start + threadIdx.x < n) out[start + threadIdx.x] = output.gain * sum + output.bias;
}

__global__ void twice(const float4* x, float4* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float4 v = x[i];
  y[i] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}

void run_twice(const float4* x, float4* y, int count) {
  assert(count % 64 == 0);
  twice<<<count / 64, 64>>>(x, y, count);
}

int main() {
  const int size = 1 << 20;
  std::vector<real> host(size, 1.f);
  real *a, *b;
  cudaMalloc(&a, size * sizeof(real));
  cudaMalloc(&b, size * sizeof(real));
  const int blocks = (size + BLOCK - 1) / BLOCK;
  for (int i = 0; i < REPEATS; ++i) smooth<<<blocks, BLOCK>>>(a, b, size);
  std::printf("%d\n", (int)cudaDeviceSynchronize());
}
