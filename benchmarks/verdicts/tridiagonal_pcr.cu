#define MAX_N 128

/* Parallel cyclic reduction, one block for each diagonally dominant system.
   The first entry of lower and the last of upper are ignored. */
__global__ void pcr_solve(const double *lower, const double *diag, const double *upper, const double *rhs,
                          double *x, int n)
{
    __shared__ double a[MAX_N], b[MAX_N], c[MAX_N], d[MAX_N];
    const int i = threadIdx.x;
    const size_t g = (size_t)blockIdx.x * n + i;

    a[i] = i > 0 ? lower[g] : 0.0;
    b[i] = diag[g];
    c[i] = i < n - 1 ? upper[g] : 0.0;
    d[i] = rhs[g];
    __syncthreads();

    for (int s = 1; s < n; s *= 2) {
    // BUG the last step is skipped when n is not a power of two: s < n => s <= n / 2
        double an = 0.0, bn = b[i], cn = 0.0, dn = d[i];
        if (i - s >= 0) {
        // BUG the first equation is never eliminated: i - s >= 0 => i - s > 0
            const double k1 = a[i] / b[i - s];
            an = -k1 * a[i - s];
            bn -= k1 * c[i - s];
            dn -= k1 * d[i - s];
        }
        if (i + s < n) {
            const double k2 = c[i] / b[i + s];
            cn = -k2 * c[i + s];
            bn -= k2 * a[i + s];
            dn -= k2 * d[i + s];
        }
        __syncthreads();
        // BUG equations are replaced while neighbours read them: __syncthreads(); => ;
        a[i] = an; b[i] = bn; c[i] = cn; d[i] = dn;
        __syncthreads();
    }
    x[g] = d[i] / b[i];
}
