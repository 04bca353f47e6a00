#define THREADS 128

// One block for each channel of an NCHW tensor.
__global__ void batch_norm_stats(const float* __restrict__ x, float* mean, float* invstd, float* running_var,
                                 int batch, int channels, int hw, float momentum, float eps)
{
    __shared__ double s_sum[THREADS];
    __shared__ double s_sq[THREADS];
    const int c = blockIdx.x, tid = threadIdx.x;
    const int count = batch * hw;

    double sum = 0.0, sq = 0.0;
    for (int i = tid; i < count; i += THREADS) {
        float v = x[((size_t)(i / hw) * channels + c) * hw + i % hw];
        sum += v;
        sq += (double)v * v;
        // BUG squares are rounded to float, so the variance cancels when the mean is large: (double)v * v => v * v
    }
    s_sum[tid] = sum;
    s_sq[tid] = sq;
    __syncthreads();

    for (int s = THREADS / 2; s > 0; s >>= 1) {
        if (tid < s) {
            s_sum[tid] += s_sum[tid + s];
            s_sq[tid] += s_sq[tid + s];
        }
        __syncthreads();
        // BUG the last warp is assumed to run in lockstep: __syncthreads(); => if (s > 32) __syncthreads();
    }

    if (tid == 0) {
        double m = s_sum[0] / count;
        double var = fmax(s_sq[0] / count - m * m, 0.0);
        mean[c] = (float)m;
        invstd[c] = (float)(1.0 / sqrt(var + eps));
        double unbiased = var * count / (count - 1);
        // BUG the correction is an integer division: var * count / (count - 1) => var * (count / (count - 1))
        running_var[c] = (float)((1.0 - momentum) * running_var[c] + momentum * unbiased);
    }
}
