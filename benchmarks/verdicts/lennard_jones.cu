// Lennard-Jones forces and energies in reduced units, in a periodic cube, with a potential shifted to zero at the cutoff.
__global__ void lennard_jones(const double* pos, double* force, double* energy, int n, double box, double cutoff) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  const double cut2 = cutoff * cutoff, cut6 = 1.0 / (cut2 * cut2 * cut2);
  const double shift = 4.0 * cut6 * (cut6 - 1.0);
  double f[3] = {0.0, 0.0, 0.0}, e = 0.0;
  for (int j = 0; j < n; ++j) {
    if (j == i) continue;
    double d[3], r2 = 0.0;
    for (int k = 0; k < 3; ++k) {
      d[k] = pos[3 * i + k] - pos[3 * j + k];
      d[k] -= box * rint(d[k] / box);
      // BUG the nearest image is wrong for negative offsets: rint(d[k] / box) => (int)(d[k] / box + 0.5)
      r2 += d[k] * d[k];
    }
    if (r2 < cut2) {
      const double inv2 = 1.0 / r2, inv6 = inv2 * inv2 * inv2;
      // BUG the inverse powers are in single precision: const double => const float
      const double scale = 48.0 * inv2 * inv6 * (inv6 - 0.5);
      for (int k = 0; k < 3; ++k) f[k] += scale * d[k];
      e += 4.0 * inv6 * (inv6 - 1.0) - shift;
      // BUG the potential is not shifted: - shift =>
    }
  }
  for (int k = 0; k < 3; ++k) force[3 * i + k] = f[k];
  energy[i] = 0.5 * e;
}
