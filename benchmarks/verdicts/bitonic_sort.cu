__global__ void sort(const float* x, float* y, int cols) {
  __shared__ float keys[256];
  int t = threadIdx.x;
  keys[t] = t < cols ? x[blockIdx.x * cols + t] : INFINITY;
  // BUG the padding is not the greatest value: INFINITY => 1e4f
  __syncthreads();
  for (int size = 2; size <= 256; size *= 2)
    // BUG the last merge is missing: size <= 256 => size < 256
    for (int d = size / 2; d > 0; d /= 2) {
      int other = t ^ d;
      if (other > t && (keys[t] > keys[other]) == ((t & size) == 0)) {
        float held = keys[t];
        keys[t] = keys[other];
        keys[other] = held;
      }
      __syncthreads();
      // BUG short distances get a warp's barrier: __syncthreads(); => if (d >= 32) __syncthreads(); else __syncwarp();
    }
  if (t < cols) y[blockIdx.x * cols + t] = keys[t];
}
