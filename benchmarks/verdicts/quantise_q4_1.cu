#include <cuda_fp16.h>

#define QK 32

// Asymmetric 4-bit blocks. Byte j holds element j in its low nibble and element j + 16 in its high one.
__global__ void quantize_q4_1(const float * x, unsigned char * qs, half * scale, half * offset, const int nblocks) {
    const int ib = blockDim.x*blockIdx.x + threadIdx.x;
    if (ib >= nblocks) {
        return;
    }
    const float * xi = x + (size_t) ib*QK;

    float vmin =  INFINITY;
    float vmax = -INFINITY;
    // BUG the maximum starts at the smallest positive float: -INFINITY => 1.17549435e-38f
    for (int j = 0; j < QK; ++j) {
        vmin = fminf(vmin, xi[j]);
        vmax = fmaxf(vmax, xi[j]);
    }

    const float d = (vmax - vmin) / 15.0f;
    scale[ib]  = __float2half(d);
    offset[ib] = __float2half(vmin);

    for (int j = 0; j < QK/2; ++j) {
        const float x0 = d != 0.0f ? (xi[j]        - vmin) / d : 0.0f;
        const float x1 = d != 0.0f ? (xi[j + QK/2] - vmin) / d : 0.0f;
        const int q0 = min(15, (int) roundf(x0));
        // BUG the low nibble is truncated: roundf(x0) => x0
        const int q1 = min(15, (int) roundf(x1));
        qs[(size_t) ib*(QK/2) + j] = q0 | (q1 << 4);
        // BUG the nibbles are swapped: q0 | (q1 << 4) => q1 | (q0 << 4)
    }
}
