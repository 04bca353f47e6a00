// Vectorised loads and stores. A pack is several neighbouring elements that one instruction moves.
#pragma once

namespace kb {

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  static_assert(sizeof(T) * N <= 16, "one access moves at most 16 bytes");
  T item[N];
};

// Returns how many elements lie between `pointer` and the next address that is aligned for a pack
// of N. That is 0 if `pointer` is aligned.
template <int N, class T>
__device__ __forceinline__ unsigned elements_to_alignment(const T* pointer) {
  const unsigned low_bits = static_cast<unsigned>(reinterpret_cast<unsigned long long>(pointer));
  return (0u - low_bits) / sizeof(T) % N;
}

// Bits holds a pack's bytes without an element type, so that the compiler does not unpack them.
template <int Bytes>
struct alignas(Bytes) Bits {
  unsigned word[Bytes / 4];
};
template <>
struct Bits<2> {
  unsigned short word;
};
template <>
struct Bits<1> {
  unsigned char word;
};

// Loads read-only data that will not be needed again, without allocating in L1. L2 prefetches the
// whole 128-byte line, which pays where the lanes of a short row read it in several loads.
template <int Bytes>
__device__ __forceinline__ Bits<Bytes> load_once(const Bits<Bytes>* pointer) {
  if constexpr (Bytes == 16) {
    Bits<16> bits;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.word[0]), "=r"(bits.word[1]), "=r"(bits.word[2]), "=r"(bits.word[3])
                 : "l"(__cvta_generic_to_global(pointer)));
    return bits;
  } else {
    return *pointer;
  }
}

// Reuse is a cache hint. Data that is `never` used again streams through, and is evicted first.
enum class Reuse { maybe, never };

// Stores to global memory. It uses PTX because the optimiser may split a plain vector store to
// share its tail with an edge's stores, which halves the bandwidth.
template <Reuse Again, int Bytes>
__device__ __forceinline__ void store_bits(Bits<Bytes>* pointer, Bits<Bytes> bits) {
  if constexpr (Bytes == 16) {
    const uint4 words{bits.word[0], bits.word[1], bits.word[2], bits.word[3]};
    if constexpr (Again == Reuse::never)
      __stcs(reinterpret_cast<uint4*>(pointer), words);
    else
      asm volatile(
          "st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(pointer)),
          "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
          : "memory");
  } else {
    *pointer = bits;
  }
}

// Loads N elements in the same way, from an address that is aligned for a pack.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_once(const T* pointer) {
  if constexpr (sizeof(T) * N == 16) {
    const Bits<16> bits = load_once(reinterpret_cast<const Bits<16>*>(pointer));
    Pack<T, N> pack;
    memcpy(&pack, &bits, sizeof pack);
    return pack;
  } else {
    return *reinterpret_cast<const Pack<T, N>*>(pointer);
  }
}

}  // namespace kb
