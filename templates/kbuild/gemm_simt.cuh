// An f32 GEMM on the CUDA cores: c = alpha * a @ b + beta * c.
//
// Tiles of a and b reach shared memory by cp.async, several steps ahead, and a is transposed on the
// way. Each thread reads the fragments of the next k while it multiplies those of this one.
//
// gemm_f32.cu.j2 shows a `Traits` type, and the kernel that calls this code. `Traits` has:
//
//   M, N, K         the tiling's axes
//   TileA, TileB    the shared tiles of the pipeline, as [k, m] and [k, n]
//   Accumulators    a register tile along M and N
//   threads         the number of threads in a block
//   blocks_per_sm   how many blocks should fit on an SM
#pragma once

#include <kbuild/overlap.cuh>
#include <kbuild/scheduler.cuh>
#include <kbuild/split_k.cuh>
#include <kbuild/tile.cuh>

namespace kb {

// As in BLAS, lda, ldb and ldc are the distances between rows, in elements.
template <class Stride>
struct SimtProblem {
  int m, n, k;
  float alpha, beta;
  const float *a, *b;
  float* c;
  Stride lda, ldb, ldc;
  TileScheduler scheduler;
  SplitScratch scratch;
};

// `FullTiles` promises that c is at least a tile high and wide. A tile at an edge then shifts
// inwards, so only the first copy needs bounds checks. `Aligned` promises that the rows of b start
// and end on 16 bytes.
template <class Traits, bool FullTiles, bool Aligned = FullTiles>
class SimtGemm {
  using M = typename Traits::M;
  using N = typename Traits::N;
  using K = typename Traits::K;
  using TileA = typename Traits::TileA;
  using TileB = typename Traits::TileB;
  using Accumulators = typename Traits::Accumulators;

  static constexpr int stages = TileA::stages;
  static constexpr int b_vector = Aligned ? 4 : 1;  // floats in one cp.async
  static constexpr Edges edges = FullTiles ? Edges::none : Edges::anywhere;
  static constexpr int k_of_next_copy = 2;  // where in each step the next stage's copy is issued

  // If c cannot be stored in vectors, neighbouring threads should have neighbouring columns. So the
  // columns of b are interleaved: each 32 are 4 x 8 in memory, and 8 x 4 in the shared tile.
  static constexpr bool interleaves =
      !Aligned && N::block() % 32 == 0 && (N::thread & (N::thread - 1)) == 0;

  struct FilledB : TileB {
    using TileB::TileB;
    __device__ static constexpr int index(int row, int col) {
      return TileB::index(row, interleaves ? col / 32 * 32 + col % 8 * 4 + col % 32 / 8 : col);
    }
  };

  // Returns the column of c's tile for a thread's column `j`.
  __device__ __forceinline__ static int column_of(int j) {
    const auto in_c = [](unsigned col) {
      return interleaves ? col / 32 * 32 + col % 4 * 8 + col % 32 / 4 : col;
    };
    return in_c(N::at(0)) + in_c(N::offset(j));  // The second is a constant.
  }

  // The loader holds the parts of a and b that the block has yet to copy.
  struct Loader {
    Window<const float> a, b;
    int k_left;

    // Starts to copy the next `depth` elements of k to a stage, and fills the rest with zeros.
    template <Edges Where>
    __device__ __forceinline__ void load_stage(int stage, int depth) {
      b.rows = min(depth, k_left);
      a.cols = b.rows;
      copy_async<Traits::threads, 1, Copy::transposed, Where>(TileA(stage), a);
      copy_async<Traits::threads, b_vector, Copy::straight, Where>(FilledB(stage), b);
      commit_copies();
      a.corner += depth;
      b.corner += depth * b.stride;
      k_left -= depth;
    }
  };

  // A fragment is a thread's elements of a or b for one k, which is one row of a shared tile.
  template <class Along>
  struct Fragment {
    Pack<float, Along::vector> packs[Along::thread / Along::vector];

    template <class Tile>
    __device__ __forceinline__ void read(const Tile& tile, int row) {
#pragma unroll
      for (int i = 0; i < Along::thread; i += Along::vector)
        packs[i / Along::vector] =
            tile.from(0, Along::at(0)).template pack<Along::vector>(row, Along::offset(i));
    }

    __device__ float operator[](int i) const {
      return packs[i / Along::vector].item[i % Along::vector];
    }
  };

  // The order is serpentine, so that each FMA reuses an operand of the one before.
  __device__ __forceinline__ static void add_outer_product(Accumulators& sums, const Fragment<M>& a,
                                                           const Fragment<N>& b) {
#pragma unroll
    for (int j = 0; j < N::thread; ++j) {
#pragma unroll
      for (int count = 0; count < M::thread; ++count) {
        const int i = j % 2 ? M::thread - 1 - count : count;
        sums(i, j) = fmaf(a[i], b[j], sums(i, j));
      }
    }
  }

  // This is where a block's part of c starts.
  struct Origin {
    int top, left;
  };

  // Returns where the tile that the block computes starts.
  __device__ __forceinline__ static Origin shifted(Origin origin, int m, int n) {
    if (!FullTiles) return origin;
    return {min(origin.top, m - M::block()), min(origin.left, n - N::block())};
  }

  __device__ __forceinline__ static void multiply(Accumulators& sums, Origin origin, int m, int n,
                                                  int k, const float* a, const float* b,
                                                  long long lda, long long ldb) {
    const auto [top, left] = shifted(origin, m, n);

    // The prologue fills all stages but one. The first takes the remainder of k, so that every
    // later step is whole.
    Loader loader{window(a, m, k, top, 0, lda), window(b, k, n, 0, left, ldb), k};
    if (FullTiles) {
      loader.a.rows = M::block();
      loader.b.cols = N::block();
    }
    loader.template load_stage<Edges::anywhere>(0, (k - 1) % K::block() + 1);
#pragma unroll
    for (int stage = 1; stage < stages - 1; ++stage)
      loader.template load_stage<edges>(stage, K::block());

    Fragment<M> a_fragments[2];
    Fragment<N> b_fragments[2];
    sums.fill(0);
    wait_for_copies<stages - 2>();
    __syncthreads();
    a_fragments[0].read(TileA(0), 0);
    b_fragments[0].read(TileB(0), 0);

    // The mainloop reads one stage, and refills the one that it read last.
    int read_stage = 0;
    int write_stage = stages - 1;
#pragma unroll 1
    for (int steps_left = K::steps(k); steps_left > 0; --steps_left) {
#pragma unroll K::unroll
      for (int this_k = 0; this_k < K::block(); ++this_k) {
        const int next_k = (this_k + 1) % K::block();
        if (next_k == 0) {
          wait_for_copies<stages - 2>();
          __syncthreads();
          write_stage = read_stage;
          read_stage = read_stage == stages - 1 ? 0 : read_stage + 1;
        }
        a_fragments[next_k % 2].read(TileA(read_stage), next_k);
        b_fragments[next_k % 2].read(TileB(read_stage), next_k);
        if (this_k == k_of_next_copy) loader.template load_stage<edges>(write_stage, K::block());
        add_outer_product(sums, a_fragments[this_k % 2], b_fragments[this_k % 2]);
      }
    }
    wait_for_copies<0>();
  }

  // Starts to bring a block's part of c into L2, where the epilogue then finds it.
  __device__ __forceinline__ static void prefetch(const Window<float>& c) {
    constexpr int line = 32;
    constexpr int lines = (N::block() + line - 1) / line;
    for (int i = threadIdx.x; i < M::block() * lines; i += Traits::threads) {
      if (c.has(i / lines, i % lines * line)) prefetch_to_l2(c.at(i / lines, i % lines * line));
    }
  }

  // Updates c from `first_row` on, `Width` elements at a time. A load cannot pass a store, so a
  // thread loads as many rows at once as it has registers for.
  template <int Width>
  __device__ __forceinline__ static void update(Accumulators& sums, const Window<float>& c,
                                                int first_row, float alpha, float beta) {
    using Vector = Pack<float, Width>;
    constexpr int rows_at_once = N::thread < 16 ? 16 / N::thread : 1;
#pragma unroll
    for (int first = 0; first < M::thread; first += rows_at_once) {
      const auto for_each_vector = [&](auto visit) {
#pragma unroll
        for (int i = first; i < first + rows_at_once && i < M::thread; ++i) {
#pragma unroll
          for (int j = 0; j < N::thread; j += Width) {
            const bool is_own = (M::at(i) >= first_row) & c.has(M::at(i), column_of(j));
            visit(&sums(i, j), reinterpret_cast<Vector*>(c.at(M::at(i), column_of(j))), is_own);
          }
        }
      };
      for_each_vector([&](float* values, const Vector* in_c, bool is_own) {
        Vector old{};
        if (is_own & (beta != 0)) old = *in_c;  // As in BLAS, c may hold anything if beta is zero.
#pragma unroll
        for (int i = 0; i < Width; ++i) values[i] = fmaf(alpha, values[i], beta * old.item[i]);
      });
      for_each_vector([](const float* values, Vector* in_c, bool is_own) {
        Vector result;
#pragma unroll
        for (int i = 0; i < Width; ++i) result.item[i] = values[i];
        if (is_own) *in_c = result;
      });
    }
  }

  // A shifted tile skips what its neighbours store.
  __device__ __forceinline__ static void store(Accumulators& sums, Origin origin, int m, int n,
                                               float alpha, float beta, float* c, long long ldc) {
    const auto [top, left] = shifted(origin, m, n);
    Window<float> tile = window(c, m, n, top, left, ldc);
    tile.first_col = origin.left - left;
    if (Aligned && (n | ldc) % N::vector == 0 && !elements_to_alignment<N::vector>(c))
      update<N::vector>(sums, tile, origin.top - top, alpha, beta);
    else
      update<1>(sums, tile, origin.top - top, alpha, beta);
  }

  __device__ __forceinline__ static Work work_of(const TileScheduler& scheduler) {
    constexpr int raster_group = 16;
    unsigned block;  // It is read anew each time, so that no Work stays in registers.
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    return scheduler.work<raster_group>(block);
  }

  __device__ __forceinline__ static Origin origin_of(const Work& work) {
    return {int(work.tile_m) * M::block(), int(work.tile_n) * N::block()};
  }

 public:
  // These two are the kernel's launch bounds. Bounds checks need registers, so a kernel that has
  // them asks for fewer blocks.
  static constexpr int threads = Traits::threads;
  static constexpr int blocks_per_sm = FullTiles || Traits::blocks_per_sm == 1
                                           ? Traits::blocks_per_sm
                                           : Traits::blocks_per_sm * 3 / 4;

  // Each block does one Work of the scheduler.
  template <class Stride>
  __device__ __forceinline__ static void run(const SimtProblem<Stride>& p) {
    Work work = work_of(p.scheduler);
    const int first_k = work.first_step * K::block();
    const int end_k = min(p.k, int(work.end_step) * K::block());
    Accumulators sums;
    wait_for_stream();
    if (p.beta != 0 && work.split == 0)
      prefetch(window(p.c, p.m, p.n, origin_of(work).top, origin_of(work).left, p.ldc));
    multiply(sums, origin_of(work), p.m, p.n, end_k - first_k, p.a + first_k,
             p.b + static_cast<long long>(first_k) * p.ldb, p.lda, p.ldb);

    work = work_of(p.scheduler);
    const unsigned slot = work.split_tile * (threads / 32) + threadIdx.x / 32;
    if (work.splits == 1 || sum_in_scratch(sums.item, p.scratch, slot, work.split, work.splits))
      store(sums, origin_of(work), p.m, p.n, p.alpha, p.beta, p.c, p.ldc);
  }

  // Here the matrices are dense, and each block takes a whole tile of the tiling's own grid.
  __device__ __forceinline__ static void run(int m, int n, int k, float alpha, const float* a,
                                             const float* b, float beta, float* c) {
    const auto corner = Grid<M, N>::origin(m, n);
    const Origin origin{int(corner[0]), int(corner[1])};
    Accumulators sums;
    multiply(sums, origin, m, n, k, a, b, k, n);
    store(sums, origin, m, n, alpha, beta, c, n);
  }
};

}  // namespace kb
