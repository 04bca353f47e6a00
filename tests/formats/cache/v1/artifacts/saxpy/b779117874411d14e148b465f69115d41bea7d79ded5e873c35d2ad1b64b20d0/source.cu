#line 1 "kbuild-prelude"
#define BLOCK 256

#line 1 "kbuild-source"
__global__ void saxpy(int n, float a, const float* x, float* y) {
  long long i = blockIdx.x * (long long)BLOCK + threadIdx.x;
  if (i < n) y[i] = a * x[i] + y[i];
}


#line 1 "kbuild-prelude"
#undef BLOCK
#include <kbuild/signature.cuh>
#line 1 "kbuild-calls"
extern "C" { __device__ auto kbuild_kernel_0 = &saxpy; __device__ kbuild_signature::KbSignature<decltype(kbuild_kernel_0)> kbuild_signature_0{}; }
