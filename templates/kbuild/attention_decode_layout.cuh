// Where each warp of kbuild/attention_decode.cuh stands in its launch, and what lies where in
// shared memory. A slab holds the keys and values of 16 tokens for one key head.
//
// The launch's shape says what each warp does:
//
//   threadIdx.x / 32  which eight query heads. These warps all read one another's slabs.
//   threadIdx.y       which key head
//   threadIdx.z       which slice of the step's keys
//   blockIdx.x, y     the same as the first two, where a block cannot take all the heads
//   blockIdx.z        the team, as in kbuild/attention_decode_schedule.cuh
#pragma once

#include "tile.cuh"

namespace kb {

// D is the size of a head.
template <class Traits, int D>
struct DecodeLayout {
  using Element = typename Traits::Element;
  static constexpr int slab_keys = 16;
  static constexpr int warp_heads = 8;
  static constexpr int panel_cols = 64;

  // The launch says how many slabs there are.
  using Rows = SharedTile<Element, slab_keys, D, 1, 0, 128, 0>;
  // A row holds one head's `AttentionPart`, whose softmax lies in the padding.
  using Parts = SharedTile<float, warp_heads, D, 1, 4, 0, 0>;
  static_assert(Parts::stage_bytes <= 2 * Rows::stage_bytes);

  __device__ static int slab(int stage, int warp) { return warp * Traits::stages + stage; }
  __device__ static Rows keys(int slab) { return Rows(2 * slab); }
  __device__ static Rows values(int slab) { return Rows(2 * slab + 1); }

  // Results that wait for a merge lie in a slab that has been read.
  __device__ static Parts parts(int slab) {
    Parts parts;
    parts.start = keys(slab).start;
    return parts;
  }

  // Returns an element of the swizzled panel that starts at the column `panel`. Written so, the
  // addresses in all panels come from the same registers.
  __device__ static Element* at(const Rows& rows, int row, int panel, int col) {
    return &rows(row, col) + Rows::index(0, panel);
  }

  __device__ static unsigned lane() { return threadIdx.x % 32; }
  __device__ static int warps() { return blockDim.z * blockDim.y * sharers(); }
  __device__ static int sharers() { return blockDim.x / 32; }
  __device__ static int sharer() { return threadIdx.x / 32; }
  __device__ static int kv_head() { return blockIdx.y * blockDim.y + threadIdx.y; }
  __device__ static int first_in_group() {
    return (blockIdx.x * sharers() + sharer()) * warp_heads;
  }

  // Returns the warp that has the same key head as this one, and the given slice and query heads.
  __device__ static int warp(int slice = threadIdx.z, int which = sharer()) {
    return (slice * blockDim.y + threadIdx.y) * sharers() + which;
  }

  // Returns where the slab of one of the sharers starts in a step.
  __device__ static int slab_start(int which) {
    return (threadIdx.z * sharers() + which) * slab_keys;
  }
};

}  // namespace kb
