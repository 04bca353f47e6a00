// Each test makes an undefined value, and either drops it or uses it. They share one kernel, so
// that it is compiled once. A test is named after the comment on the line of its origin.
#include <cuda_fp16.h>

__device__ float load(const float* p) { float v; asm volatile("ld.f32 %0, [%1];" : "=f"(v) : "l"(p) : "memory"); return v; }
__device__ __noinline__ float2 both(float a, float b) { return {2 * a, b}; }
__device__ __noinline__ float pick(const float* p, int i) { return p[i]; }  // local

// Row r of the result is row r of A, and only `rows` rows of A were written.
__device__ float multiply(__half* a, int rows) {
  const int t = threadIdx.x;
  for (int i = t; i < 16 * rows; i += 32) a[i] = 0;
  __syncwarp();
  unsigned r[4];
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(a + t % 16 * 16 + t / 16 * 8) : "memory");  // matrix
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %8}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(0x3c003c00));
  return d[0];  // This is in row t / 4.
}

// With `live` set to 1, the value is used. With 0, it is not.
__global__ void k(const float* x, float* y, float* work, int test, int live) {
  __shared__ __align__(16) float s[64], other[32];
  __shared__ __align__(16) __half a[256];
  const int t = threadIdx.x;
  float v = x[t];
  s[t] = 0;
  __syncthreads();
  volatile float* unwritten = s + 32;
  if (test == 0) {
    const float u = unwritten[t];  // select
    v = live ? u : v;
  } else if (test == 1) {
    v += __float_as_uint(unwritten[t]) & (live << 7);  // and
  } else if (test == 2) {
    v = x[t + __float_as_int(unwritten[t]) * live];  // address
  } else if (test == 3) {
    if (int(unwritten[t] > 0) & live) __nanosleep(1);  // branch
  } else if (test == 4) {
    v += __shfl_sync(~0u, t == 5 ? unwritten[0] : 0.f, 4 + live);  // shuffle
  } else if (test == 5) {
    if (t < 4) v += __shfl_down_sync(0xf, 0.f, 1) * 1;
    if (t < 4) v = t < 3 + live ? v : x[t];
  } else if (test == 6) {
    other[t] = t ? 0.f : unwritten[0];  // shared
    __syncthreads();
    v += other[1 - live];
  } else if (test == 7) {
    work[32 + t] = load(work + t);
  } else if (test == 8) {
    float own[4];
    own[test - 8] = 0;
    const float u = pick(own, 1), zero = pick(own, 0);
    v += live ? u : zero;
  } else if (test == 9) {
    const float2 pair = both(unwritten[t], 0);  // call
    v += live ? pair.x : pair.y;
  } else if (test == 10) {
    const __half2 sum = __hadd2(__floats2half2_rn(0, unwritten[t]), __floats2half2_rn(0, 0));  // halves
    v += live ? __high2float(sum) : __low2float(sum);
  } else if (test == 11) {
    v += __ballot_sync(~0u, t == 9 && unwritten[0] > 0) >> (10 - live) & 1;  // ballot
  } else if (test == 12) {
    v += multiply(a, 8 - live);
  } else if (test == 13) {  // The write comes first.
    s[t] = 1;
    const float u = load(s + t / 2 * 2);
    v += live ? u : 0;
  } else if (test == 14) {  // The reads come first.
    const float u = load(s + 31);
    s[t] = 1;
    v += live && t == 3 ? u : 0;
  } else if (test == 15) {
    const unsigned to = __cvta_generic_to_shared(other + t);
    if (t) work[t] = 0;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" ::"r"(to), "l"(work + t) : "memory");  // copy
    __syncthreads();
    v += other[1 - live];
  } else if (test == 16) {
    if (live) atomicAdd(work + t, 0);  // atomic
    else atomicExch(work + t, 0);
    v += load(work + t);
  }
  y[t] = v;
}

__global__ void next(const float* work, float* y, int live) {
  const float u = load(work + 32);
  if (live) y[0] = u;
}
