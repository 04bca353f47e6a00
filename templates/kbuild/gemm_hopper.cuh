// A persistent, warp-specialised bf16 GEMM for sm_90a: c = activate(a @ b.T + bias).
//
// Blocks work in clusters of two, on neighbouring tiles of c. In each block, one producer thread
// fills a circular buffer of stages by TMA, and the consumer warpgroups multiply them with WGMMA.
// Each stage has a full barrier, on which consumers wait, and an empty one for the producer.
//
// gemm_bf16.cu.j2 shows a `Traits` type, and the kernels that call this code. `Traits` has:
//
//   M, N, K                      the tiling's axes; M and N follow WGMMA's accumulator layout
//   TileA, TileB                 the shared tiles of the pipeline, swizzled and k-major
//   TileC                        the shared tile through which the epilogue stages c
//   FullBarriers, EmptyBarriers  shared tiles with one 64-bit word for each stage
//   consumer_threads             the number of threads that multiply
//   raster_group                 the height of a band of the raster order, in clusters' tiles
//   has_bias, activate(x)        the epilogue
//   Accumulators<Width>          a thread's share of a warpgroup's 64 x Width sums, which has:
//     operator()(i, j)             the sum in the thread's row i and column j
//     begin(), commit()            wgmma.fence and wgmma.commit_group
//     multiply(a, b, adds)         one wgmma of two descriptors, which overwrites unless `adds`
//     wait_for_all_but_last()      wgmma.wait_group 1
//     wait()                       wgmma.wait_group 0
#pragma once

#include <cuda_bf16.h>

#include <kbuild/hopper.cuh>
#include <kbuild/tile.cuh>
#include <kbuild/warp.cuh>

namespace kb {

template <class Traits>
class HopperGemm {
  using bf16 = __nv_bfloat16;
  using M = typename Traits::M;
  using N = typename Traits::N;
  using K = typename Traits::K;
  using TileA = typename Traits::TileA;
  using TileB = typename Traits::TileB;
  using TileC = typename Traits::TileC;
  using Pipeline = PipelineState<TileA::stages>;
  template <int Width>
  using Accumulators = typename Traits::template Accumulators<Width>;

  static constexpr int warpgroup_threads = 128;
  static constexpr int warpgroup_warps = 4;
  static constexpr int consumer_threads = Traits::consumer_threads;
  static constexpr int producer_thread = consumer_threads;  // the first of the last warpgroup

  // One wgmma covers 64 rows, 16 for each warp, and 16 elements of k.
  static constexpr int wgmma_m = 64;
  static constexpr int wgmma_k = 16;
  static constexpr int warp_rows = wgmma_m / warpgroup_warps;

  // The producer gives up registers so that two consumer warpgroups can hold their accumulators:
  // 128 * (40 + 2 * 232) just fits in an SM's 65,536.
  static constexpr int producer_registers = 40;
  static constexpr int consumer_registers = 232;

  // A thread of `finish` takes one float4 of sums, and one of `pad_rows` copies 16 bytes.
  static constexpr int finish_vector = 4;
  static constexpr int pad_vector = 8;

 public:
  static constexpr int cluster_size = 2;
  static constexpr int threads = consumer_threads + warpgroup_threads;  // in a block of `run`
  static constexpr int elementwise_threads = 256;  // in a block of `finish` or `pad_rows`

  // A Work is one tile of c, with the range of k steps that a block sums for it.
  struct Work {
    int row, col;
    int split;
    int first_step, end_step;
  };

  // The scheduler hands out the tiles of c, and the splits of k, to the persistent clusters.
  struct TileScheduler {
    int m, n, k;
    int steps_per_split;
    int width;     // of a tile: N::block(), or half of that
    bool along_m;  // whether a cluster's two tiles are neighbours along m, or else along n

    // These count clusters' tiles, each of which is two blocks' tiles.
    __device__ unsigned cluster_rows() const { return (m - 1) / (M::block() << along_m) + 1; }
    __device__ unsigned cluster_cols() const { return (n - 1) / (width << !along_m) + 1; }

    // Calls `visit` with each Work of this block. The raster order is serpentine, in bands of
    // `raster_group` rows, so that the clusters that run at one time share operands in L2.
    template <class Visit>
    __device__ __forceinline__ void for_each_work(Visit visit) const {
      constexpr int group = Traits::raster_group;
      const unsigned tiles = cluster_rows() * cluster_cols();
      const unsigned all_steps = K::steps(k);
      const unsigned rank = blockIdx.x % cluster_size;
      const unsigned splits = (all_steps - 1) / steps_per_split + 1;
      const unsigned count = tiles * splits;
      for (unsigned index = blockIdx.x / cluster_size; index < count;
           index += gridDim.x / cluster_size) {
        const unsigned split = index / tiles;
        const unsigned tile = index % tiles;
        const unsigned band = tile / (group * cluster_cols());
        const unsigned in_band = tile % (group * cluster_cols());
        const unsigned band_height = min(group, cluster_rows() - band * group);
        const unsigned i = band * group + in_band % band_height;
        const unsigned j =
            band % 2 ? cluster_cols() - 1 - in_band / band_height : in_band / band_height;
        Work work;
        work.row = int(along_m ? cluster_size * i + rank : i) * M::block();
        work.col = int(along_m ? j : cluster_size * j + rank) * width;
        work.split = split;
        work.first_step = split * steps_per_split;
        work.end_step = min(all_steps, (split + 1) * steps_per_split);
        visit(work);
      }
    }
  };

  // This is the main kernel. If `direct`, its epilogue writes c. Otherwise it writes f32 sums to
  // `partials`, and `finish` must follow.
  __device__ __forceinline__ static void run(const TileScheduler& scheduler, const TensorMap& a,
                                             const TensorMap& b, const TensorMap& c,
                                             const bf16* bias, float* partials, bool direct) {
    if (threadIdx.x == producer_thread) {
      prefetch_tensor_map(a);
      prefetch_tensor_map(b);
      for (int stage = 0; stage < TileA::stages; ++stage) {
        full_barrier(stage).init(1);
        // Multicasts fill a stage in both blocks, so every consumer warpgroup must release it.
        empty_barrier(stage).init(cluster_size * consumer_threads / warpgroup_threads);
      }
      fence_barrier_init();
    }
    // The shuffle tells the compiler that `warp` is the same in every lane.
    const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    cluster_arrive_relaxed();
    cluster_wait();

    if (warp >= consumer_threads / 32) {
      warpgroup_release_registers<producer_registers>();
      if (threadIdx.x == producer_thread) produce(scheduler, a, b);
    } else {
      warpgroup_acquire_registers<consumer_registers>();
      if (scheduler.width == N::block())
        consume<N::block()>(scheduler, c, bias, partials, direct, warp);
      else
        consume<N::block() / 2>(scheduler, c, bias, partials, direct, warp);
    }
  }

  // This kernel adds up the splits' partial sums in order, and applies the epilogue.
  __device__ __forceinline__ static void finish(const float* partials, const bf16* bias, bf16* c,
                                                int m, int n, int splits) {
    const long long stride = partials_stride(n);
    const long long at = finish_vector * elementwise_thread();
    const long long row = at / stride;
    const int col = at - row * stride;
    wait_for_previous_grid();
    if (row >= m) return;
    float total[finish_vector] = {};
#pragma unroll 8
    for (int split = 0; split < splits; ++split) {
      const float4 part =
          __ldcg(reinterpret_cast<const float4*>(partials + split * stride * m + at));
      total[0] += part.x;
      total[1] += part.y;
      total[2] += part.z;
      total[3] += part.w;
    }
    RegisterVector<bf16, finish_vector> values;  // holds the bias, and then the results
    if (Traits::has_bias) values.load(window(bias, n, col));
#pragma unroll
    for (int j = 0; j < finish_vector; ++j)
      values[j] = Traits::activate(Traits::has_bias ? total[j] + float(values[j]) : total[j]);
    values.store(window(c + row * n, n, col));
  }

  // This kernel copies the rows of a, and then those of b, to zero-padded rows that are aligned as
  // TMA needs.
  __device__ __forceinline__ static void pad_rows(const bf16* a, bf16* padded_a, int m,
                                                  const bf16* b, bf16* padded_b, int n, int k,
                                                  int padded_k) {
    const long long at = pad_vector * elementwise_thread();
    long long row = at / padded_k;
    const int col = at - row * padded_k;
    if (row >= static_cast<long long>(m) + n) return;
    const bf16* from = a;
    bf16* to = padded_a;
    if (row >= m) {
      from = b;
      to = padded_b;
      row -= m;
    }
    RegisterVector<bf16, pad_vector> values;
    values.load(window(from + row * k, k, col));
    values.store(window(to + row * padded_k, padded_k, col));
  }

 private:
  __device__ __forceinline__ static MBarrier full_barrier(int stage) {
    return {typename Traits::FullBarriers()[stage]};
  }
  __device__ __forceinline__ static MBarrier empty_barrier(int stage) {
    return {typename Traits::EmptyBarriers()[stage]};
  }

  __device__ __forceinline__ static long long elementwise_thread() {
    return static_cast<long long>(elementwise_threads) * blockIdx.x + threadIdx.x;
  }

  // The rows of `partials` are padded to whole vectors.
  __device__ __forceinline__ static long long partials_stride(int n) {
    return (n + finish_vector - 1) / finish_vector * finish_vector;
  }

  // ---- The producer

  // Starts to load one stage of an operand, as two boxes. If both blocks of the cluster need the
  // same tile, each loads one box and multicasts it.
  template <class Tile>
  __device__ __forceinline__ static void load_operand(const Tile& tile, const TensorMap& map,
                                                      int row, int col, int rows, bool multicast,
                                                      MBarrier barrier, CachePolicy policy) {
    constexpr unsigned short both_blocks = 0b11;
    const int half = rows / 2;
    if (multicast) {
      const int first = blockIdx.x % cluster_size * half;
      tma_load_multicast(&tile(first, 0), map, row + first, col, barrier, policy, both_blocks);
    } else {
      tma_load(&tile(0, 0), map, row, col, barrier, policy);
      tma_load(&tile(half, 0), map, row + half, col, barrier, policy);
    }
  }

  __device__ __forceinline__ static void produce(const TileScheduler& scheduler, const TensorMap& a,
                                                 const TensorMap& b) {
    // An operand that only one cluster reads should not push the other operand, or the partial
    // sums, out of L2.
    const CachePolicy a_policy(scheduler.cluster_cols() == 1);
    const CachePolicy b_policy(scheduler.cluster_rows() == 1);
    Pipeline pipeline;
    scheduler.for_each_work([&](const Work& work) {
      for (int step = work.first_step; step < work.end_step; ++step) {
        const MBarrier full = full_barrier(pipeline.stage);
        const int k_start = step * K::block();
        empty_barrier(pipeline.stage).wait(pipeline.parity ^ 1);
        full.arrive_expect_tx((M::block() + scheduler.width) * K::block() * sizeof(bf16));
        load_operand(TileB(pipeline.stage), b, work.col, k_start, scheduler.width,
                     scheduler.along_m, full, b_policy);
        load_operand(TileA(pipeline.stage), a, work.row, k_start, M::block(), !scheduler.along_m,
                     full, a_policy);
        pipeline.advance();
      }
    });
    // This block must not exit while the other can still arrive at its barriers.
    for (int i = 0; i < TileA::stages; ++i) {
      empty_barrier(pipeline.stage).wait(pipeline.parity ^ 1);
      pipeline.advance();
    }
  }

  // ---- The consumers

  // One group of wgmmas stays in flight, so each stage is released a step after its own.
  template <int Width>
  __device__ __forceinline__ static void mainloop(const Work& work, Pipeline& pipeline,
                                                  Accumulators<Width>& sums, int warp) {
    // In each warpgroup, warp r arrives at the empty barrier of the cluster's block r.
    const auto release = [warp](int stage) {
      if (threadIdx.x % 32 == 0 && warp % warpgroup_warps < cluster_size)
        empty_barrier(stage).arrive_remote(warp % warpgroup_warps);
    };
    int previous_stage = 0;
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step) {
      full_barrier(pipeline.stage).wait(pipeline.parity);
      sums.begin();
#pragma unroll K::unroll
      for (int k = 0; k < K::block(); k += wgmma_k)
        sums.multiply(wgmma_descriptor(TileA(pipeline.stage), warp / warpgroup_warps * wgmma_m, k),
                      wgmma_descriptor(TileB(pipeline.stage), 0, k),
                      k > 0 || step > work.first_step);
      sums.commit();
      sums.wait_for_all_but_last();
      if (step > work.first_step) release(previous_stage);
      previous_stage = pipeline.stage;
      pipeline.advance();
    }
    sums.wait();
    release(previous_stage);
  }

  // A warp holds a tile's bias in these, with two of every 64 columns in each lane. They are loaded
  // before the mainloop, which hides the latency.
  template <int Width>
  struct BiasFragment {
    static constexpr int warp_cols = 64;
    __nv_bfloat162 pairs[Width / warp_cols];

    __device__ BiasFragment(const bf16* bias, int first_col, int n) {
      if constexpr (Traits::has_bias) {
#pragma unroll
        for (int i = 0; i < Width / warp_cols; ++i) {
          const int col = first_col + warp_cols * i + threadIdx.x % 32 * 2;
          pairs[i] = {bias[min(col, n - 1)], bias[min(col + 1, n - 1)]};
        }
      }
    }

    // Returns the bias of this thread's accumulator columns j and j + 1. Four lanes share each row
    // of the accumulators, so a thread has 16 of every 64 columns.
    __device__ float2 operator()(int j) const {
      if constexpr (!Traits::has_bias) return {-0.0f, -0.0f};  // adding -0 changes no value
      const int owner = j % 16 * 2 + threadIdx.x % 4;
      return __bfloat1622float2(__shfl_sync(all_lanes, pairs[j / 16], owner));
    }
  };

  // Each warp stages its rows in shared memory, TileC::cols columns at a time. TMA stores one stage
  // while the warp fills the next.
  template <int Width>
  __device__ __forceinline__ static void epilogue(const Work& work, const Accumulators<Width>& sums,
                                                  const BiasFragment<Width>& bias,
                                                  const TensorMap& c, int warp) {
    static_assert(Width % (TileC::cols * TileC::stages) == 0,
                  "each tile must start in the first stage of TileC");
    constexpr int stmatrix_cols = 16;  // one stmatrix stores 2 x 2 matrices of 8 x 8
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < Width; first += TileC::cols) {
      const TileC staging(first / TileC::cols % TileC::stages);
      if (lane == 0) tma_store_wait_read<TileC::stages - 1>();
      __syncwarp();
#pragma unroll
      for (int col = 0; col < TileC::cols; col += stmatrix_cols) {
        unsigned pairs[4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int j = (first + col) / 4 + 2 * half;  // a thread has a quarter of the columns
          const float2 added = bias(j);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const __nv_bfloat162 pair = __floats2bfloat162_rn(
                Traits::activate(sums(i, j) + added.x), Traits::activate(sums(i, j + 1) + added.y));
            memcpy(&pairs[2 * half + i], &pair, sizeof pair);
          }
        }
        stmatrix_x4(&staging(warp_rows * warp + lane % warp_rows, col + lane / warp_rows * 8),
                    pairs);
      }
      fence_proxy_async();
      __syncwarp();
      if (lane == 0)
        tma_store(c, work.row + warp_rows * warp, work.col + first, &staging(warp_rows * warp, 0));
    }
  }

  template <int Width>
  __device__ __forceinline__ static void store_partials(const Work& work,
                                                        const Accumulators<Width>& sums,
                                                        float* partials, int m, int n) {
    const auto to = window(partials + work.split * partials_stride(n) * m, m, partials_stride(n),
                           work.row, work.col);
#pragma unroll
    for (int i = 0; i < M::thread; ++i) {
      float* row = to.at(M::at(i), N::at(0));
#pragma unroll
      for (int j = 0; j < Width / 4; j += 2)  // a thread has a quarter of the columns, in pairs
        if (to.has(M::at(i), N::at(j)))
          __stcg(reinterpret_cast<float2*>(row + N::offset(j)), float2{sums(i, j), sums(i, j + 1)});
    }
  }

  template <int Width>
  __device__ __forceinline__ static void consume(const TileScheduler& scheduler, const TensorMap& c,
                                                 const bf16* bias, float* partials, bool direct,
                                                 int warp) {
    Pipeline pipeline;
    Accumulators<Width> sums;
    scheduler.for_each_work([&](const Work& work) {
      const BiasFragment<Width> tile_bias(bias, work.col, scheduler.n);
      mainloop<Width>(work, pipeline, sums, warp);
      if (direct) {
        epilogue<Width>(work, sums, tile_bias, c, warp);
      } else {
        launch_dependent_grids();
        store_partials<Width>(work, sums, partials, scheduler.m, scheduler.n);
      }
    });
    // The block's shared memory must outlive the stores that read it.
    if (threadIdx.x % 32 == 0) tma_store_wait_read<0>();
  }
};

}  // namespace kb
