using u64 = unsigned long long;

// This is the finaliser of SplitMix64. It is a bijection, so a changed word changes the sum.
__device__ u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

__global__ void fingerprint(const unsigned char* bytes, u64* hash, long long n) {
  const bool is_aligned = reinterpret_cast<u64>(bytes) % 8 == 0;
  const long long step = 8ll * gridDim.x * blockDim.x;
  u64 sum = 0;
  for (long long at = 8ll * (blockIdx.x * blockDim.x + threadIdx.x); at < n; at += step) {
    u64 word = 0;
    if (is_aligned && at + 8 <= n) {
      word = *reinterpret_cast<const u64*>(bytes + at);
    } else {
      for (int i = 0; i < 8 && at + i < n; ++i) word |= u64{bytes[at + i]} << 8 * i;
    }
    sum += mix(word + mix(at + 1));
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(hash, sum);
}
