// Kernels of which only runs can tell what they need.
#include <type_traits>

namespace torch {
// This is laid out as torch's is.
template <class T, int N>
class PackedTensorAccessor32 {
 public:
  __device__ T& at(int row, int col) const { return data_[row * strides_[0] + col * strides_[1]]; }
  __device__ int size(int axis) const { return sizes_[axis]; }

 protected:
  T* data_;
  int sizes_[N];
  int strides_[N];
};
}  // namespace torch

template <class T>
using Matrix = torch::PackedTensorAccessor32<T, 2>;

// The rows of `ids` must be distinct, and `y` must be as wide as `x`.
__global__ void scatter_rows(Matrix<float> x, const int* ids, Matrix<float> y) {
  for (int c = threadIdx.x; c < x.size(1); c += blockDim.x)
    y.at(ids[blockIdx.x], c) = x.at(blockIdx.x, c);
}

// It copies the top left corner of each square.
__global__ void corner(const std::conditional_t<true, float, int>* x, float* y, int side, int cut) {
  for (int i = threadIdx.x; i < cut * cut; i += blockDim.x)
    y[blockIdx.x * cut * cut + i] = x[(blockIdx.x * side + i / cut) * side + i % cut];
}

// Nothing launches this one. It writes `y` before it reads it.
__global__ void row_means(const float* x, float* y, int rows, int cols) {
  extern __shared__ float scale[];
  scale[threadIdx.x] = 1.0f / cols;
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  y[row] = 0;
  for (int c = 0; c < cols; ++c) y[row] += x[row * cols + c] * scale[threadIdx.x];
}

void launch(Tensor x, int* ids, Tensor y, float* a, float* b, int batch, int side, int cut) {
  scatter_rows<<<x.size(0), 32>>>(x.packed_accessor32<float, 2>(), ids,
                                  y.packed_accessor32<float, 2>());
  corner<<<batch, 32>>>(a, b, side, cut);
}
