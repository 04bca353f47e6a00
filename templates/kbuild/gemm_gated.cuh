// The store of a product whose columns are gates and the values that those multiply, as in SwiGLU.
//
// Eight gates alternate with their eight values along n, so a thread holds both members of each of
// its pairs whichever way its tile lies. c has one column for each pair.
#pragma once

#include "epilogue.cuh"

namespace kb {

// It has the members of TileStore, and its `activate` is applied to the gates.
template <class Tile, class Staging, bool Batched>
class GatedStore {
  static_assert(!Batched);
  using HalfTile =
      WgmmaTile<Tile::rows, Tile::swapped ? 16 : Tile::cols / 2, false, Tile::warps / 4>;
  using HalfStore = TileStore<HalfTile, Staging, false>;
  HalfStore half_store_;

 public:
  template <class Element, class Activate>
  __device__ __forceinline__ void store(const typename Tile::Sums& sums, Activate activate,
                                        const Output<Element>& c, const TensorMap& map,
                                        TilePlace place) {
    place.left /= 2;
    place.width /= 2;
    place.n /= 2;
    if constexpr (Tile::swapped)
      store_swapped(sums, activate, c, place);
    else
      store_staged(sums, activate, c, map, place);
  }

  __device__ static void finish() { HalfStore::finish(); }

 private:
  // Of every 16 columns, a thread has two gates and then their two values.
  template <class Element, class Activate>
  __device__ __forceinline__ void store_staged(const typename Tile::Sums& sums, Activate activate,
                                               const Output<Element>& c, const TensorMap& map,
                                               const TilePlace& place) {
    typename HalfTile::Sums results;
#pragma unroll
    for (int at = 0; at < HalfTile::size; ++at) {
      const int gate = at / 4 * 8 + at % 4;
      results[at] = activate(sums[gate]) * sums[gate + 4];
    }
    half_store_.store(results, [](float x) { return x; }, c, map, place);
  }

  // A thread's first row is a gate and its second is the value. Such a tile has few tokens, so its
  // results go straight to c.
  template <class Element, class Activate>
  __device__ __forceinline__ static void store_swapped(const typename Tile::Sums& sums,
                                                       Activate activate, const Output<Element>& c,
                                                       const TilePlace& place) {
#pragma unroll
    for (int slab = 0; slab < Tile::slabs; ++slab) {
      const int col = place.left + Tile::warp_row(place.warp, slab) / 2 + threadIdx.x % 32 / 4;
#pragma unroll
      for (int j = 0; j < Tile::cols / 4; ++j) {
        const int row = place.top + Tile::col(j);
        const float result =
            activate(sums[Tile::index(slab, 0, j)]) * sums[Tile::index(slab, 1, j)];
        if (row < place.m && col < place.n) c.data[row * c.stride + col] = Element(result);
      }
    }
  }
};

}  // namespace kb
