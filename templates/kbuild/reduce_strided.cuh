// This adapts a reduction's `Problem` to inputs whose rows are not next to each other. Each thread
// takes the same elements in the same order as for dense inputs, so the results have the same bits.
#pragma once

#include <kbuild/reduce.cuh>

namespace kb {

// These are an input's strides, in elements. Each is 0 if the input is broadcast along that axis.
struct InputStrides {
  long long outer;
  long long reduced;  // also 0 if the input has no inner axis, since this one is then contiguous
};

// A StridedInput stands for an Input of reduce_scan.cuh, whose packs have N elements.
template <class Dense, int N>
struct StridedInput {
  static constexpr bool contiguous = Dense::contiguous;
  Dense& dense;
  InputStrides strides;

  // A dense input steps along the reduced axis by the length of the inner axis.
  __device__ Extents padded(Extents extents) const {
    return {extents.outer, extents.length, strides.reduced};
  }

  __device__ void seek(Extents extents, long long outer, long long along, long long inner) {
    dense.data += outer * strides.outer;
    dense.seek(padded(extents), 0, along, inner);
  }

  // A pack of columns counts as aligned only if it is so in every row.
  __device__ unsigned misalignment() const {
    return strides.reduced % N == 0 ? dense.misalignment() : 1;
  }

  template <bool Aligned>
  __device__ auto load(Extents extents, unsigned along, int count) const {
    return dense.template load<Aligned>(padded(extents), along, count);
  }
};

// `strides` lists the inputs in the order in which the dense problem visits them.
template <class Dense, int Inputs>
struct WithStridedInputs : Dense {
  InputStrides strides[Inputs];

  template <class F>
  __device__ void each(F f) {
    int next = 0;
    Dense::each([&](auto& input) {
      auto strided = with_strides(input, strides[next++]);
      f(strided);
    });
  }

  template <class F>
  __device__ typename Dense::Loaded fetch(F f) const {
    int next = 0;
    return Dense::fetch([&](auto input) { return f(with_strides(input, strides[next++])); });
  }

 private:
  template <class Input>
  __device__ static StridedInput<Input, Dense::width> with_strides(Input& input, InputStrides own) {
    return {input, own};
  }
};

}  // namespace kb
