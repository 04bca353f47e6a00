// A persistent, warp-specialised product for sm_90a, with a mainloop and an epilogue of your
// choice.
//
// In each block, a producer warp fills a pipeline by TMA, and the consumer warpgroups multiply its
// stages with WGMMA. A cluster's blocks may take neighbouring tiles, and multicast the operands
// that those share. Or they may all take one tile, and split its k.
//
// kbuild/gemm_wgmma.j2 writes a `Traits` type from a recipe, and the kernels. `Traits` has:
//
//   Tile                a WgmmaTile
//   A, B                the two TmaOperands
//   Pipeline, Store     a Pipeline and a TileStore
//   Element             the type of c
//   Received            a shared tile with an mbarrier for each consumer warp
//   batched             whether the tensor maps have a batch axis
//   cluster_m           how many of a multicasting cluster's tiles lie along m
//   raster_group        the height of a band of the raster order
//   producer_threads    32, or a warpgroup that passes its registers on to the consumers
//   activate(x)         what each sum goes through last
//
// `Mainloop` has the members of PlainMainloop, below, and `Epilogue` those of BiasEpilogue.
#pragma once

#include "epilogue.cuh"
#include "overlap.cuh"
#include "pipeline.cuh"
#include "scheduler.cuh"
#include "split_k.cuh"
#include "wgmma.cuh"

namespace kb {

// Starts one WGMMA on a slab's operands in shared memory, which are swapped if the tile is.
template <class Traits, class Wgmma, int Cols>
__device__ __forceinline__ void multiply_slab(float* sums, unsigned stage, int slab_row, int k,
                                              bool adds) {
  using A = typename Traits::A;
  using B = typename Traits::B;
  constexpr bool swapped = Traits::Tile::swapped;
  const auto first =
      swapped ? B::descriptor(stage, slab_row, k) : A::descriptor(stage, slab_row, k);
  const auto second = swapped ? A::descriptor(stage, 0, k) : B::descriptor(stage, 0, k);
  Wgmma::template multiply<Cols>(sums, first, second, adds);
}

// This mainloop multiplies the operands as they are. `Wgmma` comes from kbuild/gemm_wgmma.j2.
template <class Traits, class Wgmma>
struct PlainMainloop {
  using Tile = typename Traits::Tile;

  // Each thread has a mainloop of its own. If it has scales, a whole producer warp calls
  // load_scales(arguments, place, work, step, stage) at each step, which uses copy_word_async.
  struct Arguments {};
  static constexpr bool has_scales = false;

  // Sets the first `Cols` columns of `sums` from the pipeline's next `steps` stages. One group of
  // WGMMAs stays in flight, so each stage is released a step after its own.
  template <int Cols>
  __device__ __forceinline__ void run(typename Tile::Sums& sums,
                                      typename Traits::Pipeline& pipeline, int steps, int warp) {
    unsigned previous_stage = 0;
    int step = 0;
#pragma unroll 1
    do {
      pipeline.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < Traits::A::depth; k += Wgmma::k) {
#pragma unroll
        for (int slab = 0; slab < Tile::slabs; ++slab)
          multiply_slab<Traits, Wgmma, Cols>(sums + slab * Tile::slab_size, pipeline.stage(),
                                             Tile::slab_row(warp, slab), k, k > 0 || step > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) pipeline.release(previous_stage);
      previous_stage = pipeline.stage();
      pipeline.advance();
    } while (++step < steps);
    wgmma_wait_for(sums);
    pipeline.release(previous_stage);
  }
};

template <class Traits, class Mainloop, class Epilogue>
class WgmmaGemm {
  using Tile = typename Traits::Tile;
  using A = typename Traits::A;
  using B = typename Traits::B;
  using Pipeline = typename Traits::Pipeline;
  static constexpr bool multicasts = Pipeline::blocks > 1;

  // A producer warpgroup gives up registers, so that the consumers can hold their accumulators. The
  // warpgroups of a block have 512 for each thread between them.
  static constexpr bool passes_registers = Traits::producer_threads == 128;
  static constexpr int producer_registers = 40;
  static constexpr int consumer_registers =
      ((Tile::warps == 8 ? 504 : 512) - producer_registers) / (Tile::warps / 4) / 8 * 8;
  // Its second warp loads the scales, which would hold up the first one's TMA copies.
  static constexpr bool has_scale_warp = Mainloop::has_scales && Traits::producer_threads > 32;

 public:
  static constexpr int threads = 32 * Tile::warps + Traits::producer_threads;

  struct Problem {
    int m, n;
    typename Tile::Extent extent;
    TileScheduler scheduler;  // One of its tiles is all those of a multicasting cluster.
    unsigned cluster_splits;  // how many of a tile's splits are in one cluster
    SplitScratch scratch;
    Output<typename Traits::Element> c;
    typename Mainloop::Arguments mainloop;
    typename Epilogue::Arguments epilogue;
  };

  struct Maps {
    const TensorMap &a, &a_edge, &b, &b_edge, &c;
  };

  __device__ __forceinline__ static void run(const Problem& problem, const Maps& maps) {
    // The shuffle tells the compiler that `warp` is the same in every lane.
    const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
    if (warp == 0) {
      Pipeline::init(Mainloop::has_scales ? 1 + 32 : 1, Tile::warps);
      if (!multicasts && threadIdx.x < Tile::warps) received_barrier(threadIdx.x).init(1);
      fence_barrier_init();
    } else if (warp == 1 && elect_one()) {
      A::prefetch_maps(maps.a, maps.a_edge, problem.m, problem.extent.height());
      B::prefetch_maps(maps.b, maps.b_edge, problem.n, problem.extent.width());
      if (problem.c.has_map) prefetch_tensor_map(maps.c);
    }
    // The first Work takes several divisions, which overlap the barrier.
    if constexpr (multicasts) cluster_arrive_relaxed();
    const Work first = work_at(problem, first_index());
    if constexpr (multicasts)
      cluster_wait();
    else
      __syncthreads();

    if (warp >= Tile::warps) {
      if constexpr (passes_registers) warpgroup_release_registers<producer_registers>();
      if (warp == Tile::warps)
        produce<true, Mainloop::has_scales && !has_scale_warp>(problem, maps, first);
      if constexpr (has_scale_warp) {
        if (warp == Tile::warps + 1) produce<false, true>(problem, maps, first);
      }
      if (is_split_in_cluster(problem)) cluster_sync_shared();
    } else {
      if constexpr (passes_registers) warpgroup_acquire_registers<consumer_registers>();
      consume(problem, maps.c, first, warp);
    }
  }

 private:
  __device__ static MBarrier received_barrier(int warp) {
    return {typename Traits::Received()[warp]};
  }

  // Each block then has a single Work.
  __device__ static bool is_split_in_cluster(const Problem& problem) {
    return !multicasts && problem.cluster_splits > 1;
  }

  __device__ static unsigned first_index() { return blockIdx.x / Pipeline::blocks; }

  __device__ __forceinline__ static Work work_at(const Problem& problem, unsigned index) {
    Work work = problem.scheduler.template work<Traits::raster_group, Traits::batched>(index);
    const unsigned rank = blockIdx.x % Pipeline::blocks;
    work.tile_m = work.tile_m * Traits::cluster_m + rank % Traits::cluster_m;
    work.tile_n = work.tile_n * (Pipeline::blocks / Traits::cluster_m) + rank / Traits::cluster_m;
    return work;
  }

  __device__ __forceinline__ static TilePlace place_of(const Problem& problem, const Work& work,
                                                       int warp) {
    const int height = problem.extent.height(), width = problem.extent.width();
    const int top = work.tile_m * height, left = work.tile_n * width;
    return {int(work.batch), top, left, height, width, problem.m, problem.n, warp};
  }

  // Calls `visit` with the index of each of this block's Works, the Work, and its tile's place.
  template <class Visit>
  __device__ __forceinline__ static void for_each_work(const Problem& problem, Work work, int warp,
                                                       Visit visit) {
    wait_for_stream();
    for (unsigned index = first_index();; work = work_at(problem, index)) {
      visit(index, work, place_of(problem, work, warp));
      index += gridDim.x / Pipeline::blocks;
      if (index >= problem.scheduler.works) return;
    }
  }

  template <bool LoadsOperands, bool LoadsScales>
  __device__ __forceinline__ static void produce(const Problem& problem, const Maps& maps,
                                                 const Work& first) {
    Pipeline pipeline;
    [[maybe_unused]] Mainloop mainloop;
    for_each_work(problem, first, 0, [&](unsigned, const Work& work, const TilePlace& place) {
      // An operand that is read only once should not push the other one out of L2.
      const A a(maps.a, maps.a_edge, place.m, place.batch, place.top, place.height,
                problem.scheduler.tiles_n == 1);
      const B b(maps.b, maps.b_edge, place.n, place.batch, place.left, place.width,
                problem.scheduler.tiles_m == 1);
#pragma unroll 1
      for (unsigned step = work.first_step; step < work.end_step; ++step) {
        const MBarrier full = pipeline.acquire();
        if (LoadsOperands && elect_one()) {
          full.arrive_expect_tx(a.bytes() + b.bytes());
          b.load(pipeline.stage(), step, full);
          a.load(pipeline.stage(), step, full);
        }
        if constexpr (LoadsScales) {
          mainloop.load_scales(problem.mainloop, place, work, step, pipeline.stage());
          arrive_after_copies(full);
        }
        pipeline.advance();
      }
    });
    if constexpr (LoadsOperands) pipeline.drain();
    if constexpr (LoadsScales) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  __device__ __forceinline__ static void consume(const Problem& problem, const TensorMap& c_map,
                                                 const Work& first, int warp) {
    Pipeline pipeline;
    Mainloop mainloop;
    typename Traits::Store store;
    typename Tile::Sums sums;
    for_each_work(problem, first, warp, [&](unsigned index, Work work, const TilePlace& place) {
      const Epilogue epilogue(problem.epilogue, place);
      Tile::with_columns(problem.extent, [&](auto columns) {
        mainloop.template run<columns.count>(sums, pipeline, work.end_step - work.first_step, warp);
      });
      if (index >= problem.scheduler.whole_tiles && problem.scheduler.splits > 1) {
        if constexpr (passes_registers) {  // A large tile leaves no registers to keep a Work in.
          asm volatile("" : "+r"(index));
          work = work_at(problem, index);
        }
        if (!add_splits(sums, problem, work, warp)) return;
      }
      epilogue.apply(sums);
      store.store(sums, [](float x) { return Traits::activate(x); }, problem.c, c_map, place);
    });
    store.finish();
  }

  // Returns whether this warp has the totals. The parts are added within each cluster first.
  __device__ __forceinline__ static bool add_splits(typename Tile::Sums& sums,
                                                    const Problem& problem, const Work& work,
                                                    int warp) {
    unsigned part = work.split;
    unsigned parts = work.splits;
    if (is_split_in_cluster(problem)) {
      cluster_sync_shared();  // Afterwards the stages, at the start of shared memory, are free.
      const unsigned size = problem.cluster_splits;
      if (!sum_in_cluster(sums, dynamic_shared(), received_barrier(warp), warp, size)) return false;
      if (parts == size) return true;
      part /= size;
      parts /= size;
    }
    const unsigned block = work.split_tile * Pipeline::blocks + blockIdx.x % Pipeline::blocks;
    return sum_in_scratch(sums, problem.scratch, block * Tile::warps + warp, part, parts);
  }
};

}  // namespace kb
