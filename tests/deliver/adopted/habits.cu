// Each kernel has several of the habits of real extensions, so that few have to be built.
#include <cstdint>

// A pointer comes as an integer, `count` is a counter, and `num_classes` has no use.
__global__ void tally(std::uintptr_t x_ptr, const int* labels, float* sums, int* count, int* order,
                      int n, int num_classes) {
  const float* x = reinterpret_cast<const float*>(x_ptr);
  int i = blockIdx.x * 64 + threadIdx.x;
  if (i >= n) return;
  atomicAdd(&sums[labels[i]], x[i]);
  order[atomicAdd(count, 1)] = i;
}

// No launch gives `D` a constant, and a length may equal `steps`.
template <int D>
__global__ void pool(const float* x, const int* lengths, float* y, int steps) {
  float sum = 0;
  for (int t = 0; t < lengths[blockIdx.x]; ++t) sum += x[(blockIdx.x * steps + t) * D + D - 1];
  y[blockIdx.x] = sum;
}
template <int D>
void run_pool(float* x, int* lengths, float* y, int batch, int steps) {
  pool<D><<<batch, 1>>>(x, lengths, y, steps);
}

// The arguments are behind a pointer, and `fallback` is read only if `x` is null.
struct Arguments {
  const float* x;
  const float* fallback;
  float* y;
  int n;
};
__global__ void choose(const Arguments* p) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < p->n) p->y[i] = p->x ? p->x[i] : p->fallback[2 * i + 1] + 1;
}
void run_choose(Arguments* p, int count) { choose<<<(count + 31) / 32, 32>>>(p); }

// A bounds check skips most values of a narrow index.
__global__ void histogram(const int8_t* bins, const float* x, float* sums, int n, int count) {
  int i = threadIdx.x;
  if (i < n && bins[i] >= 0 && bins[i] < count) atomicAdd(&sums[blockIdx.x * count + bins[i]], x[i]);
}
void run_histogram(int8_t* bins, float* x, float* sums, int n, int count, int rows) {
  histogram<<<rows, n>>>(bins, x, sums, n, count);
}

// Only the host's count of threads is the size of `words`.
__global__ void pack(unsigned* words, int n, int bits) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (2 * i < n * (n + bits) - 1) words[i] = i;
}
void run_pack(unsigned* words, int n, int bits) {
  int count = n * (n + bits) / 2;
  pack<<<(count + 31) / 32, 32>>>(words, n, bits);
}

// `step` is a stride in bytes, and one size is written out in an offset.
__global__ void taps(const float* x, size_t step, const float* weights, float* y, int rows, int cols,
                     int radius) {
  for (int row = blockIdx.x; row < rows; row += gridDim.x) {
    float sum = weights[2 * radius * (2 * radius + 1) + 2 * radius];
    for (int c = 0; c < cols; ++c) sum += ((const float*)((const char*)x + row * step))[c];
    y[row] = sum;
  }
}
void run_taps(float* x, size_t step, float* weights, float* y, int rows, int cols, int radius) {
  taps<<<rows, 1>>>(x, step, weights, y, rows, cols, radius);
}

// It changes the indices that it reads. An earlier kernel fills `sums`, and the host fills `best`.
struct Record {
  float value;
  int position;
};
__global__ void advance(int* at, const float* table, float* sums, float* best, Record* log, int n) {
  int i = threadIdx.x;
  if (i >= n) return;
  sums[i] += table[at[i]];
  best[i] = max(best[i], sums[i]);
  log[i] = {sums[i], at[i]++};
}
struct Tensor {
  template <class T> T* data_ptr();
};
Tensor empty(int n), full(int n, float value);
void run_advance(int* at, float* table, Record* log, int n) {
  if (n > 32) throw 1;
  Tensor sums = empty(n), best = full(n, -1);
  advance<<<1, 32>>>(at, table, sums.data_ptr<float>(), best.data_ptr<float>(), log, n);
}
