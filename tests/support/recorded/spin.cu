// Holds its resources for a while, and records each block's SM, start and end.
__global__ void spin(long long nanoseconds, const volatile float* values, long long* records) {
  const auto now = [] {
    long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
  };
  const long long start = now();
  float held[HELD + 1], sum = 0;
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = values[i];
#if STATIC
  __shared__ volatile float tile[STATIC / 4];
  tile[threadIdx.x] = 0;
  sum = tile[threadIdx.x];
#endif
  while (now() - start < nanoseconds) __nanosleep(500);
#pragma unroll
  for (int i = 0; i < HELD; ++i) sum = sum * values[i] + held[i];
  if (threadIdx.x > 0 && sum == 0) return;
  unsigned sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  records += 3 * blockIdx.x;
  records[0] = sm, records[1] = start, records[2] = now();
}
