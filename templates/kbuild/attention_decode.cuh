// Attention of one query token for each sequence, over a paged cache of keys and values.
//
// Its speed is that of memory. In each step, every warp copies a slab with cp.async: the keys and
// values of 16 tokens for one key head. Rows past the sequence's length are filled with zeros and
// never read, and neither are their entries in the block table. The products are transposed, so
// that the query heads of a key head are the columns of an mma.sync, eight to a warp. Each warp
// keeps an online softmax of its own, and the block merges those where the sequence or its run of
// steps ends.
//
// `Traits` has the `Element` type, the pipeline's `stages`, `evicts_first`, `has_clusters`, and the
// instruction `mma`.
#pragma once

#include "attention_decode_layout.cuh"
#include "attention_decode_merge.cuh"
#include "bulk_prefetch.cuh"
#include "ldmatrix.cuh"

namespace kb {

template <class Element>
struct PagedCache {
  const Element* data;
  long long page_stride, token_stride, head_stride;
};

template <class Element>
struct DecodeInputs {
  const Element* q;
  long long q_sequence_stride, q_head_stride;
  PagedCache<Element> k, v;
  const int* block_table;
  long long table_stride;
  unsigned pages;
  Divisor page_size;
  int group;  // the query heads of a key head
  float scale;
  int early_steps;  // A block prefetches so many before it waits for the kernel ahead.
};

// A SlabLoader copies this warp's slab of each step, ahead of the steps that are being computed.
template <class Traits, int D>
class SlabLoader {
  using Element = typename Traits::Element;
  using Layout = DecodeLayout<Traits, D>;

 public:
  __device__ SlabLoader(const DecodeInputs<Element>& inputs, const DecodeBatch& batch,
                        const StepCursor& first, int steps)
      : inputs_(inputs), batch_(batch), cursor_(first), steps_left_(steps) {
    look_up_page();
  }

  // Commits one group of copies, which is empty after the last step.
  __device__ __forceinline__ void load_next() {
    if (steps_left_ > 0) {
      const int rows = cursor_.length - slab_start();
      const Element* own_row = row_address(page_, token_);
      // If the address were computed later, keeping the old page would mean waiting for the new.
      asm volatile("" : "+l"(own_row));
      advance();
      if (rows > 0) copy_slab(own_row, rows);
      state_.advance();
    }
    commit_copies();
  }

  // Brings all the slabs into L2, in place of copying them. The block table may hold anything.
  __device__ __forceinline__ void prefetch_all() {
    constexpr int in_flight = 4;  // loads from the table
#pragma unroll 1
    while (steps_left_ > 0) {
      unsigned pages[in_flight], tokens[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        pages[i] = steps_left_ > 0 && has_key() ? page_ : inputs_.pages;
        tokens[i] = token_;
        advance();
      }
#pragma unroll
      for (int i = 0; i < in_flight; ++i)
        if (pages[i] < inputs_.pages)
          bulk_prefetch_to_l2(row_address(pages[i], tokens[i]), D * sizeof(Element));
    }
  }

 private:
  __device__ void advance() {
    if (--steps_left_ <= 0) return;
    cursor_.advance(batch_);
    look_up_page();
  }

  __device__ unsigned key() const { return slab_start() + Layout::lane() % Layout::slab_keys; }
  __device__ bool has_key() const { return key() < unsigned(cursor_.length); }
  __device__ int slab_start() const { return cursor_.key + Layout::slab_start(Layout::sharer()); }

  // Lanes r and 16 + r find row r of the keys and of the values, so a page may have any size. They
  // do so a step early, which hides the block table's latency.
  __device__ void look_up_page() {
    const int* pages = inputs_.block_table + cursor_.sequence * inputs_.table_stride;
    const int entry = inputs_.page_size.divide(key());
    token_ = key() - entry * inputs_.page_size.value;
    page_ = has_key() ? pages[entry] : 0;
  }

  __device__ const Element* row_address(unsigned page, unsigned token) const {
    const PagedCache<Element> cache = Layout::lane() < Layout::slab_keys ? inputs_.k : inputs_.v;
    return cache.data + page * cache.page_stride + token * cache.token_stride +
           Layout::kv_head() * cache.head_stride;
  }

  // Each instruction of the warp copies a line of 128 bytes from each of four rows.
  __device__ __forceinline__ void copy_slab(const Element* own_row, int rows) const {
    const int slab = Layout::slab(state_.stage, Layout::warp());
    const int col = Layout::lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < 2 * Layout::slab_keys; i += 4) {
      const auto to = i < Layout::slab_keys ? Layout::keys(slab) : Layout::values(slab);
      const int row = i % Layout::slab_keys + Layout::lane() / 8;
      const auto* from = reinterpret_cast<const Element*>(__shfl_sync(
          all_lanes, reinterpret_cast<unsigned long long>(own_row), i + Layout::lane() / 8));
#pragma unroll
      for (int panel = 0; panel < D; panel += Layout::panel_cols)
        copy(Layout::at(to, row, panel, col), from + panel + col, row >= rows);
    }
  }

  __device__ __forceinline__ static void copy(void* to, const void* from, int is_zeros) {
    if constexpr (Traits::evicts_first)
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %2, 0;"
          " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(
              shared_address(to)),
          "l"(from), "r"(is_zeros), "l"(CachePolicy(true).bits)
          : "memory");
    else
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %2, 0;"
          " cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(shared_address(to)),
          "l"(from), "r"(is_zeros)
          : "memory");
  }

  const DecodeInputs<Element>& inputs_;
  const DecodeBatch& batch_;
  StepCursor cursor_;
  PipelineState<Traits::stages> state_;
  int steps_left_;
  unsigned page_, token_;
};

// One warp's online softmax of up to eight query heads. As in an mma.sync's accumulators, a thread
// has two neighbouring heads, and one row in every eight: a key of the scores, or an element of the
// result.
//
// A head's top follows its largest score only once that is `slack` ahead, so most slabs need no
// shuffles and no rescaling.
template <class Traits, int D>
class WarpAttention {
  static constexpr float slack = 5;
  using Element = typename Traits::Element;
  using Layout = DecodeLayout<Traits, D>;

 public:
  // The warp's `heads` queries start at `q`. Its other columns are zeros.
  __device__ __forceinline__ WarpAttention(const Element* q, long long head_stride, int heads) {
    const int head = Layout::lane() / 4;
    const auto* pairs = reinterpret_cast<const unsigned*>(q + head * head_stride);
#pragma unroll
    for (int i = 0; i < D / 8; ++i) q_[i] = head < heads ? pairs[4 * i + Layout::lane() % 4] : 0;
  }

  // Takes in the first `keys` keys of a slab, or all if it has fewer.
  __device__ __forceinline__ void attend(int slab, int keys, float scale) {
    float scores[4];
    multiply_keys(scores, Layout::keys(slab));
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = row(i / 2) < keys ? scores[i] * scale : -infinity();
    const float largest[] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (__any_sync(all_lanes, largest[0] > top_[0] + slack || largest[1] > top_[1] + slack)) {
#pragma unroll
      for (int i = 0; i < 2; ++i) raise_top(i, largest[i]);
    }
    const unsigned weights[] = {weigh(scores[0], scores[1]), weigh(scores[2], scores[3])};
    multiply_values(weights, Layout::values(slab));
  }

  __device__ __forceinline__ void store(const typename Layout::Parts& parts) const {
    const auto own = parts.from(head(0), row(0));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float total = join_rows(total_[i], [](float a, float b) { return a + b; });
      if (row(0) == 0) own.template pack<2>(i, D) = {{top_[i], total}};
#pragma unroll
      for (int j = 0; j < D / 8; ++j) own(i, 8 * j) = sums_[2 * j + i];
    }
  }

 private:
  __device__ static int head(int i) { return Layout::lane() % 4 * 2 + i; }
  __device__ static int row(int i) { return 8 * i + Layout::lane() / 4; }

  // Reduces over the lanes that have the same heads.
  template <class Join>
  __device__ __forceinline__ static float join_rows(float value, Join join) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2)
      value = join(value, __shfl_xor_sync(all_lanes, value, distance));
    return value;
  }

  __device__ __forceinline__ void multiply_keys(float (&scores)[4],
                                                const typename Layout::Rows& keys) const {
    const unsigned lane = Layout::lane();
    float chains[2][4] = {};  // Two chains of dependent products take half the time of one.
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      unsigned pairs[4];
      ldmatrix_x4<false>(pairs,
                         Layout::at(keys, lane % 16, i / 4 * 64, i % 4 * 16 + lane / 16 * 8));
      Traits::mma(chains[i % 2], pairs, q_ + 2 * i);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = chains[0][i] + chains[1][i];
  }

  // Each head decides for itself, so that its result does not depend on the others.
  __device__ __forceinline__ void raise_top(int i, float largest) {
    largest = join_rows(largest, [](float a, float b) { return fmaxf(a, b); });
    const float top = largest > top_[i] + slack ? largest : top_[i];
    const float rescale = quick_exp(top_[i] - top);
    top_[i] = top;
    total_[i] *= rescale;
#pragma unroll
    for (int j = 0; j < D / 8; ++j) sums_[2 * j + i] *= rescale;
  }

  // Turns one key's scores for the thread's two heads into a register of the weights' fragment.
  __device__ __forceinline__ unsigned weigh(float first, float second) {
    first = quick_exp(first - top_[0]);
    second = quick_exp(second - top_[1]);
    total_[0] += first;
    total_[1] += second;
    return movmatrix(round_pair<Element>(first, second));
  }

  __device__ __forceinline__ void multiply_values(const unsigned (&weights)[2],
                                                  const typename Layout::Rows& values) {
    const unsigned lane = Layout::lane();
#pragma unroll
    for (int i = 0; i < D / 16; ++i) {
      unsigned pairs[4];
      ldmatrix_x4<true>(pairs, Layout::at(values, lane / 16 * 8 + lane % 8, i / 4 * 64,
                                          i % 4 * 16 + lane / 8 % 2 * 8));
      Traits::mma(sums_ + 4 * i, pairs, weights);
    }
  }

  unsigned q_[D / 8];
  float sums_[D / 4] = {};
  float top_[2] = {lowest_score, lowest_score};
  float total_[2] = {};  // of this thread's weights
};

// The body of the first kernel. It stores each sequence's result, or its parts if they are left to
// the second kernel.
template <class Traits, int D>
class DecodeAttention {
  using Element = typename Traits::Element;
  using Layout = DecodeLayout<Traits, D>;
  using Attention = WarpAttention<Traits, D>;

 public:
  __device__ __forceinline__ static void run(const DecodeInputs<Element>& inputs,
                                             const DecodeBatch& batch,
                                             const DecodeResults<Element>& results) {
    const int team = blockIdx.z;
    const int first_head = Layout::kv_head() * inputs.group + Layout::first_in_group();
    const int heads = clamp(inputs.group - Layout::first_in_group(), 0, Layout::warp_heads);
    const ClusterMerge<Traits, D> cluster(batch.sequence_teams, heads);
    if (Layout::warp() == 0) prefetch_indices(inputs, batch);
    if (cluster.is_used()) cluster.start();
    if (inputs.early_steps > 0) prefetch_run(inputs, batch, first_head, heads);
    wait_for_stream();

    const DecodeRun run = run_of(batch, team);
    if (run.steps == 0) return;
    StepCursor cursor(batch, run);
    SlabLoader<Traits, D> loader(inputs, batch, cursor, run.steps);
#pragma unroll 1
    for (int i = 0; i < Traits::stages - 1; ++i) loader.load_next();

    PipelineState<Traits::stages> state;
    int steps_left = run.steps;
#pragma unroll 1
    do {
      const int sequence = cursor.sequence;
      const bool has_start = cursor.key == 0;
      Attention attention(
          inputs.q + sequence * inputs.q_sequence_stride + first_head * inputs.q_head_stride,
          inputs.q_head_stride, heads);
      int stage;
      bool has_end;
#pragma unroll 1
      do {
        stage = state.stage;
        state.advance();
        wait_for_copies<Traits::stages - 2>();
        __syncthreads();  // This stage is full, and the one before it is free.
        loader.load_next();
        if (heads > 0) attend_step(attention, stage, cursor.length - cursor.key, inputs.scale);
        has_end = cursor.advance(batch);
      } while (--steps_left > 0 && !has_end);

      if (cluster.is_used()) cluster_wait();  // A cluster's run has only one sequence.
      merge_slices(attention, stage, heads, [&](int head, int col, const AttentionPart& part) {
        if (cluster.is_used())
          cluster.send(head, col, part);
        else if (has_start && has_end)
          results.store(sequence, first_head + head, col, part);
        else
          part.store(results.part_row(team, has_start, first_head + head), D, col);
      });
    } while (steps_left > 0);

    if (cluster.is_used())
      cluster.finish([&](int head, int col, const AttentionPart& whole) {
        results.store(run.sequence, first_head + head, col, whole);
      });
  }

 private:
  // The first copy waits for a length and then for a page's number. So while the kernel ahead ends,
  // one warp of each block brings some of those into L2, from the start of the table's rows on.
  __device__ static void prefetch_indices(const DecodeInputs<Element>& inputs,
                                          const DecodeBatch& batch) {
    constexpr unsigned sector = 32 / sizeof(int);
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = 32 * block + Layout::lane();
    if (thread * sector < batch.size) prefetch_to_l2(batch.lengths + thread * sector);
    const long long entry = thread / batch.size * sector;
    if (entry * inputs.page_size.value < batch.capacity)
      prefetch_to_l2(inputs.block_table + thread % batch.size * inputs.table_stride + entry);
  }

  // The kernel ahead may still be writing the lengths and the table, so this run is a guess. If
  // it is wrong, nothing is lost but the prefetches.
  __device__ __forceinline__ static void prefetch_run(const DecodeInputs<Element>& inputs,
                                                      const DecodeBatch& batch, int first_head,
                                                      int heads) {
    const DecodeRun guess = run_of(batch, blockIdx.z);
    if (guess.steps == 0) return;
    constexpr int lines = D / 64;  // in a query
    const int head = Layout::lane() / lines;
    if (head < heads)
      prefetch_to_l2(inputs.q + guess.sequence * inputs.q_sequence_stride +
                     (first_head + head) * inputs.q_head_stride + Layout::lane() % lines * 64);
    const int steps = min(guess.steps, inputs.early_steps);
    SlabLoader<Traits, D>(inputs, batch, StepCursor(batch, guess), steps).prefetch_all();
  }

  // The sequence has `keys` keys from the start of the step on.
  __device__ __forceinline__ static void attend_step(Attention& attention, int stage, int keys,
                                                     float scale) {
#pragma unroll 1
    for (int i = 0; i < Layout::sharers() && Layout::slab_start(i) < keys; ++i)
      attention.attend(Layout::slab(stage, Layout::warp(threadIdx.z, i)),
                       keys - Layout::slab_start(i), scale);
  }

  // The block's warps that have the same heads merge their results, in a stage that they have read.
  template <class Store>
  __device__ __forceinline__ static void merge_slices(const Attention& attention, int stage,
                                                      int heads, Store store) {
    __syncthreads();
    attention.store(Layout::parts(Layout::slab(stage, Layout::warp())));
    __syncthreads();
    share_rows<D>(heads, [&](int head, int col) {
      AttentionPart part;
      part.merge_range<4>(0, blockDim.z, 1, [&](int slice) {
        const auto parts = Layout::parts(Layout::slab(stage, Layout::warp(slice)));
        return AttentionPart::load(&parts(head, 0), D, col);
      });
      store(head, col, part);
    });
  }
};

}  // namespace kb
