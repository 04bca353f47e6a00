// The softmax of rows that arrive a tile at a time, in WGMMA's accumulators.
#pragma once

#include "compute_math.cuh"
#include "warp.cuh"

namespace kb {

__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `Tile` is the WgmmaTile of the scores. Each thread has two rows, which it shares with the other
// three lanes of its quad. A weight is 2^(score * scale - top).
//
// A row's top follows its largest score only once that is `slack` ahead. So after the first few
// tiles, the earlier sums seldom need to be rescaled. No row's result depends on another row.
template <class Tile>
class OnlineSoftmax {
  static constexpr float slack = 8;
  static constexpr int count = Tile::cols / 4;  // of a thread's scores in each row

 public:
  __device__ OnlineSoftmax() : top_{-infinity(), -infinity()}, total_{0, 0} {}

  // Turns scores into weights. It returns whether the warp must multiply its earlier sums, in which
  // case it sets each row's factor.
  __device__ __forceinline__ bool weigh(typename Tile::Sums& scores, float scale,
                                        float (&factors)[2]) {
    float largest[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      largest[i] = scale * fold(scores, i, [](float a, float b) { return fmaxf(a, b); });
    const bool rescales =
        __any_sync(all_lanes, largest[0] > top_[0] + slack || largest[1] > top_[1] + slack);
    if (rescales) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        largest[i] = join_lanes(largest[i], 4, [](float a, float b) { return fmaxf(a, b); });
        const bool rises = largest[i] > top_[i] + slack;
        factors[i] = rises ? quick_exp2(top_[i] - largest[i]) : 1;
        top_[i] = rises ? largest[i] : top_[i];
        total_[i] *= factors[i];
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float shift = top_[i] == -infinity() ? 0 : top_[i];
#pragma unroll
      for (int j = 0; j < count; ++j) {
        float& score = scores[Tile::index(0, i, j)];
        score = quick_exp2(fmaf(score, scale, -shift));
      }
      total_[i] += fold(scores, i, [](float a, float b) { return a + b; });
    }
    return rescales;
  }

  struct Result {
    float factor;  // which makes the weights' sum 1. It is 0 if no score was above -inf.
    float log_sum_exp;
  };

  __device__ __forceinline__ Result result(int i) const {
    constexpr float ln_2 = 0.6931471806f;
    const float total = join_lanes(total_[i], 4, [](float a, float b) { return a + b; });
    return {total == 0 ? 0 : quick_divide(1, total), (top_[i] + __log2f(total)) * ln_2};
  }

 private:
  // Two chains for each row hide the instructions' latency.
  template <class Join>
  __device__ __forceinline__ static float fold(const typename Tile::Sums& scores, int i,
                                               Join join) {
    float chains[2] = {scores[Tile::index(0, i, 0)], scores[Tile::index(0, i, 1)]};
#pragma unroll
    for (int j = 2; j < count; ++j)
      chains[j % 2] = join(chains[j % 2], scores[Tile::index(0, i, j)]);
    return join(chains[0], chains[1]);
  }

  float top_[2];
  float total_[2];  // of this thread's own weights
};

}  // namespace kb
