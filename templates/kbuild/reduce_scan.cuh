// These functions make one thread's serial pass over its share of a reduction's inputs.
//
// reduction.cu.j2 writes the `Problem` that they take. It has:
//
//   Op                        the operation, from reduce_ops.cuh
//   width                     the elements in one pack
//   unroll                    how many aligned packs a thread keeps in flight
//   columns                   whether there is an inner axis, so that columns are reduced
//   Loaded                    one pack of every input
//   each(f)                   calls f on every Input
//   fetch(f)                  returns the Loaded that has f(input) for every Input
//   before(loaded, i)         returns the recipe's `before` of element i of the packs
//   store(at, state, length)  applies the recipe's `after`, and writes output number `at`
#pragma once

#include "pack.cuh"

namespace kb {

// The middle axis of a row-major [outer, length, inner] array is reduced.
struct Extents {
  long long outer, length, inner;
};

// An Input has some of the three axes, and is broadcast along the others. Its packs of N run along
// the inner axis if `Columns`, and otherwise along the reduced axis.
template <class T, int N, bool Columns, bool HasOuter, bool HasReduced, bool HasInner>
struct Input {
  static constexpr bool contiguous = Columns ? HasInner : HasReduced;
  static constexpr bool read_once = HasOuter && HasReduced && HasInner;
  const T* data;

  // Returns the distance between neighbours along the reduced axis.
  __device__ long long stride(Extents extents) const {
    return Columns && HasInner ? extents.inner : 1;
  }

  // Moves `data` to the element at [outer, along, inner].
  __device__ void seek(Extents extents, long long outer, long long along, long long inner) {
    const long long first_row = (HasOuter ? outer : 0) * (HasReduced ? extents.length : 1);
    const long long row = first_row + (HasReduced ? along : 0);
    data += row * stride(extents) + (HasInner ? inner : 0);
  }

  // Returns how many elements lie before the next aligned pack.
  __device__ unsigned misalignment() const {
    return contiguous ? elements_to_alignment<N>(data) : 0;
  }

  // Loads the pack at `along`. Only `count` of its elements exist, and the rest repeat the first.
  template <bool Aligned>
  __device__ Pack<T, N> load(Extents extents, unsigned along, int count) const {
    const T* first = data + (HasReduced ? along * stride(extents) : 0);
    if constexpr (contiguous && Aligned) {
      if constexpr (read_once)
        return load_once<N>(first);
      else
        return *reinterpret_cast<const Pack<T, N>*>(first);
    } else {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack.item[i] = first[contiguous && i < count ? i : 0];
      return pack;
    }
  }
};

// Loads the packs at start, start + step, ... below `stop`, and calls use(loaded, position) on each
// in turn. It issues `depth` loads before it uses any, so that their latencies overlap.
template <bool Aligned, class Problem, class Use>
__device__ __forceinline__ void stream(const Problem& problem, Extents extents, unsigned start,
                                       unsigned stop, unsigned step, int count, Use use) {
  // A misaligned pack is already one load for each element.
  constexpr int misaligned_depth = Problem::width > 4 ? 1 : 2;
  constexpr int depth = Aligned ? Problem::unroll : misaligned_depth;
  const auto fetch = [&](unsigned at) {
    return problem.fetch(
        [&](auto input) { return input.template load<Aligned>(extents, at, count); });
  };
  unsigned at = start;
#pragma unroll 1
  for (; at + (depth - 1) * step < stop; at += depth * step) {
    typename Problem::Loaded loaded[depth];
#pragma unroll
    for (int i = 0; i < depth; ++i) loaded[i] = fetch(at + i * step);
#pragma unroll
    for (int i = 0; i < depth; ++i) use(loaded[i], at + i * step);
  }
  if constexpr (depth > 1) {
    if (at >= stop) return;
    typename Problem::Loaded loaded[depth - 1] = {};
#pragma unroll
    for (int i = 0; i < depth - 1; ++i)
      if (at + i * step < stop) loaded[i] = fetch(at + i * step);
#pragma unroll
    for (int i = 0; i < depth - 1; ++i)
      if (at + i * step < stop) use(loaded[i], at + i * step);
  }
}

// Returns the state of one lane's share of the `count` elements of a row that start at `begin`.
//
// Where order matters, a lane gets the same elements whatever the row's address, so that a sum's
// bits do not depend on where the row lies. Other operations skip to an aligned address first.
template <class Problem>
__device__ __forceinline__ typename Problem::Op::State scan_row(Problem problem, Extents extents,
                                                                long long row, long long begin,
                                                                unsigned count, unsigned lane,
                                                                unsigned lanes) {
  using Op = typename Problem::Op;
  constexpr int width = Problem::width;
  typename Op::State state = Op::empty();
  const auto add = [&](const typename Problem::Loaded& loaded, unsigned at, int valid) {
    typename Op::Value items[width];
#pragma unroll
    for (int i = 0; i < width; ++i) {
      const typename Op::Value item = problem.before(loaded, i);
      items[i] = i < valid ? item : Op::neutral();
    }
    Op::add(state, items, static_cast<unsigned>(begin) + at);
  };
  const auto add_part = [&](unsigned at, int valid) {
    add(problem.fetch([&](auto input) { return input.template load<false>(extents, at, valid); }),
        at, valid);
  };
  const auto add_pack = [&](const typename Problem::Loaded& loaded, unsigned at) {
    add(loaded, at, width);
  };

  unsigned skip = 0;
  bool aligned = true;
  problem.each([&](auto& input) {
    input.seek(extents, row, begin, 0);
    if (Op::any_order) skip = max(skip, input.misalignment());
  });
  problem.each([&](auto& input) { aligned &= !input.contiguous || input.misalignment() == skip; });
  // The row is a head of fewer elements than a pack, whole packs up to `stop`, and a tail.
  const unsigned head = min(skip, count);
  const unsigned tail = (count - head) % width;
  const unsigned stop = count - tail;

  if (head && lane == 0) add_part(0, head);
  if (aligned)
    stream<true>(problem, extents, head + lane * width, stop, lanes * width, width, add_pack);
  else
    stream<false>(problem, extents, head + lane * width, stop, lanes * width, width, add_pack);
  if (tail && lane == lanes - 1) add_part(stop, tail);
  return state;
}

// Adds one pack of columns to `states`. The pack starts at `column`, and `valid` of its columns
// exist. Of the `count` rows that start at `begin`, this thread takes first, first + step, ...
template <class Problem>
__device__ __forceinline__ void scan_columns(
    Problem problem, Extents extents, long long outer, long long column, int valid, long long begin,
    unsigned count, unsigned first, unsigned step,
    typename Problem::Op::State (&states)[Problem::width]) {
  using Op = typename Problem::Op;
  const auto add = [&](const typename Problem::Loaded& loaded, unsigned at) {
#pragma unroll
    for (int i = 0; i < Problem::width; ++i) {
      const typename Op::Value items[] = {problem.before(loaded, i)};
      Op::add(states[i], items, static_cast<unsigned>(begin) + at);
    }
  };
  bool aligned = extents.inner % Problem::width == 0;
  problem.each([&](auto& input) {
    input.seek(extents, outer, begin, column);
    aligned &= input.misalignment() == 0;
  });
  if (aligned)
    stream<true>(problem, extents, first, count, step, valid, add);
  else
    stream<false>(problem, extents, first, count, step, valid, add);
}

}  // namespace kb
