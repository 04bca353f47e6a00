// This compatibility header serves users' templates that declare the GEMM's tiles as globals, and
// include it on their last line. A new template should follow sgemm.cu.j2 instead.
#pragma once

#include <kbuild/gemm_simt.cuh>

constexpr int stages = TileA::stages;

namespace kb {

struct SimtGemmGlobals {
  using M = ::M;
  using N = ::N;
  using K = ::K;
  using TileA = ::TileA;
  using TileB = ::TileB;
  using Accumulators = ::Sums;
  static constexpr int threads = ::threads;
  static constexpr int blocks_per_sm = ::resident;
};

template <bool FullTiles>
using SimtGemmOfGlobals = SimtGemm<SimtGemmGlobals, FullTiles>;

}  // namespace kb

template <bool FullTiles>
__global__ void __launch_bounds__(threads, kb::SimtGemmOfGlobals<FullTiles>::blocks_per_sm)
    sgemm(int m, int n, int k, float alpha, const float* __restrict__ a,
          const float* __restrict__ b, float beta, float* __restrict__ c) {
  kb::SimtGemmOfGlobals<FullTiles>::run(m, n, k, alpha, a, b, beta, c);
}
