// The order in which blocks take the tiles of a product, and the split of its last wave along k.
#pragma once

namespace kb {

// A Work is one tile, with the steps along k that a block sums for it.
struct Work {
  unsigned batch, tile_m, tile_n;
  unsigned first_step, end_step;
  unsigned split, splits;  // This is part `split` of the tile's `splits`.
  unsigned split_tile;     // the tile's number among those that are split
};

// A recipe fills in a TileScheduler, and passes it by value.
//
// The first `whole_tiles` tiles are one Work each. Each later one is `splits` consecutive Works, so
// that a last wave with few tiles still occupies every SM. The parts of all those tiles start at
// the same steps, and so share their operands in L2.
struct TileScheduler {
  unsigned tiles_m, tiles_n;  // of one matrix in the batch
  unsigned steps;
  unsigned whole_tiles;
  unsigned splits;
  unsigned works;  // how many there are in all

  // The raster order is serpentine, in bands that are `Group` tiles high, so that the blocks that
  // run at one time share operands in L2.
  template <unsigned Group, bool Batched = false>
  __device__ __forceinline__ Work work(unsigned index) const {
    Work work{0, 0, 0, 0, steps, 0, 1, 0};
    unsigned tile = index;
    if (index >= whole_tiles) {
      work.splits = splits;
      work.split = (index - whole_tiles) % splits;
      work.split_tile = (index - whole_tiles) / splits;
      work.first_step = first_step_of(work.split);
      work.end_step = first_step_of(work.split + 1);
      tile = whole_tiles + work.split_tile;
    }
    if constexpr (Batched) {
      work.batch = tile / (tiles_m * tiles_n);
      tile %= tiles_m * tiles_n;
    }
    const unsigned band = tile / (Group * tiles_n);
    const unsigned in_band = tile % (Group * tiles_n);
    const unsigned band_height = min(Group, tiles_m - band * Group);
    work.tile_m = band * Group + in_band % band_height;
    work.tile_n = band % 2 ? tiles_n - 1 - in_band / band_height : in_band / band_height;
    return work;
  }

 private:
  // The parts' lengths differ by at most one step.
  __device__ __forceinline__ unsigned first_step_of(unsigned split) const {
    return split * (steps / splits) + min(split, steps % splits);
  }
};

}  // namespace kb
