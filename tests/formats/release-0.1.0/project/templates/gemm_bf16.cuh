// The kernels of gemm_bf16. Its template includes this, after naming the tiles and `Sums`.
//
// Blocks stay resident, and work in pairs on neighbouring tiles. In each, one producer thread keeps
// a ring of stages filled by TMA, and two warpgroups of consumers multiply them.
#pragma once

#include <kbuild/hopper.cuh>

using bf16 = __nv_bfloat16;
using Ring = kb::Ring<TileA::stages>;

__device__ __forceinline__ kb::Barrier filled(int stage) { return {Filled()[stage]}; }
__device__ __forceinline__ kb::Barrier emptied(int stage) { return {Emptied()[stage]}; }

// One tile of c, and the part of k that a block sums for it.
struct Work {
  int row, col, split, first_step, end_step;
};

struct Schedule {
  int m, n, k, steps, width;  // a tile is N::block() wide, or half that
  bool along_m;

  __device__ unsigned down() const { return (m - 1) / (M::block() << along_m) + 1; }
  __device__ unsigned across() const { return (n - 1) / (width << !along_m) + 1; }

  // Pairs go along bands of `group` rows, to and fro, so that those at work share what is in L2.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) const {
    const unsigned pairs = down() * across(), all_steps = K::steps(k), rank = blockIdx.x % 2;
    const unsigned count = pairs * ((all_steps - 1) / steps + 1);
    for (unsigned index = blockIdx.x / 2; index < count; index += gridDim.x / 2) {
      const unsigned split = index / pairs, pair = index % pairs;
      const unsigned band = pair / (group * across()), within = pair % (group * across());
      const unsigned height = min(group, down() - band * group);
      const unsigned i = band * group + within % height;
      const unsigned j = band % 2 ? across() - 1 - within / height : within / height;
      visit(Work{int(along_m ? 2 * i + rank : i) * M::block(),
                 int(along_m ? j : 2 * j + rank) * width, int(split), int(split * steps),
                 int(min(all_steps, (split + 1) * steps))});
    }
  }
};

// If the pair has this tile in common, each block loads one half for both.
template <class Tile>
__device__ __forceinline__ void load(const Tile& tile, const kb::TensorMap& map, int row, int col,
                                     int rows, bool is_common, kb::Barrier barrier,
                                     kb::Policy policy) {
  const int half = rows / 2;
  if (is_common) {
    const int own = blockIdx.x % 2 * half;
    kb::multicast_box(&tile(own, 0), map, row + own, col, barrier, policy, 0b11);
  } else {
    kb::load_box(&tile(0, 0), map, row, col, barrier, policy);
    kb::load_box(&tile(half, 0), map, row + half, col, barrier, policy);
  }
}

__device__ __forceinline__ void produce(const Schedule& schedule, const kb::TensorMap& a,
                                        const kb::TensorMap& b) {
  // What only one pair reads should not push the other operand, or the partial sums, out of L2.
  const kb::Policy a_policy(schedule.across() == 1), b_policy(schedule.down() == 1);
  Ring ring;
  schedule.each([&](const Work& work) {
    for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      const kb::Barrier barrier = filled(ring.stage);
      const int depth = step * K::block();
      emptied(ring.stage).wait(ring.parity ^ 1);
      barrier.arrive_expecting((M::block() + schedule.width) * K::block() * sizeof(bf16));
      load(TileB(ring.stage), b, work.col, depth, schedule.width, schedule.along_m, barrier,
           b_policy);
      load(TileA(ring.stage), a, work.row, depth, M::block(), !schedule.along_m, barrier, a_policy);
    }
  });
  // This block must outlast the other's arrivals at its barriers.
  for (int i = 0; i < TileA::stages; ++i, ring.advance()) emptied(ring.stage).wait(ring.parity ^ 1);
}

template <int Width>
__device__ __forceinline__ void multiply(const Work& work, Ring& ring, Sums<Width>& sums,
                                         int warp) {
  // The first two warps of a warpgroup each tell one block of the pair.
  const auto release = [warp](int stage) {
    if (threadIdx.x % 32 == 0 && warp % 4 < 2) emptied(stage).arrive_in_block(warp % 4);
  };
  int previous = 0;
#pragma unroll 1
  for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
    filled(ring.stage).wait(ring.parity);
    sums.begin();
#pragma unroll K::unroll
    for (int depth = 0; depth < K::block(); depth += 16)
      sums.multiply(kb::descriptor(TileA(ring.stage), warp / 4 * 64, depth),
                    kb::descriptor(TileB(ring.stage), 0, depth),
                    depth > 0 || step > work.first_step);
    sums.commit();
    sums.wait_for_all_but_last();
    if (step > work.first_step) release(previous);
    previous = ring.stage;
  }
  sums.wait();
  release(previous);
}

// A tile's bias, spread over a warp. It is loaded before the multiplies, which hide the wait.
template <int Width>
struct Bias {
  __nv_bfloat162 held[Width / 64];

  __device__ Bias(const bf16* bias, int first, int n) {
#pragma unroll
    for (int i = 0; has_bias && i < Width / 64; ++i) {
      const int col = first + 64 * i + threadIdx.x % 32 * 2;
      held[i] = {bias[min(col, n - 1)], bias[min(col + 1, n - 1)]};
    }
  }

  // For this thread's columns j and j + 1.
  __device__ float2 operator()(int j) const {
    if constexpr (!has_bias) return {-0.0f, -0.0f};
    return __bfloat1622float2(__shfl_sync(~0u, held[j / 16], j % 16 * 2 + threadIdx.x % 4));
  }
};

// Each warp sends its 16 rows through shared memory, 64 columns at a time, and TMA stores them
// while it goes on.
template <int Width>
__device__ __forceinline__ void store(const Work& work, const Sums<Width>& sums,
                                      const Bias<Width>& bias, const kb::TensorMap& c, int warp) {
  static_assert(Width % (TileC::cols * TileC::stages) == 0,
                "each tile must start in the first slot");
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int first = 0; first < Width; first += TileC::cols) {
    const TileC slot(first / TileC::cols % TileC::stages);
    if (lane == 0) kb::wait_for_sources<TileC::stages - 1>();
    __syncwarp();
#pragma unroll
    for (int col = 0; col < TileC::cols; col += 16) {
      unsigned pairs[4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int j = (first + col) / 4 + 2 * half;
        const float2 added = bias(j);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const __nv_bfloat162 pair = __floats2bfloat162_rn(activate(sums(i, j) + added.x),
                                                            activate(sums(i, j + 1) + added.y));
          memcpy(&pairs[2 * half + i], &pair, sizeof pair);
        }
      }
      kb::store_matrices(&slot(16 * warp + lane % 16, col + lane / 16 * 8), pairs);
    }
    kb::publish_shared();
    __syncwarp();
    if (lane == 0) kb::store_box(c, work.row + 16 * warp, work.col + first, &slot(16 * warp, 0));
  }
}

__device__ __forceinline__ long long partial_stride(int n) { return (n + 3) / 4 * 4; }

template <int Width>
__device__ __forceinline__ void store_partial(const Work& work, const Sums<Width>& sums,
                                              float* partials, int m, int n) {
  const auto to = kb::window(partials + work.split * partial_stride(n) * m, m, partial_stride(n),
                             work.row, work.col);
#pragma unroll
  for (int i = 0; i < M::thread; ++i) {
    float* row = to.at(M::at(i), N::at(0));
#pragma unroll
    for (int j = 0; j < Width / 4; j += 2)
      if (to.has(M::at(i), N::at(j)))
        __stcg(reinterpret_cast<float2*>(row + N::offset(j)), float2{sums(i, j), sums(i, j + 1)});
  }
}

template <int Width>
__device__ __forceinline__ void consume(const Schedule& schedule, const kb::TensorMap& c,
                                        const bf16* bias, float* partials, bool direct, int warp) {
  Ring ring;
  Sums<Width> sums;
  schedule.each([&](const Work& work) {
    const Bias<Width> added(bias, work.col, schedule.n);
    multiply(work, ring, sums, warp);
    if (direct) {
      store(work, sums, added, c, warp);
    } else {
      asm volatile("griddepcontrol.launch_dependents;");
      store_partial(work, sums, partials, schedule.m, schedule.n);
    }
  });
  if (threadIdx.x % 32 == 0) kb::wait_for_sources<0>();
}

__global__ void __launch_bounds__(consumers + 128, 1) __cluster_dims__(2)
    gemm(const __grid_constant__ kb::TensorMap a, const __grid_constant__ kb::TensorMap b,
         const __grid_constant__ kb::TensorMap c, const bf16* bias, float* partials, int m, int n,
         int k, int steps, int width, bool along_m, bool direct) {
  const Schedule schedule{m, n, k, steps, width, along_m};
  if (threadIdx.x == consumers) {
    kb::prefetch(a), kb::prefetch(b);
    for (int stage = 0; stage < TileA::stages; ++stage)
      filled(stage).init(1), emptied(stage).init(2 * consumers / 128);
    kb::publish_barriers();
  }
  // From a shuffle, so that the compiler knows it to be the same in every lane.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  kb::cluster_arrive();
  kb::cluster_wait();

  if (warp >= consumers / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == consumers) produce(schedule, a, b);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (width == N::block())
      consume<N::block()>(schedule, c, bias, partials, direct, warp);
    else
      consume<N::block() / 2>(schedule, c, bias, partials, direct, warp);
  }
}

// Adds the splits up in order, for four columns a thread, and finishes them.
__global__ void __launch_bounds__(256)
    finish(const float* partials, const bf16* bias, bf16* c, int m, int n, int splits) {
  const long long stride = partial_stride(n), at = 4 * (256ll * blockIdx.x + threadIdx.x);
  const long long row = at / stride;
  const int col = at - row * stride;
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (row >= m) return;
  float total[4] = {};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) {
    const float4 part = __ldcg(reinterpret_cast<const float4*>(partials + split * stride * m + at));
    total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
  }
  kb::RegisterTile<bf16, kb::Axis<kb::Seats<1, 1, 1, 1>, 4, 4, kb::Layout::blocked, 1>> four;
  if (has_bias) four.load(kb::window(bias, n, col));
#pragma unroll
  for (int j = 0; j < 4; ++j) four[j] = activate(has_bias ? total[j] + float(four[j]) : total[j]);
  four.store(kb::window(c + row * n, n, col));
}

// Copies the rows of a and of b to ones that TMA can take, eight elements a thread.
__global__ void __launch_bounds__(256) pad_rows(const bf16* a, bf16* padded_a, int m, const bf16* b,
                                                bf16* padded_b, int n, int k, int padded_k) {
  const long long at = 8 * (256ll * blockIdx.x + threadIdx.x);
  long long row = at / padded_k;
  const int col = at - row * padded_k;
  if (row >= 0ll + m + n) return;
  if (row >= m) a = b, padded_a = padded_b, row -= m;
  kb::RegisterTile<bf16, kb::Axis<kb::Seats<1, 1, 1, 1>, 8, 8, kb::Layout::blocked, 1>> eight;
  eight.load(kb::window(a + row * k, k, col));
  eight.store(kb::window(padded_a + row * padded_k, padded_k, col));
}
