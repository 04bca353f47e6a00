// What follows the mainloop of a WGMMA product: vectors such as a bias, and the store of a tile.
// `Tile` is a WgmmaTile throughout.
#pragma once

#include "pipeline.cuh"
#include "warp.cuh"
#include "wgmma.cuh"

namespace kb {

// A TilePlace says where a tile lies in an m x n matrix of a batch, and which warp is asking.
struct TilePlace {
  int batch, top, left;
  int height, width;
  int m, n;
  int warp;
};

enum class Along { m, n };

// A TileVector holds a warp's share of a vector that runs along m or n. It is loaded before the
// mainloop, which hides the latency.
template <class Tile, Along Axis, class Element>
class TileVector {
  static constexpr bool is_along_rows = (Axis == Along::m) != Tile::swapped;
  static constexpr int count = is_along_rows ? 2 * Tile::slabs : (Tile::cols + 31) / 32;
  Element held_[count];

 public:
  __device__ __forceinline__ void load(const Element* vector, const TilePlace& place,
                                       long long stride = 1) {
    const int start = Axis == Along::m ? place.top : place.left;
    const int size = Axis == Along::m ? place.m : place.n;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int at =
          is_along_rows ? Tile::row(place.warp, i / 2, i % 2) : 32 * i + threadIdx.x % 32;
      held_[i] = vector[min(start + at, size - 1) * stride];
    }
  }

  // Calls `change` with each of the thread's sums, and the vector's element for it.
  template <class Change>
  __device__ __forceinline__ void apply(typename Tile::Sums& sums, Change change) const {
#pragma unroll
    for (int j = 0; j < Tile::cols / 4; ++j) {
      float of_column = 0;  // A thread has 8 of every 32 columns.
      if constexpr (!is_along_rows)
        of_column = __shfl_sync(all_lanes, float(held_[j / 8]), Tile::col(j % 8));
#pragma unroll
      for (int i = 0; i < 2 * Tile::slabs; ++i) {
        float& sum = sums[Tile::index(i / 2, i % 2, j)];
        if constexpr (is_along_rows)
          change(sum, float(held_[i]));
        else
          change(sum, of_column);
      }
    }
  }
};

// This epilogue adds a bias along n, unless `HasBias` is false or the pointer is null.
template <class Tile, class Element, bool HasBias = true>
class BiasEpilogue {
 public:
  struct Arguments {
    const Element* bias;
  };

  __device__ __forceinline__ BiasEpilogue(const Arguments& arguments, const TilePlace& place)
      : is_given_(HasBias && arguments.bias) {
    if (is_given_) bias_.load(arguments.bias, place);
  }

  __device__ __forceinline__ void apply(typename Tile::Sums& sums) const {
    if (is_given_) bias_.apply(sums, [](float& sum, float bias) { sum += bias; });
  }

 private:
  bool is_given_;
  TileVector<Tile, Along::n, Element> bias_{};
};

// An Output is the matrix c, or a batch of them. Its strides count elements.
template <class Element>
struct Output {
  Element* data;
  long long stride, batch_stride;
  bool has_map;  // whether its rows are aligned as TMA needs
};

// A TileStore rounds a warp's sums to a 16-bit type, and stores them a chunk at a time. A chunk is
// the warp's 16 rows by some of the columns. It passes through one of the warp's own stages of
// `Staging`, which has the layout of c. TMA stores it from there while the warp fills the next.
template <class Tile, class Staging, bool Batched>
class TileStore {
  static constexpr int chunk_cols = Tile::swapped ? Staging::rows : Staging::cols;
  static constexpr int stages = Staging::stages / Tile::warps;
  unsigned chunks_stored_ = 0;

 public:
  // `activate` maps each sum to its result.
  template <class Element, class Activate>
  __device__ __forceinline__ void store(const typename Tile::Sums& sums, Activate activate,
                                        const Output<Element>& c, const TensorMap& map,
                                        const TilePlace& place) {
    const int cols = Tile::swapped ? place.height : place.width;
    const int bottom = min(place.m, place.top + place.height);
    const int right = min(place.n, place.left + place.width);
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
#pragma unroll
      for (int first = 0; first < Tile::cols; first += chunk_cols) {
        const int warp_row = Tile::warp_row(place.warp, slab);
        const int top = place.top + (Tile::swapped ? first : warp_row);
        const int left = place.left + (Tile::swapped ? warp_row : first);
        if (first >= cols || top >= place.m || left >= place.n) break;
        const Staging staging(place.warp * stages + chunks_stored_++ % stages);
        if (elect_one()) tma_store_wait_read<stages - 1>();
        __syncwarp();
#pragma unroll
        for (int col = 0; col < chunk_cols; col += 16)
          stage_square<Element>(sums, activate, slab, first, col, staging);
        fence_proxy_async();
        __syncwarp();
        const auto to =
            window(c.data + place.batch * c.batch_stride, bottom, right, top, left, c.stride);
        if (!c.has_map) {
          copy<1>(staging, to);
        } else if (first + chunk_cols > cols) {  // TMA's box would reach into the next tile.
          copy<8>(staging, to);
          if (elect_one()) asm volatile("cp.async.bulk.commit_group;");  // Each chunk has a group.
        } else if (elect_one()) {
          Box<Batched>{map, place.batch, top, left}.store(staging.data());
        }
      }
    }
  }

  // Each warp calls this last, since shared memory must outlive the stores that read it.
  __device__ static void finish() {
    if (elect_one()) tma_store_wait_read<0>();
  }

 private:
  // Writes 16 x 16 results, as four matrices of 8 x 8.
  template <class Element, class Activate>
  __device__ __forceinline__ static void stage_square(const typename Tile::Sums& sums,
                                                      Activate activate, int slab, int first,
                                                      int col, const Staging& staging) {
    unsigned pairs[4];
#pragma unroll
    for (int matrix = 0; matrix < 4; ++matrix) {
      const int at = Tile::index(slab, matrix % 2, (first + col) / 4 + matrix / 2 * 2);
      const Pack<Element, 2> pair{Element(activate(sums[at])), Element(activate(sums[at + 1]))};
      memcpy(&pairs[matrix], &pair, sizeof pair);
    }
    const int lane = threadIdx.x % 32;
    if constexpr (Tile::swapped) {
      const void* row = &staging(col + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                       shared_address(row)),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    } else {
      stmatrix_x4(&staging(lane % 16, col + lane / 16 * 8), pairs);
    }
  }

  // Copies a chunk to c, `Count` elements at a time.
  template <int Count, class Element>
  __device__ __forceinline__ static void copy(const Staging& from, const Window<Element>& to) {
#pragma unroll 2
    for (int at = threadIdx.x % 32 * Count; at < Staging::rows * Staging::cols; at += 32 * Count) {
      const int row = at / Staging::cols;
      const int col = at % Staging::cols;
      using Vector = Bits<Count * sizeof(Element)>;
      if (to.has(row, col))
        *reinterpret_cast<Vector*>(to.at(row, col)) = reinterpret_cast<Vector&>(from(row, col));
    }
  }
};

}  // namespace kb
