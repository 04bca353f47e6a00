// Kernels whose buffers' sizes are not plain products of their arguments. See test_adopt_layouts.py.
#include <type_traits>

__global__ void crop(const float* x, float* y, int planes, int height, int width, int top, int left,
                     int rows, int cols) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= planes * rows * cols) return;
  int plane = i / (rows * cols), row = i / cols % rows, col = i % cols;
  y[i] = x[(plane * height + top + row) * width + left + col];
}

void run_crop(float* x, float* y, int planes, int height, int width, int top, int left, int rows,
              int cols) {
  crop<<<(planes * rows * cols + 63) / 64, 64>>>(x, y, planes, height, width, top, left, rows, cols);
}

__global__ void pack(const float* x, float* y, const int* shape, const long* strides, int ndim,
                     int total) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= total) return;
  long offset = 0;
  for (int axis = ndim - 1, rest = i; axis >= 0; rest /= shape[axis--])
    offset += rest % shape[axis] * strides[axis];
  y[i] = x[offset];
}

// A block covers more than any of the small runs has.
__global__ void partial_sums(const float* x, float* sums, int n) {
  float sum = 0;
  for (int i = blockIdx.x * 8192; i < min(n, (blockIdx.x + 1) * 8192); ++i) sum += x[i];
  sums[blockIdx.x] = sum;
}

void run_partial_sums(float* x, float* sums, int n) {
  partial_sums<<<(n + 8191) / 8192, 1>>>(x, sums, n);
}

__global__ void count_digits(const unsigned char* digits, int* counts, int n) {
  int own[10] = {};
  for (int i = 0; i < n; ++i) ++own[digits[i]];
  for (int i = 0; i < 10; ++i) counts[i] = own[i];
}

void run_count_digits(unsigned char* digits, int* counts, int n) {
  count_digits<<<1, 1>>>(digits, counts, n);
}

__device__ float pick(const float* value) { return *value; }

// With the same value everywhere, the last element of `weights` is never read.
__global__ void weigh(const float* x, const float* weights, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  const float* weight = weights + i;
  if (i < n) y[i] = i < n - 1 || x[i] != x[0] ? pick(weight) : x[i];
}

void run_weigh(float* x, float* weights, float* y, int n) {
  weigh<<<(n + 63) / 64, 64>>>(x, weights, y, n);
}

template <bool kReadOnly>
struct Span {
  std::conditional_t<kReadOnly, const float*, float*> values;
  int length, first;
};

__global__ void clear(Span<false> span) {
  for (int i = 0; i < span.length; ++i) span.values[i] = 0;
}

void run_clear(Span<false> span) { clear<<<1, 1>>>(span); }

__global__ void sum_row(const float* x, float* y, int cols) {
  float sum = 0;
  for (int i = 0; i < cols; ++i) sum += x[blockIdx.x * cols + i];
  y[blockIdx.x] = sum;
}

void run_sum_row(float* x, float* y, int rows, const unsigned char* header) {
  sum_row<<<rows, 1>>>(x, y, header[0] | header[1] << 16 | header[2] << 24);
}
