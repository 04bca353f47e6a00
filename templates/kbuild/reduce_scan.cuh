// One thread's pass over its share of a reduction's inputs.
//
// A Problem (see reduction.cu.j2) supplies Op, width, unroll and columns; each(f), which calls f on
// every Input; fetch(f), which gathers f's packs into a Loaded; and before(loaded, i).
#pragma once

#include "pack.cuh"

namespace kb {

// The middle axis of a row-major [outer, length, inner] array is reduced.
struct Extents {
  long long outer, length, inner;
};

// An input that has some of the three axes, and is broadcast along the others. Packs of N run
// along the inner axis for a reduction of Columns, and else along the reduced one.
template <class T, int N, bool Columns, bool Outer, bool Along, bool Inner>
struct Input {
  static constexpr bool contiguous = Columns ? Inner : Along;
  static constexpr bool read_once = Outer && Along && Inner;
  const T* data;

  __device__ long long stride(Extents extents) const {
    return Columns && Inner ? extents.inner : 1;
  }

  __device__ void seek(Extents extents, long long outer, long long along, long long inner) {
    const long long row = (Outer ? outer : 0) * (Along ? extents.length : 1) + (Along ? along : 0);
    data += row * stride(extents) + (Inner ? inner : 0);
  }

  __device__ unsigned misalignment() const {
    return contiguous ? elements_to_alignment<N>(data) : 0;
  }

  // The pack at `along`, of which `count` elements exist. The rest repeat the first.
  template <bool Aligned>
  __device__ Pack<T, N> load(Extents extents, unsigned along, int count) const {
    const T* first = data + (Along ? along * stride(extents) : 0);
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

// Loads at start, start + step, ... below `stop`, several at a time, and gives each to `use` in
// turn.
template <bool Aligned, class Problem, class Use>
__device__ __forceinline__ void stream(const Problem& problem, Extents extents, unsigned start,
                                       unsigned stop, unsigned step, int count, Use use) {
  constexpr int depth = Aligned ? Problem::unroll : Problem::width > 4 ? 1 : 2;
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

// The state of one lane's share of the `count` elements of a row from `begin`.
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
  const unsigned head = min(skip, count), tail = (count - head) % width, stop = count - tail;

  if (head && lane == 0) add_part(0, head);
  if (aligned)
    stream<true>(problem, extents, head + lane * width, stop, lanes * width, width, add_pack);
  else
    stream<false>(problem, extents, head + lane * width, stop, lanes * width, width, add_pack);
  if (tail && lane == lanes - 1) add_part(stop, tail);
  return state;
}

// Adds to `states` every `step`th of the `count` rows from `begin`, for `valid` columns from
// `column`.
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
