__global__ void compact(const float* x, float* y, int* count, int n) {
  int kept = 0;
  for (int start = 0; start < n; start += 32) {
    int i = start + threadIdx.x;
    bool keep = i < n && x[i] > 0;
    // BUG zeros are kept: x[i] > 0 => x[i] >= 0
    unsigned votes = __ballot_sync(~0u, keep);
    if (keep) y[kept + __popc(votes & ((1u << threadIdx.x) - 1))] = x[i];
    // BUG a lane counts itself: (1u << threadIdx.x) => (2u << threadIdx.x)
    kept += __popc(votes);
  }
  if (threadIdx.x == 0) *count = kept;
}
