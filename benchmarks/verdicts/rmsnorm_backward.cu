// One warp for each row, four rows in a block. rstd is saved by the forward pass.
__global__ void rmsnorm_backward(const float* dout, const float* inp, const float* weight, const float* rstd,
                                 float* dinp, float* dweight, int N, int C) {
    int lane = threadIdx.x & 31;
    int row = blockIdx.x * (blockDim.x >> 5) + (threadIdx.x >> 5);
    if (row >= N) return;
    // BUG a warp past the last row runs: row >= N => row > N

    const float* dout_r = dout + (size_t)row * C;
    const float* inp_r = inp + (size_t)row * C;
    float r = rstd[row];

    float dot = 0.0f;
    for (int i = lane; i < C; i += 32) dot += dout_r[i] * weight[i] * inp_r[i] * r;
    for (int offset = 16; offset > 0; offset /= 2) {
        dot += __shfl_xor_sync(0xffffffffu, dot, offset);
        // BUG only lane 0 gets the whole sum: __shfl_xor_sync => __shfl_down_sync
    }
    dot /= C;

    for (int i = lane; i < C; i += 32) {
        float norm = inp_r[i] * r;
        dinp[(size_t)row * C + i] = r * (dout_r[i] * weight[i] - norm * dot);
        atomicAdd(&dweight[i], dout_r[i] * norm);
        // BUG rows race on the weight gradient: atomicAdd(&dweight[i], dout_r[i] * norm) => dweight[i] += dout_r[i] * norm
    }
}
