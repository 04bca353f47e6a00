__global__ void histogram(const unsigned char* x, unsigned* counts, int n) {
  __shared__ unsigned bins[256];
  for (int b = threadIdx.x; b < 256; b += blockDim.x) bins[b] = 0;
  // BUG half of the bins are not cleared: b < 256 => b < 128
  __syncthreads();
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    atomicAdd(&bins[x[i]], 1);
    // BUG no atomic: atomicAdd(&bins[x[i]], 1) => bins[x[i]]++
    // BUG the bytes are signed: [x[i]] => [(signed char)x[i]]
  __syncthreads();
  for (int b = threadIdx.x; b < 256; b += blockDim.x) atomicAdd(&counts[b], bins[b]);
  // BUG the last bin is dropped: b < 256 => b < 255
}
