// Float minimum and maximum through integer atomics.
__device__ __forceinline__ void atomicMaxFloat(float* addr, float value) {
    if (__float_as_int(value) >= 0) atomicMax((int*)addr, __float_as_int(value));
    // BUG negative floats are ordered as integers: __float_as_int(value) >= 0 => true
    else atomicMin((unsigned*)addr, __float_as_uint(value));
}

__device__ __forceinline__ void atomicMinFloat(float* addr, float value) {
    if (__float_as_int(value) >= 0) atomicMin((int*)addr, __float_as_int(value));
    else atomicMax((unsigned*)addr, __float_as_uint(value));
}

__global__ void init_range(float* range) {
    range[0] = INFINITY;
    range[1] = -INFINITY;
}

__global__ void min_max(const float* x, float* range, int n) {
    float lo = INFINITY, hi = -INFINITY;
    // BUG the minimum starts at zero: lo = INFINITY => lo = 0.0f
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
        lo = fminf(lo, x[i]);
        hi = fmaxf(hi, x[i]);
    }
    for (int d = 16; d >= 1; d >>= 1) {
    // BUG the last shuffle step is skipped: d >= 1 => d > 1
        lo = fminf(lo, __shfl_down_sync(~0u, lo, d));
        hi = fmaxf(hi, __shfl_down_sync(~0u, hi, d));
    }
    if ((threadIdx.x & 31) == 0) {
        atomicMinFloat(range, lo);
        atomicMaxFloat(range + 1, hi);
    }
}
