// Merges the results of attention over separate parts of a sequence's keys, and stores them. The
// order of the parts depends only on the sizes and the lengths, so every run gives the same bits.
#pragma once

#include "attention_decode_layout.cuh"
#include "attention_decode_schedule.cuh"
#include "compute_math.cuh"
#include "hopper.cuh"
#include "overlap.cuh"
#include "pack.cuh"

namespace kb {

// A running maximum starts here and not at -inf, so that subtracting it never gives NaN.
inline constexpr float lowest_score = -3.402823466e38f;

// Four columns of one head's result over some keys. Each key weighs exp(score - top).
struct AttentionPart {
  float2 softmax = {lowest_score,
                    0};          // `top`, which is near the largest score, and the sum of weights
  float4 values = {0, 0, 0, 0};  // the weighted sum

  // In memory, a head's part is a row of d + 4 floats: the values, and then the softmax.
  __device__ static AttentionPart load(const float* row, int d, int col) {
    return {*reinterpret_cast<const float2*>(row + d), *reinterpret_cast<const float4*>(row + col)};
  }

  __device__ void store(float* row, int d, int col) const {
    *reinterpret_cast<float4*>(row + col) = values;
    if (col == 0) *reinterpret_cast<float2*>(row + d) = softmax;
  }

  template <int Count>
  __device__ void merge(const AttentionPart (&others)[Count]) {
    float top = softmax.x;
#pragma unroll
    for (int i = 0; i < Count; ++i) top = fmaxf(top, others[i].softmax.x);
    const AttentionPart own = *this;
    *this = {{top, 0}};
    add(own);
#pragma unroll
    for (int i = 0; i < Count; ++i) add(others[i]);
  }

  // Merges in `load(i)` for every `stride`th i in [first, end), with `InFlight` loads at a time.
  template <int InFlight, class Load>
  __device__ void merge_range(int first, int end, int stride, Load load) {
#pragma unroll 1
    for (; first < end; first += InFlight * stride) {
      AttentionPart loaded[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i)
        if (first + i * stride < end) loaded[i] = load(first + i * stride);
      merge(loaded);
    }
  }

  __device__ AttentionPart shuffle_xor(int distance) const {
    const auto other = [&](float own) { return __shfl_xor_sync(all_lanes, own, distance); };
    return {{other(softmax.x), other(softmax.y)},
            {other(values.x), other(values.y), other(values.z), other(values.w)}};
  }

 private:
  __device__ void add(const AttentionPart& other) {
    const float weight = quick_exp(other.softmax.x - softmax.x);
    softmax.y += weight * other.softmax.y;
    values.x += weight * other.values.x;
    values.y += weight * other.values.y;
    values.z += weight * other.values.z;
    values.w += weight * other.values.w;
  }
};

// The outputs, and the scratch for the parts of split sequences
template <class Element>
struct DecodeResults {
  Element* out;
  float* lse;    // It may be null.
  float* parts;  // [team, 2, head, d + 4]
  int heads, d;

  // A team has at most two parts: one that continues a sequence, and then one that starts another.
  __device__ float* part_row(int team, bool starts_sequence, int head) const {
    return parts + ((2 * team + starts_sequence) * heads + head) * (d + 4);
  }

  // `whole` covers all the sequence's keys. If there are none, it gives zeros and an lse of -inf.
  __device__ void store(int sequence, int head, int col, const AttentionPart& whole) const {
    const long long at = static_cast<long long>(sequence) * heads + head;
    const float sum = whole.softmax.y;
    const float scale = sum == 0 ? 0 : quick_divide(1.0f, sum);
    const float4 values = whole.values;
    *reinterpret_cast<Pack<Element, 4>*>(out + at * d + col) = {
        {Element(values.x * scale), Element(values.y * scale), Element(values.z * scale),
         Element(values.w * scale)}};
    if (lse && col == 0) lse[at] = whole.softmax.x + logf(sum);
  }
};

// Calls `visit(row, col)` for this thread's four columns of some of `rows` rows, which the warps of
// all slices share out.
template <int D, class Visit>
__device__ __forceinline__ void share_rows(int rows, Visit visit) {
  constexpr int row_lanes = D / 4;
  constexpr int at_once = 32 / row_lanes;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = threadIdx.z * at_once + lane / row_lanes; row < rows; row += blockDim.z * at_once)
    visit(row, lane % row_lanes * 4);
}

// Merges the parts that a cluster's `blocks` have of one sequence. Block h % blocks gets the parts
// of a warp's head h, by st.async. The rows that receive them follow the slabs in shared memory.
template <class Traits, int D>
class ClusterMerge {
  using Layout = DecodeLayout<Traits, D>;

 public:
  __device__ ClusterMerge(Divisor blocks, int heads) : blocks_(blocks), heads_(heads) {}

  __device__ bool is_used() const { return Traits::has_clusters && blocks_.value > 1; }

  // All the cluster's threads call this, and then `cluster_wait` before they send.
  __device__ void start() const {
    if (threadIdx.z == 0 && Layout::lane() == 0) {
      received().init(1);
      received().arrive_expect_tx(own_heads() * blocks_.value *
                                  (D * sizeof(float) + sizeof(float2)));
      fence_barrier_init();
    }
    cluster_arrive_relaxed();
  }

  __device__ void send(int head, int col, const AttentionPart& part) const {
    const int owner = head - blocks_.divide(head) * blocks_.value;
    float* row = &inbox()(head - owner + cluster_rank(), 0);
    store_remote_async(owner, row + col, {part.values.x, part.values.y}, received());
    store_remote_async(owner, row + col + 2, {part.values.z, part.values.w}, received());
    if (col == 0) store_remote_async(owner, row + D, part.softmax, received());
  }

  // Calls `store(head, col, whole)` for the heads that this block owns.
  template <class Store>
  __device__ void finish(Store store) const {
    share_rows<D>(own_heads(), [&](int own, int col) {
      received().wait(0);
      AttentionPart whole;
      const int first = own * blocks_.value;
      whole.merge_range<8>(first, first + blocks_.value, 1,
                           [&](int row) { return AttentionPart::load(&inbox()(row, 0), D, col); });
      store(first + cluster_rank(), col, whole);
    });
  }

 private:
  __device__ int own_heads() const {
    return blocks_.divide(heads_ + blocks_.value - 1 - cluster_rank());
  }

  __device__ typename Layout::Parts inbox() const {
    const int warp_rows = blocks_.divide(Layout::warp_heads + blocks_.value - 1) * blocks_.value;
    return Layout::parts(Layout::slab(0, Layout::warps())).from(Layout::warp(0) * warp_rows, 0);
  }

  // It lies in the padding of the first row, after the softmax.
  __device__ MBarrier received() const {
    return {reinterpret_cast<unsigned long long&>(inbox()(0, D + 2))};
  }

  Divisor blocks_;
  int heads_;
};

// The body of the second kernel, which finishes the split sequences. Along y, its grid has a block
// for each sequence or for each team but the last, whichever are fewer. Along x, it has
// `part_lanes` threads for each four columns of each head. Those share the parts, in one warp.
template <class Element>
__device__ __forceinline__ void merge_split_sequences(const DecodeBatch& batch,
                                                      const DecodeResults<Element>& results,
                                                      int part_lanes) {
#if __CUDA_ARCH__ >= 900
  launch_dependent_grids();
#endif
  // The lengths may be read before the wait: the first kernel lets this one start only after its
  // own wait for whatever wrote them.
  const BalancedSchedule schedule(batch);
  const bool is_by_sequence = batch.size < batch.teams.value;
  const SequenceStart start = is_by_sequence
                                  ? schedule.start_of(blockIdx.y)
                                  : schedule.sequence_at(schedule.run_start(blockIdx.y + 1) - 1);
  const int first_team = schedule.team_of(start.step);
  const int parts = schedule.team_of(schedule.after(start).step - 1) - first_team + 1;

  const unsigned lane = threadIdx.x % 32;
  const unsigned col_lanes = 32u / part_lanes;
  const unsigned warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const unsigned element = 4 * (warp * col_lanes + lane % col_lanes);
  const int head = element / results.d;
  const int col = element % results.d;
  const int first_part = lane / col_lanes;
  const float* first_row = results.part_row(first_team, false, head);
  const unsigned half_team = results.part_row(0, true, 0) - results.parts;

  // Lanes that shuffle with one another have the same head, so they leave together. One block must
  // wait even if it is idle, since the kernel after this one waits only for this one.
  const bool is_idle =
      parts == 1 || head >= results.heads || !(is_by_sequence || first_team == blockIdx.y);
  if (is_idle && blockIdx.x + blockIdx.y > 0) return;
  wait_for_stream();
  if (is_idle) return;

  AttentionPart whole;
  whole.merge_range<8>(first_part, parts, part_lanes, [&](int part) {
    // The sequence starts in its first team's second half, and goes on in the others' first.
    return AttentionPart::load(first_row + max(2 * part, 1) * half_team, results.d, col);
  });
#pragma unroll 1
  for (int distance = col_lanes; distance < 32; distance *= 2)
    whole.merge({whole.shuffle_xor(distance)});
  if (first_part == 0) results.store(start.sequence, head, col, whole);
}

}  // namespace kb
