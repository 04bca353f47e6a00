#define BLOCK 128
#define TILE (2 * BLOCK)
#define PAD(i) ((i) + ((i) >> 5))

// Work-efficient exclusive scan of each tile.
__global__ void prescan(const unsigned *in, unsigned *out, unsigned *tile_sums, int n)
{
    __shared__ unsigned temp[PAD(TILE)];
    // BUG the array has no room for the padding: PAD(TILE) => TILE
    int thid = threadIdx.x;
    int ai = blockIdx.x * TILE + thid, bi = ai + BLOCK;
    temp[PAD(thid)] = ai < n ? in[ai] : 0;
    temp[PAD(thid + BLOCK)] = bi < n ? in[bi] : 0;

    int offset = 1;
    for (int d = BLOCK; d > 0; d >>= 1) {
        __syncthreads();
        if (thid < d) temp[PAD(offset * (2 * thid + 2) - 1)] += temp[PAD(offset * (2 * thid + 1) - 1)];
        offset *= 2;
    }
    if (thid == 0) {
        tile_sums[blockIdx.x] = temp[PAD(TILE - 1)];
        temp[PAD(TILE - 1)] = 0;
    }
    for (int d = 1; d < TILE; d *= 2) {
        offset >>= 1;
        __syncthreads();
        if (thid < d) {
            int l = PAD(offset * (2 * thid + 1) - 1), r = PAD(offset * (2 * thid + 2) - 1);
            unsigned t = temp[l];
            temp[l] = temp[r];
            temp[r] += t;
        }
    }
    __syncthreads();
    // BUG the results are read before the last step ends: __syncthreads(); => ;
    if (ai < n) out[ai] = temp[PAD(thid)];
    if (bi < n) out[bi] = temp[PAD(thid + BLOCK)];
}

__global__ void add_offsets(unsigned *out, const unsigned *tile_sums, int n)
{
    unsigned before = 0;
    for (int b = 0; b < blockIdx.x; b++) before += tile_sums[b];
    // BUG only the previous tile is added: before += => before =
    int i = blockIdx.x * TILE + threadIdx.x;
    if (i < n) out[i] += before;
}
