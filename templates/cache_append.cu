// Each thread moves eight elements of one token's keys, and eight of its values.
#include <kbuild/overlap.cuh>

struct Strides {
  long long token, head;
};

template <class T>
struct Append {
  const T* from;
  Strides from_strides;
  T* to;
  Strides to_strides;
  long long page_stride;

  __device__ uint4 load(long long token, int head, int col) const {
    const long long at = token * from_strides.token + head * from_strides.head + col;
    return *reinterpret_cast<const uint4*>(from + at);
  }

  __device__ void store(long long page, long long token, int head, int col, uint4 eight) const {
    const long long at = page * page_stride + token * to_strides.token + head * to_strides.head;
    *reinterpret_cast<uint4*>(to + at + col) = eight;
  }
};

// A slot counts tokens from the start of the cache. A token whose slot is outside it is left out.
template <class T>
__global__ void cache_append(const Append<T> keys, const Append<T> values, const long long* slots,
                             long long pages, int page_size, int kv_heads, int d) {
  const int first = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  const int head = first / d, col = first % d;
  kb::wait_for_stream();
  if (head >= kv_heads) return;
  const long long slot = slots[blockIdx.x];
  const uint4 key = keys.load(blockIdx.x, head, col), value = values.load(blockIdx.x, head, col);
  if (slot < 0 || slot >= pages * page_size) return;
  keys.store(slot / page_size, slot % page_size, head, col, key);
  values.store(slot / page_size, slot % page_size, head, col, value);
}
