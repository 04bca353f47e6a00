#define BX 16
#define BY 8
#define AT(i, j, k) (((size_t)(k) * ny + (j)) * nx + (i))

// One explicit diffusion step on a periodic box. Each block marches along z with one plane in shared memory.
__global__ void heat_step(const double* __restrict__ u, double* __restrict__ unew, int nx, int ny, int nz, double r)
{
  __shared__ double plane[BY + 2][BX + 2];
  const int tx = threadIdx.x + 1, ty = threadIdx.y + 1;
  const int gi = blockIdx.x * BX + threadIdx.x, gj = blockIdx.y * BY + threadIdx.y;
  const int i = gi % nx, j = gj % ny;

  double below = u[AT(i, j, nz - 1)];
  double centre = u[AT(i, j, 0)];
  for (int k = 0; k < nz; k++) {
    const double above = u[AT(i, j, (k + 1) % nz)];
    // BUG one neighbour is held in single precision: const double above => const float above
    plane[ty][tx] = centre;
    if (tx == 1) plane[ty][0] = u[AT((i + nx - 1) % nx, j, k)];
    // BUG the remainder of minus one is negative: (i + nx - 1) % nx => (i - 1) % nx
    if (tx == BX) plane[ty][BX + 1] = u[AT((i + 1) % nx, j, k)];
    if (ty == 1) plane[0][tx] = u[AT(i, (j + ny - 1) % ny, k)];
    if (ty == BY) plane[BY + 1][tx] = u[AT(i, (j + 1) % ny, k)];
    __syncthreads();

    const double around = plane[ty][tx - 1] + plane[ty][tx + 1] + plane[ty - 1][tx] + plane[ty + 1][tx];
    if (gi < nx && gj < ny) unew[AT(i, j, k)] = centre + r * (around + below + above - 6.0 * centre);
    below = centre;
    centre = above;
    __syncthreads();
    // BUG the next plane overwrites this one too soon: __syncthreads(); => ;
  }
}
