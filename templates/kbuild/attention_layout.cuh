// What the producer and the consumers of kbuild/attention.cuh share: the problem, and the tiles and
// pipelines in shared memory.
#pragma once

#include "epilogue.cuh"
#include "pipeline.cuh"
#include "warp.cuh"
#include "wgmma.cuh"

namespace kb {

// A tensor map has a plane for every 8 elements. These strides lead to the one where a head starts.
struct PlaneStrides {
  int batch, head;

  __device__ int plane(int sequence, int head_number) const {
    return sequence * batch + head_number * head;
  }
};

// A Slab is the 64 queries that a warpgroup takes. One that starts at `q_len` is idle.
struct alignas(16) Slab {
  static constexpr int rows = 64;
  int sequence, head, first_row;
};

// The slabs of one key head are in the order of their rows, and then of their query heads. A work
// is neighbouring slabs, so its warpgroups need nearly the same keys under a causal mask.
//
// The works come a `section` of key heads at a time, and in that from the last rows to the first.
// That puts the longest first if the mask is causal. A block takes the next that is left.
struct AttentionScheduler {
  unsigned kv_heads, group;
  unsigned slabs, works_per_kv;  // of one key head of one sequence
  unsigned kv_count, section;    // These count such key heads.
  unsigned work_slabs;           // A small problem leaves some of each block's warpgroups idle.
  unsigned works;
  unsigned* taken;

  // A block calls this once for each work that it does, so the count wraps to 0 in the last call.
  __device__ unsigned take() const { return gridDim.x + atomicInc(taken, works - 1); }

  __device__ Slab slab(unsigned work, unsigned warpgroup, int q_len) const {
    const unsigned first_kv = work / (section * works_per_kv) * section;
    const unsigned in_section = work - first_kv * works_per_kv;
    const unsigned size = min(section, kv_count - first_kv);
    const unsigned kv = first_kv + in_section % size;
    const unsigned from_last = in_section / size * work_slabs + warpgroup;
    const unsigned number = from_last < slabs ? slabs - 1 - from_last : 0;
    return {int(kv / kv_heads), int(kv % kv_heads * group + number % group),
            from_last < slabs ? int(number / group * Slab::rows) : q_len};
  }
};

struct AttentionProblem {
  int heads, q_len, kv_len;
  float scale;
  PlaneStrides q, k, v, out;
  float* lse;
  AttentionScheduler scheduler;

  // Returns the position of a row's query among the keys.
  __device__ int query_of(int row) const { return row + kv_len - q_len; }
};

struct AttentionMaps {
  const TensorMap &q, &k, &v, &out;
};

// The producer sends a Step with each tile of keys.
struct Step {
  unsigned flags;  // The tile's number lies above them.

  static constexpr int tile_shift = 9;
  __device__ int tile() const { return flags >> tile_shift; }

  static constexpr unsigned ends_work = 1;
  static constexpr unsigned ends_block = 2;  // There is no further work.
  static constexpr unsigned is_ragged = 4;   // The keys end inside the tile.
  // The mask may hide some of the tile from this warpgroup, or it hides all of it.
  __device__ static unsigned is_masked(int warpgroup) { return 8 << warpgroup; }
  __device__ static unsigned is_hidden(int warpgroup) { return 64 << warpgroup; }
};

template <class Traits>
struct AttentionLayout {
  using Element = typename Traits::Element;
  static constexpr int d = Traits::head_size;
  static constexpr int warpgroups = Traits::warpgroups;
  static constexpr int warps = 4 * warpgroups;  // of the consumers
  static constexpr int most_bytes = 227 * 1024;

  // A thread keeps its sums, its scores and their rounded weights in registers, and its queries too
  // if there is room.
  static constexpr int consumer_registers = warpgroups == 2 ? 232 : 160;
  static constexpr int producer_registers = warpgroups == 2 ? 40 : 32;
  static constexpr bool holds_queries =
      d / 2 + Traits::keys * 3 / 4 + d / 4 + 24 <= consumer_registers;

  // The tiles of keys and values get what is left of shared memory.
  static constexpr int work_bytes = warpgroups * Slab::rows * d * sizeof(Element);
  static constexpr int step_bytes = Traits::keys * d * sizeof(Element);
  static constexpr int chunk_bytes = 16 * 64 * sizeof(Element);
  static constexpr int room = most_bytes - 1024 - warps * chunk_bytes - work_bytes;
  static constexpr int work_stages = !holds_queries && room >= 4 * step_bytes + work_bytes ? 2 : 1;
  static constexpr int room_for_tiles = room - (work_stages - 1) * work_bytes;
  static constexpr int tiles = room_for_tiles / step_bytes;
  static constexpr int stages = tiles / 2 < 4 ? tiles / 2 : 4;
  static constexpr int chunks =
      room_for_tiles - 2 * stages * step_bytes >= warps * chunk_bytes ? 2 : 1;
  static_assert(stages >= 2, "these tiles do not fit in shared memory");

  template <class Item, int Rows, int Cols, int Stages, int Swizzle, int Offset>
  struct Region : SharedTile<Item, Rows, Cols, Stages, 0, Swizzle, Offset> {
    using Region::SharedTile::SharedTile;
    static constexpr int end = Offset + Stages * Region::stage_bytes;
  };
  using Barrier = unsigned long long;

  // Queries has a stage for each slab of a work.
  using Queries = Region<Element, Slab::rows, d, work_stages * warpgroups, 128, 0>;
  using Keys = Region<Element, Traits::keys, d, stages, 128, Queries::end>;
  using Values = Region<Element, Traits::keys, d, stages, 128, Keys::end>;
  using Staging = Region<Element, 16, 64, warps * chunks, 128, Values::end>;
  // A work's slabs are read until its epilogue, and the producer is at most three works further.
  using Slabs = Region<Slab, 1, warpgroups, 4, 0, Staging::end>;
  using Steps = Region<Step, 1, stages, 1, 0, Slabs::end>;
  using QueryBarriers = Region<Barrier, 2, work_stages, 1, 0, Steps::end>;
  using KeyBarriers = Region<Barrier, 2, stages, 1, 0, QueryBarriers::end>;
  using ValueBarriers = Region<Barrier, 2, stages, 1, 0, KeyBarriers::end>;
  static_assert(ValueBarriers::end <= most_bytes);

  using QueryPipeline = Pipeline<QueryBarriers, 1>;
  using KeyPipeline = Pipeline<KeyBarriers, 1>;
  using ValuePipeline = Pipeline<ValueBarriers, 1>;
};

}  // namespace kb
