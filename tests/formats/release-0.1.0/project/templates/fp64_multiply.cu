__global__ void fp64_multiply(const double* x, double factor, unsigned iterations, double* y,
                              long long n) {
  const long long i = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= n) return;
  double value = x[i];
  for (unsigned left = iterations; left > 0; --left) value *= factor;
  y[i] = value;
}
