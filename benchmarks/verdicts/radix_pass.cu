// One stable pass of a least-significant-digit radix sort, on four bits.
constexpr int RADIX = 16;
constexpr int THREADS = 128;
constexpr int WARPS = THREADS / 32;

__global__ void count_digits(const unsigned* keys, int* counts, int n, int shift) {
  __shared__ int hist[RADIX];
  if (threadIdx.x < RADIX) hist[threadIdx.x] = 0;
  __syncthreads();
  int i = blockIdx.x * THREADS + threadIdx.x;
  if (i < n) atomicAdd(&hist[(keys[i] >> shift) & (RADIX - 1)], 1);
  __syncthreads();
  if (threadIdx.x < RADIX) counts[threadIdx.x * gridDim.x + blockIdx.x] = hist[threadIdx.x];
  // BUG the counts are stored block first: threadIdx.x * gridDim.x + blockIdx.x => blockIdx.x * RADIX + threadIdx.x
}

__global__ void scan_counts(int* counts, int total) {
  int running = 0;
  for (int i = 0; i < total; ++i) {
    int c = counts[i];
    counts[i] = running;
    running += c;
  }
}

__global__ void scatter_keys(const unsigned* keys, unsigned* sorted, const int* starts, int n, int shift) {
  __shared__ int warp_count[WARPS][RADIX];
  int lane = threadIdx.x & 31, warp = threadIdx.x >> 5;
  if (lane < RADIX) warp_count[warp][lane] = 0;
  __syncwarp();
  // BUG a clear may land after another lane's count: __syncwarp(); => ;
  int i = blockIdx.x * THREADS + threadIdx.x;
  unsigned key = i < n ? keys[i] : 0;
  int digit = i < n ? (key >> shift) & (RADIX - 1) : RADIX;
  unsigned peers = __match_any_sync(0xffffffff, digit);
  int rank = __popc(peers & ((1u << lane) - 1));
  // BUG equal digits of a warp are reversed, so the sort is not stable: peers & ((1u << lane) - 1) => peers >> lane >> 1
  if (i < n && rank == 0) warp_count[warp][digit] = __popc(peers);
  __syncthreads();
  if (i >= n) return;
  for (int w = 0; w < warp; ++w) rank += warp_count[w][digit];
  sorted[starts[digit * gridDim.x + blockIdx.x] + rank] = key;
}
