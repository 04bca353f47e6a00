__global__ void embedding_backward(const float* grad, const int* ids, float* table, int d) {
  float* row = table + (size_t)ids[blockIdx.x] * d;
  for (int c = threadIdx.x; c < d; c += blockDim.x)
    atomicAdd(row + c, grad[(size_t)blockIdx.x * d + c]);
    // BUG the atomic has the block's scope: atomicAdd => atomicAdd_block
    // BUG a repeated id overwrites: atomicAdd => atomicExch
}
