#define TILE_W 16
#define TILE_H 8

// |Gx| + |Gy|, saturated to a byte. The border is replicated.
__global__ void SobelShared(const unsigned char *in, unsigned char *out, int h, int w)
{
    __shared__ unsigned char tile[TILE_H + 2][TILE_W + 2];
    int tx = threadIdx.x, ty = threadIdx.y;
    int x = blockIdx.x * TILE_W + tx, y = blockIdx.y * TILE_H + ty;

    for (int i = ty * TILE_W + tx; i < (TILE_H + 2) * (TILE_W + 2); i += TILE_W * TILE_H) {
    // BUG threads outside the image do not help to load: i < (TILE_H + 2) * (TILE_W + 2); => i < (TILE_H + 2) * (TILE_W + 2) && x < w && y < h;
        int r = i / (TILE_W + 2), c = i % (TILE_W + 2);
        int gy = min(max((int)blockIdx.y * TILE_H + r - 1, 0), h - 1);
        // BUG the row above the image wraps to the bottom as an unsigned number: (int)blockIdx.y => blockIdx.y
        int gx = min(max((int)blockIdx.x * TILE_W + c - 1, 0), w - 1);
        tile[r][c] = in[(size_t)gy * w + gx];
    }
    __syncthreads();
    if (x >= w || y >= h) return;

    int horz = tile[ty][tx + 2] + 2 * tile[ty + 1][tx + 2] + tile[ty + 2][tx + 2]
             - tile[ty][tx] - 2 * tile[ty + 1][tx] - tile[ty + 2][tx];
    int vert = tile[ty + 2][tx] + 2 * tile[ty + 2][tx + 1] + tile[ty + 2][tx + 2]
             - tile[ty][tx] - 2 * tile[ty][tx + 1] - tile[ty][tx + 2];
    out[(size_t)y * w + x] = min(abs(horz) + abs(vert), 255);
    // BUG strong edges wrap around: min(abs(horz) + abs(vert), 255) => abs(horz) + abs(vert)
}
