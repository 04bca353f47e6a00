#include <stdint.h>

__device__ inline uint32_t rotl32(uint32_t x, int r) { return (x << r) | (x >> (32 - r)); }

__device__ inline uint32_t scramble(uint32_t k) { return rotl32(k * 0xcc9e2d51u, 15) * 0x1b873593u; }

// MurmurHash3 (x86, 32 bits) of fixed-length keys.
__global__ void murmur3(const uint8_t* keys, uint32_t* hashes, int n, int len, uint32_t seed) {
  const int idx = blockIdx.x * blockDim.x + threadIdx.x;
  if (idx >= n) return;
  const uint8_t* data = keys + (size_t)idx * len;

  uint32_t h = seed;
  for (int i = 0; i < len / 4; i++) {
    const uint8_t* p = data + 4 * i;
    const uint32_t k = p[0] | (p[1] << 8) | (p[2] << 16) | ((uint32_t)p[3] << 24);
    // BUG words are loaded from unaligned keys: p[0] | (p[1] << 8) | (p[2] << 16) | ((uint32_t)p[3] << 24) => *(const uint32_t*)p
    h = rotl32(h ^ scramble(k), 13) * 5 + 0xe6546b64u;
  }

  const uint8_t* tail = data + (len & ~3);
  uint32_t k = 0;
  switch (len & 3) {
    case 3: k ^= tail[2] << 16;
    // BUG a tail of three bytes does not fall through: << 16; => << 16; break;
    case 2: k ^= tail[1] << 8;
    case 1: k ^= tail[0];
            h ^= scramble(k);
  }

  h ^= len;
  h ^= h >> 16;
  h *= 0x85ebca6bu;
  h ^= h >> 13;
  // BUG the shift is arithmetic: h >> 13 => (int32_t)h >> 13
  h *= 0xc2b2ae35u;
  hashes[idx] = h ^ (h >> 16);
}
