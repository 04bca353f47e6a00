#pragma once

typedef float real;

struct Affine {
  float gain, bias;
};

__device__ inline real padded(const real* x, int i, int n) { return i < 0 || i >= n ? 0 : x[i]; }
