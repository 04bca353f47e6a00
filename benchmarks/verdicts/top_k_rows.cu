struct Candidate {
  float value;
  int index;  // -1 for none
};

// Larger values come first, and the lower index wins a tie.
__device__ __forceinline__ bool before(Candidate a, Candidate b) {
  return a.value > b.value || (a.value == b.value && a.index < b.index);
  // BUG ties are not ordered, so equal values are skipped: || (a.value == b.value && a.index < b.index) =>
}

__device__ __forceinline__ Candidate best_of(Candidate a, Candidate b) {
  return b.index >= 0 && (a.index < 0 || before(b, a)) ? b : a;
}

__global__ void top_k(const float* logits, float* values, int* indices, int vocab, int k) {
  __shared__ Candidate warp_best[2];
  const float* row = logits + (size_t)blockIdx.x * vocab;
  Candidate last{0.f, -1};
  for (int round = 0; round < k; ++round) {
    Candidate best{0.f, -1};
    // BUG the search starts from a zero at index 0: {0.f, -1} => {0.f, 0}
    for (int i = threadIdx.x; i < vocab; i += 64) {
      Candidate c{row[i], i};
      if (round == 0 || before(last, c)) best = best_of(best, c);
    }
    for (int m = 16; m > 0; m >>= 1)
      best = best_of(best, {__shfl_xor_sync(0xffffffff, best.value, m), __shfl_xor_sync(0xffffffff, best.index, m)});
    if (threadIdx.x % 32 == 0) warp_best[threadIdx.x / 32] = best;
    __syncthreads();
    last = best_of(warp_best[0], warp_best[1]);
    __syncthreads();
    // BUG the next round overwrites the winners too soon: __syncthreads(); => ;
    if (threadIdx.x == 0) {
      values[(size_t)blockIdx.x * k + round] = last.value;
      indices[(size_t)blockIdx.x * k + round] = last.index;
    }
  }
}
