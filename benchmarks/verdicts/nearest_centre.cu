__global__ void assign(const double* point, const double* centre, int* nearest, double* distance,
                       int n, int k, int d) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  double best = INFINITY;
  // BUG the start is not far enough: INFINITY => 1e9
  int at = 0;
  for (int c = 0; c < k; ++c) {
    double sum = 0;
    for (int j = 0; j < d; ++j) {
      double step = point[i * d + j] - centre[c * d + j];
      sum += step * step;
    }
    if (sum < best) best = sum, at = c;
  }
  nearest[i] = at;
  distance[i] = sqrt(best);
  // BUG the root is in f32: sqrt( => sqrtf(
}
