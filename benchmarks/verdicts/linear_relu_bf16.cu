#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda;

// y = relu(x @ w^T + bias) for any shape. Four warps share a 32 x 32 tile, staged through shared memory.
__global__ void linear_relu(const __nv_bfloat16* x, const __nv_bfloat16* w, const float* bias, float* y,
                            int M, int N, int K) {
    __shared__ __align__(32) __nv_bfloat16 xs[32][16];
    __shared__ __align__(32) __nv_bfloat16 ws[32][16];
    __shared__ __align__(32) float ys[32][32];
    const int warp = threadIdx.x / 32, wm = warp / 2 * 16, wn = warp % 2 * 16;
    const int m0 = blockIdx.y * 32, n0 = blockIdx.x * 32;
    const __nv_bfloat16 zero = __float2bfloat16(0.0f);

    wmma::fragment<wmma::matrix_a, 16, 16, 16, __nv_bfloat16, wmma::row_major> a_frag;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, __nv_bfloat16, wmma::col_major> b_frag;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> c_frag;
    wmma::fill_fragment(c_frag, 0.0f);

    for (int k0 = 0; k0 < K; k0 += 16) {
        for (int i = threadIdx.x; i < 32 * 16; i += 128) {
            const int r = i / 16, k = k0 + i % 16;
            xs[r][i % 16] = m0 + r < M && k < K ? x[(size_t)(m0 + r) * K + k] : zero;
            ws[r][i % 16] = n0 + r < N && k < K ? w[(size_t)(n0 + r) * K + k] : zero;
        }
        __syncthreads();
        wmma::load_matrix_sync(a_frag, &xs[wm][0], 16);
        wmma::load_matrix_sync(b_frag, &ws[wn][0], 16);
        wmma::mma_sync(c_frag, a_frag, b_frag, c_frag);
        __syncthreads();
        // BUG the next slice overwrites tiles that other warps still load: __syncthreads(); => ;
    }
    wmma::store_matrix_sync(&ys[wm][wn], c_frag, 32, wmma::mem_row_major);
    __syncthreads();
    // BUG the epilogue reads other warps' tiles after only a warp barrier: __syncthreads(); => __syncwarp();

    for (int i = threadIdx.x; i < 32 * 32; i += 128) {
        const int m = m0 + i / 32, n = n0 + i % 32;
        if (m < M && n < N) y[(size_t)m * N + n] = fmaxf(ys[i / 32][i % 32] + bias[n], 0.0f);
        // BUG the bias is indexed within the tile: bias[n] => bias[i % 32]
    }
}
