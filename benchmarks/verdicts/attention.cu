__global__ void attention(const float* q, const float* k, const float* v, float* o, int length) {
  __shared__ float ks[32][16], vs[32][16];
  int row = blockIdx.x * 64 + threadIdx.x;
  float query[16], sum[16] = {}, top = -INFINITY, total = 0;
  for (int d = 0; d < 16; ++d) query[d] = row < length ? q[row * 16 + d] * 0.25f : 0.f;
  for (int start = 0; start < min(length, blockIdx.x * 64 + 64); start += 32) {
    __syncthreads();
    // BUG the next keys overwrite these: __syncthreads(); => ;
    for (int i = threadIdx.x; i < 32 * 16; i += 64)
      if (start + i / 16 < length) ks[i / 16][i % 16] = k[start * 16 + i], vs[i / 16][i % 16] = v[start * 16 + i];
    __syncthreads();
    for (int j = 0; j < 32 && start + j <= row && start + j < length; ++j) {
      // BUG a token sees the next: start + j <= row => start + j <= row + 1
      float score = 0;
      for (int d = 0; d < 16; ++d) score += query[d] * ks[j][d];
      float next = fmaxf(top, score), fade = expf(top - next), weight = expf(score - next);
      // BUG no maximum is subtracted: fmaxf(top, score) => 0
      total = total * fade + weight;
      for (int d = 0; d < 16; ++d) sum[d] = sum[d] * fade + weight * vs[j][d];
      top = next;
    }
  }
  if (row < length)
    for (int d = 0; d < 16; ++d) o[row * 16 + d] = sum[d] / total;
}
