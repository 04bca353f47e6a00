__device__ float warp_sum(float v) {
  for (int m = 16; m > 0; m >>= 1) v += __shfl_xor_sync(0xffffffff, v, m);
  return v;
}

// Contrastive loss over cosine similarities, where key i is query i's positive. One warp takes a query.
__global__ void info_nce(const float* queries, const float* keys, float* loss, int batch, int dim, float temperature) {
  const int i = blockIdx.x, lane = threadIdx.x;
  const float* q = queries + (size_t)i * dim;
  float qq = 0.f;
  for (int d = lane; d < dim; d += 32) qq += q[d] * q[d];
  const float q_norm = fmaxf(sqrtf(warp_sum(qq)), 1e-8f);
  // BUG a query of zeros is divided by zero: fmaxf(sqrtf(warp_sum(qq)), 1e-8f) => sqrtf(warp_sum(qq))
  float top = -INFINITY, total = 0.f, positive = 0.f;
  for (int j = 0; j < batch; ++j) {
    const float* k = keys + (size_t)j * dim;
    float qk = 0.f, kk = 0.f;
    for (int d = lane; d < dim; d += 32) qk += q[d] * k[d], kk += k[d] * k[d];
    // BUG the last partial warp of features is dropped: d < dim => d < dim / 32 * 32
    const float k_norm = fmaxf(sqrtf(warp_sum(kk)), 1e-8f);
    const float logit = warp_sum(qk) / (q_norm * k_norm) / temperature;
    if (j == i) positive = logit;
    const float next = fmaxf(top, logit);
    total = total * __expf(top - next) + __expf(logit - next);
    // BUG the running sum is not rescaled: total * __expf(top - next) => total
    top = next;
  }
  if (lane == 0) loss[i] = top + __logf(total) - positive;
}
