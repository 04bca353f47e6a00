__global__ void scan(const float* x, float* y, int cols) {
  __shared__ float buffer[2][128];
  x += (size_t)blockIdx.x * cols, y += (size_t)blockIdx.x * cols;
  int t = threadIdx.x;
  float carry = 0;
  for (int start = 0; start < cols; start += 128) {
    int side = 0;
    buffer[0][t] = start + t < cols ? x[start + t] : 0.f;
    __syncthreads();
    for (int d = 1; d < 128; d *= 2) {
      buffer[1 - side][t] = buffer[side][t] + (t >= d ? buffer[side][t - d] : 0.f);
      // BUG a thread at the distance is left out: t >= d => t > d
      side = 1 - side;
      __syncthreads();
      // BUG no barrier between the steps: __syncthreads(); => ;
    }
    if (start + t < cols) y[start + t] = carry + buffer[side][t];
    carry += buffer[side][127];
    // BUG the carry holds only the last chunk: carry += => carry =
  }
}
