#include <cuda_fp16.h>

#define TS 16

// Batched C = A @ B^T in half, accumulated in float. The next tile is fetched while this one is used.
__global__ void bmm_nt(const half* __restrict__ A, const half* __restrict__ B, half* __restrict__ C, int M, int N, int K) {
    __shared__ half sA[2][TS][TS + 2];
    __shared__ half sB[2][TS][TS + 2];
    const int tx = threadIdx.x, ty = threadIdx.y;
    const int row = blockIdx.y * TS + ty, col = blockIdx.x * TS + tx, b_row = blockIdx.x * TS + ty;
    A += (size_t)blockIdx.z * M * K;
    B += (size_t)blockIdx.z * N * K;
    // BUG the batches of B have the stride of A: N * K => M * K
    C += (size_t)blockIdx.z * M * N;

    auto fetch = [&](int buf, int tile) {
        const int k = tile * TS + tx;
        sA[buf][ty][tx] = (row < M && k < K) ? A[(size_t)row * K + k] : __float2half(0.f);
        sB[buf][ty][tx] = (b_row < N && k < K) ? B[(size_t)b_row * K + k] : __float2half(0.f);
    };

    const int tiles = (K + TS - 1) / TS;
    float acc = 0.f;
    fetch(0, 0);
    __syncthreads();
    for (int t = 0; t < tiles; t++) {
        const int cur = t & 1;
        if (t + 1 < tiles) fetch(cur ^ 1, t + 1);
#pragma unroll
        for (int k = 0; k < TS; k++) acc += __half2float(sA[cur][ty][k]) * __half2float(sB[cur][tx][k]);
        // BUG the sum is kept in half: acc += __half2float(sA[cur][ty][k]) * __half2float(sB[cur][tx][k]) => acc = __half2float(__hfma(sA[cur][ty][k], sB[cur][tx][k], __float2half(acc)))
        __syncthreads();
        // BUG the barrier before the last tile is skipped: __syncthreads(); => if (t + 2 < tiles) __syncthreads();
    }
    if (row < M && col < N) C[(size_t)row * N + col] = __float2half(acc);
}
