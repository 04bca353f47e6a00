// The warp of kbuild/attention.cuh that takes works, finds the tiles of keys that their mask leaves
// visible, and loads those by TMA.
#pragma once

#include "attention_layout.cuh"
#include "interval.cuh"
#include "overlap.cuh"

namespace kb {

template <class Traits, class Formulas>
class AttentionProducer {
  using Layout = AttentionLayout<Traits>;
  static constexpr int keys = Traits::keys;

 public:
  __device__ AttentionProducer(const AttentionProblem& problem, const AttentionMaps& maps,
                               const Formulas& formulas)
      : problem_(problem), maps_(maps), formulas_(formulas) {}

  __device__ __forceinline__ void run() {
    start_work(blockIdx.x);
    wait_for_stream();
    for (unsigned next; (next = load_work()) < problem_.scheduler.works;) start_work(next);
    load_values();
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  __device__ __forceinline__ Slab slab_of(int warpgroup) const {
    return {slab_.sequence, __shfl_sync(all_lanes, slab_.head, warpgroup),
            __shfl_sync(all_lanes, slab_.first_row, warpgroup)};
  }

  // Lane w gets the slab of warpgroup w.
  __device__ __forceinline__ void start_work(unsigned work) {
    slab_ = problem_.scheduler.slab(work, lane(), problem_.q_len);
    first_tile_ = -32;
    visible_ = 0;
    find_visible_tiles();
    if (!visible_) visible_ = 1;  // A tile that is wholly masked gives these rows their zeros.
  }

  // Each lane looks at one of the next 32 tiles, until some tile is visible or the keys end.
  __device__ __forceinline__ void find_visible_tiles() {
    while (!visible_ && (first_tile_ + 32) * keys < problem_.kv_len) {
      first_tile_ += 32;
      const int key = (first_tile_ + lane()) * keys;
      const Interval tile(key, min(key + keys, problem_.kv_len) - 1);
      bool is_visible = false;
      flags_ = key + keys > problem_.kv_len ? Step::is_ragged : 0;
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < problem_.scheduler.work_slabs; ++warpgroup) {
        const auto [sequence, head, row] = slab_of(warpgroup);
        const Interval queries(problem_.query_of(row),
                               problem_.query_of(min(row + Slab::rows, problem_.q_len) - 1));
        const Interval truth = formulas_.mask_bounds(sequence, head, queries, tile, problem_.heads,
                                                     problem_.q_len, problem_.kv_len);
        if (row < problem_.q_len && truth.may_be_true())
          is_visible = true;
        else
          flags_ |= Step::is_hidden(warpgroup);
        if (!truth.is_always_true()) flags_ |= Step::is_masked(warpgroup);
      }
      visible_ = __ballot_sync(all_lanes, is_visible && key < problem_.kv_len);
    }
  }

  // The consumers use a step's keys together with the values of the step before, so the loads have
  // that order too. It returns the block's next work.
  __device__ __forceinline__ unsigned load_work() {
    const int kv_head = slab_of(0).head / problem_.scheduler.group;
    unsigned next_work = 0;
#pragma unroll 1
    for (bool is_first = true; visible_; is_first = false) {
      const int tile = __ffs(visible_) - 1;
      Step step{(first_tile_ + tile) << Step::tile_shift | __shfl_sync(all_lanes, flags_, tile)};
      visible_ &= visible_ - 1;
      find_visible_tiles();
      // The later a block takes its next work, the better the blocks are balanced.
      if (!visible_ && lane() == 0) next_work = problem_.scheduler.take();
      const MBarrier full = keys_.acquire();
      if (!visible_) {
        next_work = __shfl_sync(all_lanes, next_work, 0);
        step.flags |= Step::ends_work;
        if (next_work >= problem_.scheduler.works) step.flags |= Step::ends_block;
      }
      load_keys(step, problem_.k.plane(slab_.sequence, kv_head), full);
      if (value_key_ >= 0) load_values();
      if (is_first) load_queries();
      value_key_ = step.tile() * keys;
      value_plane_ = problem_.v.plane(slab_.sequence, kv_head);
    }
    return next_work;
  }

  __device__ __forceinline__ void load_keys(Step step, int plane, MBarrier full) {
    if (elect_one()) {
      typename Layout::Steps()[keys_.stage()] = step;
      full.arrive_expect_tx(Layout::step_bytes);
      load(typename Layout::Keys(keys_.stage()), maps_.k, plane, step.tile() * keys, full, false);
    }
    keys_.advance();
  }

  __device__ __forceinline__ void load_values() {
    const MBarrier full = values_.acquire();
    if (elect_one()) {
      full.arrive_expect_tx(Layout::step_bytes);
      load(typename Layout::Values(values_.stage()), maps_.v, value_plane_, value_key_, full,
           false);
    }
    values_.advance();
  }

  __device__ __forceinline__ void load_queries() {
    using Queries = typename Layout::Queries;
    const MBarrier full = queries_.acquire();
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < problem_.scheduler.work_slabs; ++warpgroup) {
      const Slab slab = slab_of(warpgroup);
      if (elect_one()) {
        typename Layout::Slabs(works_loaded_ % Layout::Slabs::stages)[warpgroup] = slab;
        full.arrive_expect_tx(Queries::stage_bytes);
        const int row = slab.first_row < problem_.q_len ? slab.first_row : 0;
        load(Queries(queries_.stage() * Layout::warpgroups + warpgroup), maps_.q,
             problem_.q.plane(slab.sequence, slab.head), row, full, true);
      }
    }
    queries_.advance();
    ++works_loaded_;
  }

  // A box is one swizzled panel of 64 columns. Rows beyond the tensor's last become zeros.
  template <class Tile>
  __device__ __forceinline__ static void load(Tile tile, const TensorMap& map, int plane, int row,
                                              MBarrier full, bool is_read_once) {
#pragma unroll
    for (int col = 0; col < Tile::cols; col += 64)
      Box<true>{map, plane, row, col}.load(&tile(0, col), full, CachePolicy(is_read_once));
  }

  const AttentionProblem& problem_;
  const AttentionMaps& maps_;
  const Formulas& formulas_;
  typename Layout::QueryPipeline queries_;
  typename Layout::KeyPipeline keys_;
  typename Layout::ValuePipeline values_;
  unsigned works_loaded_ = 0;
  Slab slab_;
  int first_tile_;      // of the 32 tiles that the lanes have looked at
  unsigned visible_;    // a bit for each of those that is yet to be loaded
  unsigned flags_;      // of this lane's tile
  int value_key_ = -1;  // where the values start that are yet to be loaded
  int value_plane_;
};

}  // namespace kb
