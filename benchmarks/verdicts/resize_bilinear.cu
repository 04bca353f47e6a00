// Resizes an interleaved 8-bit RGB image to planar floats in [0, 1], with half-pixel centres.
__global__ void resizeBilinear(const unsigned char* src, float* dst, int srcH, int srcW, int dstH, int dstW)
{
    const int x = blockIdx.x * blockDim.x + threadIdx.x;
    const int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= dstW || y >= dstH)
        return;

    const float fx = fmaxf((x + 0.5f) * srcW / dstW - 0.5f, 0.0f);
    // BUG the scale is an integer division: * srcW / dstW => * (srcW / dstW)
    const float fy = fmaxf((y + 0.5f) * srcH / dstH - 0.5f, 0.0f);
    // BUG the top row extrapolates when enlarging: fmaxf((y + 0.5f) * srcH / dstH - 0.5f, 0.0f) => (y + 0.5f) * srcH / dstH - 0.5f
    const int x0 = min((int)fx, srcW - 1);
    const int y0 = min((int)fy, srcH - 1);
    const int x1 = min(x0 + 1, srcW - 1);
    // BUG the right neighbour is clamped one too far: srcW - 1 => srcW
    const int y1 = min(y0 + 1, srcH - 1);
    const float ax = fx - x0, ay = fy - y0;

    const unsigned char* row0 = src + (size_t)y0 * srcW * 3;
    const unsigned char* row1 = src + (size_t)y1 * srcW * 3;
    for (int c = 0; c < 3; c++)
    {
        const float top = (1.0f - ax) * row0[x0 * 3 + c] + ax * row0[x1 * 3 + c];
        const float bottom = (1.0f - ax) * row1[x0 * 3 + c] + ax * row1[x1 * 3 + c];
        dst[((size_t)c * dstH + y) * dstW + x] = ((1.0f - ay) * top + ay * bottom) / 255.0f;
    }
}
