// CUB's row reductions of f32, callable from Python. With a null `temp`, they only set `bytes`.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/tabulate_output_iterator.h>
#include <thrust/iterator/transform_iterator.h>
#include <cub/cub.cuh>

namespace {

struct RowStart {
  int cols;
  __host__ __device__ int operator()(int row) const { return row * cols; }
};

// Stores CUB's pair as the two outputs that the recipe has, with no second kernel.
struct StorePair {
  float* values;
  long long* indices;
  __device__ void operator()(long long row, cub::KeyValuePair<int, float> pair) const {
    values[row] = pair.value;
    indices[row] = pair.key;
  }
};

auto row_starts(int cols) {
  return thrust::make_transform_iterator(thrust::make_counting_iterator(0), RowStart{cols});
}

}  // namespace

extern "C" int row_max(void* temp, size_t* bytes, int rows, int cols, cudaStream_t stream,
                       const float* x, float* values, long long* indices) {
  if (rows == 1) return cub::DeviceReduce::ArgMax(temp, *bytes, x, values, indices, cols, stream);
  const auto pairs = thrust::make_tabulate_output_iterator(StorePair{values, indices});
  const auto starts = row_starts(cols);
  return cub::DeviceSegmentedReduce::ArgMax(temp, *bytes, x, pairs, rows, starts, starts + 1,
                                            stream);
}

extern "C" int row_sum(void* temp, size_t* bytes, int rows, int cols, cudaStream_t stream,
                       const float* x, float* sums) {
  if (rows == 1) return cub::DeviceReduce::Sum(temp, *bytes, x, sums, cols, stream);
  const auto starts = row_starts(cols);
  return cub::DeviceSegmentedReduce::Sum(temp, *bytes, x, sums, rows, starts, starts + 1, stream);
}
