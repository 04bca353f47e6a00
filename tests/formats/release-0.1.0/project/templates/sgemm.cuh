// The kernel of sgemm. Its template includes this, after naming the tiles.
//
// Tiles of a and b reach shared memory by cp.async, several steps ahead, and a is transposed on the
// way. Each thread reads the next k's factors while it multiplies those of this one.
#pragma once

constexpr int stages = TileA::stages;

// The parts of a and b that a block has yet to copy.
struct Feed {
  kb::Window<const float> a, b;
  int unfetched;

  template <int Width, kb::Edges Where>
  __device__ __forceinline__ void fetch(int stage, int depth) {
    a.cols = b.rows = min(depth, unfetched);
    kb::copy_async<threads, 1, kb::Copy::transposed, Where>(TileA(stage), a);
    kb::copy_async<threads, Width, kb::Copy::straight, Where>(TileB(stage), b);
    kb::commit_copies();
    a.corner += depth, b.corner += depth * b.stride, unfetched -= depth;
  }
};

// A thread's elements of one row of a staged tile.
template <class Along>
struct Factors {
  kb::Pack<float, Along::vector> packs[Along::thread / Along::vector];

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

// To and fro, so that each multiply shares an operand with the one before.
__device__ __forceinline__ void multiply(Sums& sums, const Factors<M>& a, const Factors<N>& b) {
#pragma unroll
  for (int j = 0; j < N::thread; ++j) {
#pragma unroll
    for (int turn = 0; turn < M::thread; ++turn) {
      const int i = j % 2 ? M::thread - 1 - turn : turn;
      sums(i, j) = fmaf(a[i], b[j], sums(i, j));
    }
  }
}

// `Roomy` says that c is at least a tile high and wide, and that the rows of b are aligned. A tile
// at an edge then moves inwards, and no copy but the first needs its bounds checked. The checks
// need registers, so the other kernel has fewer blocks on an SM.
template <bool Roomy>
__global__ void __launch_bounds__(threads, Roomy || resident == 1 ? resident : resident * 3 / 4)
    sgemm(int m, int n, int k, float alpha, const float* __restrict__ a,
          const float* __restrict__ b, float beta, float* __restrict__ c) {
  constexpr int width = Roomy ? 4 : 1;
  constexpr kb::Edges edges = Roomy ? kb::Edges::none : kb::Edges::anywhere;
  const auto origin = kb::Grid<M, N>::origin(m, n);
  const int top = Roomy ? min(int(origin[0]), m - M::block()) : origin[0];
  const int left = Roomy ? min(int(origin[1]), n - N::block()) : origin[1];

  Feed feed{kb::window(a, m, k, top, 0), kb::window(b, k, n, 0, left), k};
  if (Roomy) feed.a.rows = M::block(), feed.b.cols = N::block();
  feed.fetch<width, kb::Edges::anywhere>(0, (k - 1) % K::block() + 1);  // the short step
#pragma unroll
  for (int stage = 1; stage < stages - 1; ++stage) feed.fetch<width, edges>(stage, K::block());

  Sums sums;
  Factors<M> from_a[2];
  Factors<N> from_b[2];
  sums.fill(0);
  kb::wait_for_copies<stages - 2>();
  __syncthreads();
  from_a[0].read(TileA(0), 0), from_b[0].read(TileB(0), 0);

  int stage = 0, spent = stages - 1;
#pragma unroll 1
  for (int step = K::steps(k); step > 0; --step) {
#pragma unroll K::unroll
    for (int depth = 0; depth < K::block(); ++depth) {
      const int next = (depth + 1) % K::block();
      if (next == 0) {
        kb::wait_for_copies<stages - 2>();
        __syncthreads();
        spent = stage, stage = stage == stages - 1 ? 0 : stage + 1;
      }
      from_a[next % 2].read(TileA(stage), next), from_b[next % 2].read(TileB(stage), next);
      if (depth == 2) feed.fetch<width, edges>(spent, K::block());
      multiply(sums, from_a[depth % 2], from_b[depth % 2]);
    }
  }
  kb::wait_for_copies<0>();

  const auto to = kb::window(c, m, n, top, left);
#pragma unroll
  for (int i = 0; i < M::thread; ++i) {
    const bool is_own = M::at(i) >= origin[0] - top && M::at(i) < to.rows;
    const kb::Window<float> line{to.at(M::at(i), 0), 0, is_own, to.cols, int(origin[1] - left)};
    kb::RegisterTile<float, N> row;
    row.fill(0);
    if (beta != 0) row.load(line);  // as in BLAS, which lets c hold anything if beta is zero
#pragma unroll
    for (int j = 0; j < N::thread; ++j) row[j] = fmaf(alpha, sums(i, j), beta * row[j]);
    row.store(line);
  }
}
