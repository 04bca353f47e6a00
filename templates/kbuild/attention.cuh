// A persistent, warp-specialised forward attention for sm_90a.
//
// A producer warp loads queries, keys and values by TMA, and leaves out the tiles of keys that the
// mask empties. Each consumer warpgroup takes a slab of 64 queries. In each step it starts two
// products: its queries with this step's keys, and the last step's weights with their values. Its
// softmax then runs while the tensor cores finish the second. The warpgroups take turns to start
// their products, so each one's softmax also runs beside the others' products. The steps of one
// work follow those of the last with no gap.
//
// `Traits` has Element, head_size, warpgroups, keys (in a step), and three WGMMAs of gemm_wgmma.j2:
//
//   HeldQueryProduct, SharedQueryProduct   for the scores, with q in registers or in shared memory
//   ValueProduct                           with the weights in registers, and v transposed
//
// `Formulas` has mask, mask_bounds, score_mod and has_score_mod, as in attention.cu.j2.
#pragma once

#include "attention_producer.cuh"
#include "ldmatrix.cuh"
#include "online_softmax.cuh"

namespace kb {

template <class Traits, class Formulas>
class AttentionConsumer {
  using Layout = AttentionLayout<Traits>;
  using Element = typename Traits::Element;
  static constexpr int d = Traits::head_size;
  static constexpr int keys = Traits::keys;
  static constexpr int warpgroups = Traits::warpgroups;
  using ScoreTile = WgmmaTile<Slab::rows, keys, false, 1>;
  using OutTile = WgmmaTile<Slab::rows * warpgroups, d, false, warpgroups>;
  using Softmax = OnlineSoftmax<ScoreTile>;

 public:
  __device__ AttentionConsumer(const AttentionProblem& problem, const AttentionMaps& maps,
                               const Formulas& formulas, int warp)
      : problem_(problem), maps_(maps), formulas_(formulas), warp_(warp), warpgroup_(warp / 4) {}

  __device__ __forceinline__ void run() {
    if (has_last_turn()) pass_turn();
    wait_for_stream();
    float factors[2];
    start_work();
    Step step = wait_for_keys();
    wait_for_turn();
    multiply_keys();
    pass_turn();
    wait_for_scores<0>(step);
    weigh(step, factors);
    round_weights(step);

    // The sums are overwritten by the first step of a work.
    bool adds = false;
#pragma unroll 1
    while (!(step.flags & Step::ends_block)) {
      const bool is_new_work = step.flags & Step::ends_work;
      if (is_new_work) start_work();
      step = wait_for_keys();
      values_.wait_until_full();
      wait_for_turn();
      multiply_keys();
      multiply_values(adds);
      pass_turn();

      float normalisers[2];
      if (is_new_work) finish_softmax(slab(work_ - 1), normalisers);
      wait_for_scores<1>(step);
      const bool rescales = weigh(step, factors);
      pin_scores();
      wait_for_sums();
      if (is_new_work)
        store(slab(work_ - 1), normalisers);
      else if (rescales)
        multiply_sums(factors);
      round_weights(step);
      adds = !is_new_work;
    }

    values_.wait_until_full();
    wait_for_turn();
    multiply_values(adds);
    if (!has_last_turn()) pass_turn();
    finish_softmax(slab(work_), factors);
    wait_for_sums();
    store(slab(work_), factors);
    store_.finish();
  }

 private:
  // ---- Each warpgroup has a named barrier, at which the one before it arrives.

  __device__ bool takes_turns() const { return problem_.scheduler.work_slabs > 1; }
  __device__ bool has_last_turn() const { return warpgroup_ + 1 == problem_.scheduler.work_slabs; }

  __device__ void wait_for_turn() const {
    if (takes_turns()) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory");
  }

  __device__ void pass_turn() const {
    const int next = has_last_turn() ? 0 : warpgroup_ + 1;
    if (takes_turns()) asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  // ---- The two products

  __device__ __forceinline__ void start_work() {
    queries_.wait_until_full();
    ++work_;
    if constexpr (Layout::holds_queries) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int k = 0; k < d; k += 16)
        ldmatrix_x4<false>(query_fragments_[k / 16],
                           &query_tile()(warp_ % 4 * 16 + lane % 16, k + lane / 16 * 8));
      release(queries_);
    }
  }

  __device__ Slab slab(unsigned work) const {
    return typename Layout::Slabs(work % Layout::Slabs::stages)[warpgroup_];
  }

  __device__ auto query_tile() const {
    return typename Layout::Queries(queries_.stage() * warpgroups + warpgroup_);
  }

  __device__ __forceinline__ Step wait_for_keys() const {
    keys_.wait_until_full();
    const Step step = typename Layout::Steps()[keys_.stage()];
    // The shuffle tells the compiler that all lanes take the same branches.
    return {__shfl_sync(all_lanes, step.flags, 0)};
  }

  __device__ __forceinline__ void multiply_keys() {
    const typename Layout::Keys tile(keys_.stage());
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < d; k += 16) {
      const auto second = wgmma_descriptor(tile, 0, k);
      if constexpr (Layout::holds_queries)
        Traits::HeldQueryProduct::template multiply<keys>(scores_, query_fragments_[k / 16], second,
                                                          k > 0);
      else
        Traits::SharedQueryProduct::template multiply<keys>(
            scores_, wgmma_descriptor(query_tile(), 0, k), second, k > 0);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void multiply_values(bool adds) {
    using Values = TmaOperand<typename Layout::Values, false, true>;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < keys; k += 16)
      Traits::ValueProduct::template multiply<Traits::head_size>(
          sums_, weights_[k / 16], Values::descriptor(values_.stage(), 0, k), adds || k > 0);
    wgmma_commit();
  }

  template <int Pending>
  __device__ __forceinline__ void wait_for_scores(Step step) {
    wgmma_wait<Pending>();
    pin_scores();
    release(keys_);
    if (!Layout::holds_queries && step.flags & Step::ends_work) release(queries_);
  }

  __device__ __forceinline__ void wait_for_sums() {
    wgmma_wait_for(sums_);
    release(values_);
  }

  // The compiler moves no use of the scores across this.
  __device__ __forceinline__ void pin_scores() {
#pragma unroll
    for (int i = 0; i < ScoreTile::size; ++i) asm volatile("" : "+f"(scores_[i])::"memory");
  }

  template <class Pipeline>
  __device__ __forceinline__ static void release(Pipeline& pipeline) {
    __syncwarp();
    pipeline.release(pipeline.stage());
    pipeline.advance();
  }

  // ---- The softmax

  // Skipping the softmax of such a tile pays only where that, and not the products, takes the time.
  __device__ bool is_hidden(Step step) const {
    return d == 64 && step.flags & Step::is_hidden(warpgroup_);
  }

  // Calls visit(score, slab, query, key) with each of the thread's scores.
  template <class Visit>
  __device__ __forceinline__ void for_each_score(Step step, Visit visit) {
    const Slab own = slab(work_);
    const int query = problem_.query_of(own.first_row + ScoreTile::row(warp_ % 4, 0, 0));
    const int key = step.tile() * keys + ScoreTile::col(0);
#pragma unroll
    for (int j = 0; j < keys / 4; ++j) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        visit(scores_[ScoreTile::index(0, i, j)], own, query + 8 * i, key + j / 2 * 8 + j % 2);
    }
  }

  __device__ __forceinline__ bool weigh(Step step, float (&factors)[2]) {
    constexpr float log2_e = 1.442695041f;
    const AttentionProblem& p = problem_;
    if (is_hidden(step)) return false;
    if constexpr (Formulas::has_score_mod) {
      for_each_score(step, [&](float& score, Slab own, int query, int key) {
        score = formulas_.score_mod(score * p.scale, own.sequence, own.head, query, key, p.heads,
                                    p.q_len, p.kv_len);
      });
    }
    if (step.flags & Step::is_masked(warpgroup_)) {
      for_each_score(step, [&](float& score, Slab own, int query, int key) {
        if (!formulas_.mask(own.sequence, own.head, query, key, p.heads, p.q_len, p.kv_len))
          score = -infinity();
      });
    }
    if (step.flags & Step::is_ragged) {
      const int left = p.kv_len - step.tile() * keys - ScoreTile::col(0);
#pragma unroll
      for (int j = 0; j < keys / 4; ++j) {
        if (j / 2 * 8 + j % 2 >= left)
          scores_[ScoreTile::index(0, 0, j)] = scores_[ScoreTile::index(0, 1, j)] = -infinity();
      }
    }
    return softmax_.weigh(scores_, Formulas::has_score_mod ? log2_e : p.scale * log2_e, factors);
  }

  // The accumulators' layout is also that of WGMMA's first operand.
  __device__ __forceinline__ void round_weights(Step step) {
    if (is_hidden(step))
      set_weights([](int) { return 0u; });
    else
      set_weights([&](int at) { return round_pair<Element>(scores_[at], scores_[at + 1]); });
  }

  template <class Pair>
  __device__ __forceinline__ void set_weights(Pair pair_at) {
#pragma unroll
    for (int pair = 0; pair < keys / 4; ++pair) {
      unsigned& word = weights_[pair / 4][pair % 4];
      word = pair_at(2 * pair);
      asm volatile("" : "+r"(word));  // The compiler might otherwise set it after the next fence.
    }
  }

  __device__ __forceinline__ void multiply_sums(const float (&factors)[2]) {
#pragma unroll
    for (int at = 0; at < OutTile::size; ++at) sums_[at] *= factors[at / 2 % 2];
  }

  // ---- The epilogue

  __device__ __forceinline__ void finish_softmax(Slab own, float (&normalisers)[2]) {
    const long long head = static_cast<long long>(own.sequence) * problem_.heads + own.head;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto result = softmax_.result(i);
      normalisers[i] = result.factor;
      const int row = own.first_row + ScoreTile::row(warp_ % 4, 0, i);
      if (problem_.lse && threadIdx.x % 4 == 0 && row < problem_.q_len)
        problem_.lse[head * problem_.q_len + row] = result.log_sum_exp;
    }
    softmax_ = Softmax();
  }

  __device__ __forceinline__ void store(Slab own, const float (&normalisers)[2]) {
    multiply_sums(normalisers);
    // The tile's top is where it would be if all the warpgroups had neighbouring rows.
    const TilePlace place{problem_.out.plane(own.sequence, own.head),
                          own.first_row - warpgroup_ * Slab::rows,
                          0,
                          OutTile::height,
                          d,
                          problem_.q_len,
                          d,
                          warp_};
    const Output<Element> through_map{nullptr, 0, 0, true};
    store_.store(sums_, [](float sum) { return sum; }, through_map, maps_.out, place);
  }

  const AttentionProblem& problem_;
  const AttentionMaps& maps_;
  const Formulas& formulas_;
  const int warp_, warpgroup_;
  typename Layout::QueryPipeline queries_;
  typename Layout::KeyPipeline keys_;
  typename Layout::ValuePipeline values_;
  TileStore<OutTile, typename Layout::Staging, true> store_;
  unsigned work_ = ~0u;  // how many of the block's works came before this one
  Softmax softmax_;
  unsigned query_fragments_[d / 16][4];
  typename ScoreTile::Sums scores_;
  unsigned weights_[keys / 16][4];
  typename OutTile::Sums sums_;
};

template <class Traits, class Formulas>
__device__ __forceinline__ void attend(const AttentionProblem& problem, const AttentionMaps& maps,
                                       const Formulas& formulas) {
  using Layout = AttentionLayout<Traits>;
  // The shuffle tells the compiler that `warp` is the same in every lane.
  const int warp = __shfl_sync(all_lanes, threadIdx.x / 32, 0);
  const int busy_warps = 4 * problem.scheduler.work_slabs;
  if (warp == 0) {
    Layout::QueryPipeline::init(problem.scheduler.work_slabs, busy_warps);
    Layout::KeyPipeline::init(1, busy_warps);
    Layout::ValuePipeline::init(1, busy_warps);
    fence_barrier_init();
  } else if (warp == 1 && elect_one()) {
    prefetch_tensor_map(maps.k);
    prefetch_tensor_map(maps.q);
    prefetch_tensor_map(maps.v);
    prefetch_tensor_map(maps.out);
  }
  __syncthreads();

  if (warp >= Layout::warps) {
    warpgroup_release_registers<Layout::producer_registers>();
    if (warp == Layout::warps) AttentionProducer<Traits, Formulas>(problem, maps, formulas).run();
  } else {
    warpgroup_acquire_registers<Layout::consumer_registers>();
    if (warp < busy_warps) AttentionConsumer<Traits, Formulas>(problem, maps, formulas, warp).run();
  }
}

}  // namespace kb
