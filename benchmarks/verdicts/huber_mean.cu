__inline__ __device__ float warpReduceSum(float val) {
    for (int offset = warpSize / 2; offset > 0; offset /= 2)
        val += __shfl_down_sync(0xffffffff, val, offset);
    return val;
}

__global__ void huber_loss_kernel(const float* pred, const float* target, float* loss, int n, float delta) {
    __shared__ float warp_sums[32];
    int idx = blockIdx.x * blockDim.x + threadIdx.x;
    int lane = threadIdx.x % warpSize;
    int wid = threadIdx.x / warpSize;

    float val = 0.0f;
    if (idx < n) {
        float d = fabsf(pred[idx] - target[idx]);
        val = d < delta ? 0.5f * d * d : delta * (d - 0.5f * delta);
        // BUG the linear branch is right only for a delta of one: delta * (d - 0.5f * delta) => d - 0.5f * delta
    }
    val = warpReduceSum(val);
    if (lane == 0) warp_sums[wid] = val;
    __syncthreads();

    if (wid == 0) {
        val = lane < blockDim.x / warpSize ? warp_sums[lane] : 0.0f;
        // BUG slots that no warp wrote are summed: lane < blockDim.x / warpSize ? warp_sums[lane] : 0.0f => warp_sums[lane]
        val = warpReduceSum(val);
        if (lane == 0) atomicAdd(loss, val / n);
        // BUG the mean is over the padded length: val / n => val / (gridDim.x * blockDim.x)
    }
}
