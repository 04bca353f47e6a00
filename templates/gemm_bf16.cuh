// This compatibility header serves users' templates that declare the GEMM's tiles as globals, and
// include it on their last line. A new template should follow gemm_bf16.cu.j2 instead.
#pragma once

#include <kbuild/gemm_hopper.cuh>

using bf16 = __nv_bfloat16;

namespace kb {

struct HopperGemmGlobals {
  using M = ::M;
  using N = ::N;
  using K = ::K;
  using TileA = ::TileA;
  using TileB = ::TileB;
  using TileC = ::TileC;
  using FullBarriers = ::Filled;
  using EmptyBarriers = ::Emptied;
  template <int Width>
  using Accumulators = ::Sums<Width>;
  static constexpr int consumer_threads = ::consumers;
  static constexpr int raster_group = ::group;
  static constexpr bool has_bias = ::has_bias;

  __device__ __forceinline__ static float activate(float x) { return ::activate(x); }
};

using HopperGemmOfGlobals = HopperGemm<HopperGemmGlobals>;

}  // namespace kb

__global__ void __launch_bounds__(kb::HopperGemmOfGlobals::threads, 1)
    __cluster_dims__(kb::HopperGemmOfGlobals::cluster_size)
        gemm(const __grid_constant__ kb::TensorMap a, const __grid_constant__ kb::TensorMap b,
             const __grid_constant__ kb::TensorMap c, const bf16* bias, float* partials, int m,
             int n, int k, int steps, int width, bool along_m, bool direct) {
  const kb::HopperGemmOfGlobals::TileScheduler scheduler{m, n, k, steps, width, along_m};
  kb::HopperGemmOfGlobals::run(scheduler, a, b, c, bias, partials, direct);
}

__global__ void __launch_bounds__(kb::HopperGemmOfGlobals::elementwise_threads)
    finish(const float* partials, const bf16* bias, bf16* c, int m, int n, int splits) {
  kb::HopperGemmOfGlobals::finish(partials, bias, c, m, n, splits);
}

__global__ void __launch_bounds__(kb::HopperGemmOfGlobals::elementwise_threads)
    pad_rows(const bf16* a, bf16* padded_a, int m, const bf16* b, bf16* padded_b, int n, int k,
             int padded_k) {
  kb::HopperGemmOfGlobals::pad_rows(a, padded_a, m, b, padded_b, n, k, padded_k);
}
