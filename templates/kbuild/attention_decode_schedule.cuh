// Divides the keys of kbuild/attention_decode.cuh among the blocks, from the lengths on the device.
//
// A step is as many keys of one sequence as a block takes at a time. The steps of all sequences are
// laid end to end, and each team gets an equal run of them, as in Stream-K. A team has blocks for
// all the heads, so those read the same pages at the same time. A sequence that the end of a run
// splits has a part in each of several teams, and a second kernel merges those.
//
// A small cache is read too soon for that to pay. There each sequence has a fixed number of teams
// to itself. Their blocks form clusters, and merge their parts in shared memory.
//
// A run and a cursor stay within the batch even if the lengths change while they are being read.
#pragma once

#include "warp.cuh"

namespace kb {

// Divides a number below 2^31 with one multiplication. Where `power` is `value` rounded up to a
// power of two, `multiplier` is 2^31 * power / value, rounded up.
struct Divisor {
  int value;
  unsigned multiplier;

  __device__ int divide(int number) const {
    return __umulhi(2u * number, multiplier) >> (32 - __clz(value - 1));
  }
};

struct DecodeBatch {
  const int* lengths;
  int size;
  int capacity;   // the keys that a row of the block table has room for
  int step_keys;  // a power of two
  Divisor teams;
  Divisor sequence_teams;  // for each sequence, or 0 to balance the whole batch

  __device__ int length(int sequence) const { return min(lengths[sequence], capacity); }

  // An empty sequence has a step too, so that some team writes its zeros.
  __device__ int steps(int sequence) const {
    return ((max(length(sequence), 1) - 1) >> (31 - __clz(step_keys))) + 1;
  }
};

// A sequence, and the number of its first step among those of the whole batch
struct SequenceStart {
  int sequence;
  int step;
};

// The runs of a balanced batch. Each warp works them out for itself. All its lanes must make each
// call together.
class BalancedSchedule {
 public:
  // Each lane counts the steps of some neighbouring sequences, and a scan adds those up.
  __device__ explicit BalancedSchedule(const DecodeBatch& batch) : batch_(batch) {
    const int lane = threadIdx.x % 32;
    const int first = lane * sequences_per_lane();
    const int end = min(first + sequences_per_lane(), batch.size);
    int own = 0;
#pragma unroll 1
    for (int sequence = first; sequence < end; sequence += 4) {
      // These loads have no branch between them, so they are all in flight together.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int steps = batch.steps(min(sequence + i, end - 1));
        own += sequence + i < end ? steps : 0;
      }
    }
    steps_ = __reduce_add_sync(all_lanes, own);
    run_steps_ = batch.teams.divide(steps_ - 1) + 1;
    int so_far = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= batch.size) break;
      const int earlier = __shfl_up_sync(all_lanes, so_far, distance);
      if (lane >= distance) so_far += earlier;
    }
    lane_start_ = first < end ? so_far - own : steps_;
  }

  __device__ int steps() const { return steps_; }
  __device__ int run_start(int team) const { return min(team * run_steps_, steps_); }
  __device__ int team_of(int step) const { return unsigned(step) / run_steps_; }

  // Returns the start of the sequence that has `step`, which must be less than `steps()`.
  __device__ SequenceStart sequence_at(int step) const {
    SequenceStart start = lane_start(__popc(__ballot_sync(all_lanes, lane_start_ <= step)) - 1);
#pragma unroll 1
    while (start.sequence + 1 < batch_.size) {
      const SequenceStart next = after(start);
      if (next.step > step) break;
      start = next;
    }
    return start;
  }

  __device__ SequenceStart start_of(int sequence) const {
    SequenceStart start = lane_start(sequence / sequences_per_lane());
#pragma unroll 1
    while (start.sequence < sequence) start = after(start);
    return start;
  }

  __device__ SequenceStart after(SequenceStart start) const {
    return {start.sequence + 1, start.step + batch_.steps(start.sequence)};
  }

 private:
  __device__ int sequences_per_lane() const { return (batch_.size + 31u) / 32; }
  __device__ SequenceStart lane_start(int lane) const {
    return {lane * sequences_per_lane(), __shfl_sync(all_lanes, lane_start_, lane)};
  }

  const DecodeBatch& batch_;
  int steps_;
  int run_steps_;
  int lane_start_;  // the first step of this lane's sequences
};

// A team's steps: `steps` of them from the step `first` of `sequence` on
struct DecodeRun {
  int sequence, first, steps;
};

// All the warp's lanes must call this together. In a balanced batch, the last teams may get no
// step.
__device__ __forceinline__ DecodeRun run_of(const DecodeBatch& batch, int team) {
  if (batch.sequence_teams.value > 0) {
    const int sequence = batch.sequence_teams.divide(team);
    const int steps = batch.steps(sequence);
    const int run_steps = batch.sequence_teams.divide(steps - 1) + 1;
    const int first = (team - sequence * batch.sequence_teams.value) * run_steps;
    // A team past the end takes a step with no keys, because its cluster expects a part from it.
    return {sequence, first, max(min(steps - first, run_steps), 1)};
  }
  const BalancedSchedule schedule(batch);
  const int first = schedule.run_start(team);
  if (first == schedule.steps()) return {};
  const SequenceStart start = schedule.sequence_at(first);
  return {start.sequence, first - start.step, schedule.run_start(team + 1) - first};
}

// A StepCursor walks along the steps, from one sequence into the next.
class StepCursor {
 public:
  int sequence;
  int key;  // the step's first
  int length;

  __device__ StepCursor(const DecodeBatch& batch, const DecodeRun& run)
      : sequence(run.sequence),
        key(run.first * batch.step_keys),
        length(max(batch.length(run.sequence), 0)) {
    load_next_length(batch);
  }

  // Returns whether that has ended the sequence.
  __device__ bool advance(const DecodeBatch& batch) {
    key += batch.step_keys;
    if (key < length) return false;
    sequence = min(sequence + 1, batch.size - 1);
    key = 0;
    length = max(min(next_length_, batch.capacity), 0);
    load_next_length(batch);
    return true;
  }

 private:
  // It is loaded a sequence early, because a load may queue behind the copies in flight.
  __device__ void load_next_length(const DecodeBatch& batch) {
    next_length_ = batch.lengths[min(sequence + 1, batch.size - 1)];
  }

  int next_length_;
};

}  // namespace kb
