// Inclusive segmented sum of each row. A set flag starts a new segment. One warp walks one row.
__global__ void segmented_scan(const int* __restrict__ values, const unsigned char* __restrict__ heads,
                               long long* __restrict__ sums, int cols) {
  const unsigned FULL = 0xffffffffu;
  const size_t row = (size_t)blockIdx.x * cols;
  const int lane = threadIdx.x;
  long long carry = 0;
  for (int base = 0; base < cols; base += 32) {
    const int i = base + lane;
    long long v = i < cols ? values[row + i] : 0;
    // BUG the partial sums have only 32 bits: long long v => int v
    int flag = i < cols ? heads[row + i] != 0 : 0;
    for (int d = 1; d < 32; d <<= 1) {
      const long long up = __shfl_up_sync(FULL, v, d);
      const int up_flag = __shfl_up_sync(FULL, flag, d);
      if (lane >= d) {
        if (!flag) v += up;
        flag |= up_flag;
        // BUG a lane forgets its own flag: flag |= => flag =
      }
    }
    if (!flag) v += carry;
    if (i < cols) sums[row + i] = v;
    carry = __shfl_sync(FULL, v, 31);
    // BUG the carry accumulates across chunks: carry = => carry +=
  }
}
