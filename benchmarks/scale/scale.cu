extern "C" __global__ void scale(float* y, const float* x, float a, int n) {
  const int first = blockIdx.x * block_size_x * items + threadIdx.x;
#pragma unroll
  for (int item = 0; item < items; ++item) {
    const int i = first + item * block_size_x;
    if (i < n) y[i] = a * x[i];
  }
}
