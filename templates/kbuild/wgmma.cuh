// How a block's tile of c lies in WGMMA's accumulators, and the instructions that order WGMMAs.
#pragma once

namespace kb {

// A tile of c is `Height` along m and `Width` along n. WGMMA covers 64 rows and any multiple of 8
// columns, so a tile of a few tokens is `Swapped`: WGMMA's rows then run along n, and b is its
// first operand. Each of the `Warpgroups` holds one or more slabs of 64 rows.
//
// A launch may drop up to `Shrink` of WGMMA's columns, 8 at a time, so that its tiles divide c
// evenly among the SMs. The accumulators keep their layout, and those of the dropped columns are
// not used.
template <int Height, int Width, bool Swapped, int Warpgroups, int Shrink = 0>
struct WgmmaTile {
  static constexpr int height = Height;
  static constexpr int width = Width;
  static constexpr bool swapped = Swapped;
  static constexpr int rows = Swapped ? Width : Height;
  static constexpr int cols = Swapped ? Height : Width;
  static constexpr int warps = 4 * Warpgroups;
  static constexpr int slabs = rows / 64 / Warpgroups;
  static constexpr int slab_size = cols / 2;  // a thread's accumulators in one slab
  static constexpr int size = slabs * slab_size;
  static_assert(rows == 64 * slabs * Warpgroups && cols % 16 == 0 && Shrink % 8 == 0);

  using Sums = float[size];

  // This is the size of a launch's tiles.
  struct Extent {
    int used_cols;

    __device__ int cols() const { return Shrink ? used_cols : WgmmaTile::cols; }
    __device__ int height() const { return Swapped ? cols() : Height; }
    __device__ int width() const { return Swapped ? Width : cols(); }
  };

  template <int Count>
  struct Columns {
    static constexpr int count = Count;
  };

  // WGMMA's shape is part of the instruction, so this calls `use` with the extent's Columns.
  template <int Least = cols - Shrink, int Most = cols, class Use>
  __device__ __forceinline__ static void with_columns(Extent extent, Use use) {
    constexpr int middle = (Least + Most) / 16 * 8;
    if constexpr (Least == Most)
      use(Columns<Most>());
    else if (extent.cols() <= middle)
      with_columns<Least, middle>(extent, use);
    else
      with_columns<middle + 8, Most>(extent, use);
  }

  // These return the first row of a slab, and of the warp's 16 rows in it.
  __device__ static int slab_row(int warp, int slab) { return (warp / 4 * slabs + slab) * 64; }
  __device__ static int warp_row(int warp, int slab) {
    return slab_row(warp, slab) + warp % 4 * 16;
  }

  // In each slab, a thread has two rows i, and `cols / 4` columns j that come in adjacent pairs.
  __device__ static int row(int warp, int slab, int i) {
    return warp_row(warp, slab) + threadIdx.x % 32 / 4 + 8 * i;
  }
  __device__ static int col(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }
  __device__ static constexpr int index(int slab, int i, int j) {
    return slab * slab_size + j / 2 * 4 + i * 2 + j % 2;
  }
};

// Orders the warpgroup's earlier uses of registers before the WGMMAs that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all committed groups of WGMMAs but the latest `Pending`.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Waits for all of them, and keeps the compiler from reading `sums` any earlier.
template <int Count>
__device__ __forceinline__ void wgmma_wait_for(float (&sums)[Count]) {
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

}  // namespace kb
