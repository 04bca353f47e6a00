__global__ void spmv(const int* starts, const int* column, const float* value, const float* x,
                     float* y, int rows) {
  int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  float sum = 0;
  for (int k = starts[row] + lane; k < starts[row + 1]; k += 32) sum += value[k] * __ldg(x + column[k]);
  // BUG a row takes the next one's first entry: k < starts => k <= starts
  // BUG a long row's later entries are skipped: k += 32 => k += blockDim.x
  for (int d = 16; d > 0; d /= 2) sum += __shfl_down_sync(~0u, sum, d);
  if (lane == 0) y[row] = sum;
  // BUG an empty row is not written: lane == 0 => lane == 0 && starts[row] < starts[row + 1]
}
