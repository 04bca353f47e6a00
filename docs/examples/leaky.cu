#include <cstdio>

#define THREADS 32
#define ITEMS 1

__global__ void leaky_relu(const float* in, float* out, float slope, int n) {
  for (int item = 0; item < ITEMS; ++item) {
    const int i = (blockIdx.x * ITEMS + item) * THREADS + threadIdx.x;
    if (i < n) out[i] = in[i] > 0 ? in[i] : slope * in[i];
  }
}

int main() {
  const int count = 1 << 24;
  float *x, *y;
  cudaMalloc(&x, count * sizeof(float));
  cudaMalloc(&y, count * sizeof(float));
  const int blocks = (count + THREADS * ITEMS - 1) / (THREADS * ITEMS);
  leaky_relu<<<blocks, THREADS>>>(x, y, 0.1f, count);
  std::puts(cudaGetErrorString(cudaDeviceSynchronize()));
}
