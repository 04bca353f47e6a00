// The mainloop of a product with 4-bit weights, for kbuild/gemm_wgmma.cuh.
//
// The tile is swapped, so that b is WGMMA's first operand, which may be in registers. Each thread
// dequantises its own fragment: a weight is (q - 8) * scale + zero, rounded once to a's type.
//
// Four words hold 32 weights of a row. Word t has those at k = 8 * p + 2 * t + e, for p from 0 to 3
// and e of 0 or 1, in its nibble p + 4 * e. So one shift and one mask give a register of the
// fragment, and ldmatrix hands each thread the words that it needs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gemm_wgmma.cuh"
#include "ldmatrix.cuh"

namespace kb {

// In a pair with these bits, the last place of each number is worth 1. So an OR adds a nibble.
template <class Element>
struct NibblePair;
template <>
struct NibblePair<__nv_bfloat16> {
  using Type = __nv_bfloat162;
  static constexpr unsigned base = 0x43004300;  // 128
};
template <>
struct NibblePair<__half> {
  using Type = __half2;
  static constexpr unsigned base = 0x64006400;  // 1024
};

// A stage of the shared tile `Scales` has a row for each group of 128 along k, and in that the
// scale and the zero of each row of b, as a pair.
template <class Traits, class Wgmma, class Scales>
struct Int4Mainloop {
  using Tile = typename Traits::Tile;
  using Element = typename Traits::Element;
  using Pair = typename NibblePair<Element>::Type;
  static_assert(Tile::swapped && Tile::slabs == 1);
  static constexpr int group = 128;
  static constexpr int batch_depth = 64;  // the weights of a row that are dequantised at a time
  static constexpr bool has_scales = true;

  struct Arguments {
    const Element* scales_and_zeros;
    int groups;
  };

  __device__ __forceinline__ void load_scales(const Arguments& scales, const TilePlace& place,
                                              const Work&, unsigned step, unsigned stage) {
#pragma unroll
    for (int i = 0; i < Scales::rows; ++i) {
      const long long at = step * Scales::rows + i;
      const Element* from = scales.scales_and_zeros + 2 * (at * place.n + place.left);
#pragma unroll
      for (int first = 0; first < Tile::width; first += 32) {
        const int row = first + threadIdx.x % 32;
        copy_word_async(&Scales(stage)(i, row), from + 2 * row,
                        at < scales.groups && place.left + row < place.n);
      }
    }
  }

  // One batch of WGMMAs is in flight while the warpgroup dequantises the next. None stays in flight
  // from one step to the next, or ptxas would serialise them all.
  template <int Cols>
  __device__ __forceinline__ void run(typename Tile::Sums& sums,
                                      typename Traits::Pipeline& pipeline, int steps, int warp) {
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) sums[i] = 0;
    int step = 0;
#pragma unroll 1
    do {
      pipeline.wait_until_full();
      const unsigned stage = pipeline.stage();
      // The loads come first, so that no batch waits for shared memory.
      unsigned words[Traits::A::depth / batch_depth][4];
      unsigned scales_and_zeros[Scales::rows][2];
#pragma unroll
      for (int k = 0; k < Traits::A::depth; k += batch_depth)
        load_words(words[k / batch_depth], stage, warp, k);
#pragma unroll
      for (int i = 0; i < 2 * Scales::rows; ++i)
        scales_and_zeros[i / 2][i % 2] = Scales(stage)(i / 2, Tile::row(warp, 0, i % 2));
#pragma unroll
      for (int k = 0; k < Traits::A::depth; k += batch_depth) {
        unsigned fragments[batch_depth / Wgmma::k][4];
        dequantise(fragments, words[k / batch_depth], scales_and_zeros[k / group]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < batch_depth / Wgmma::k; ++i)
          Wgmma::template multiply<Cols>(sums, fragments[i],
                                         Traits::A::descriptor(stage, 0, k + i * Wgmma::k), true);
        wgmma_commit();
        if (k + batch_depth < Traits::A::depth) wgmma_wait<1>();
      }
      wgmma_wait_for(sums);
      release(pipeline, stage);
      pipeline.advance();
    } while (++step < steps);
  }

 private:
  __device__ __forceinline__ static void release(const typename Traits::Pipeline& pipeline,
                                                 unsigned stage) {
    __syncwarp();
    pipeline.release(stage);
  }

  // Word 2 * h + i is for the thread's row i, and for half h of the batch that starts at `k`.
  __device__ __forceinline__ static void load_words(unsigned (&words)[4], unsigned stage, int warp,
                                                    int k) {
    const int lane = threadIdx.x % 32;
    const typename Traits::B::Tile packed(stage);
    const void* row = &packed(Tile::warp_row(warp, 0) + lane % 16, k / 8 + lane / 16 * 4);
    ldmatrix_x4<false>(words, row);
  }

  __device__ __forceinline__ static void dequantise(unsigned (&fragments)[4][4],
                                                    const unsigned (&words)[4],
                                                    const unsigned (&scales_and_zeros)[2]) {
    constexpr unsigned base = NibblePair<Element>::base;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Pair both = as_pair(scales_and_zeros[word % 2]);
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        unsigned biased;  // The table 0xea gives (a & b) | c.
        asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
            : "=r"(biased)
            : "r"(words[word] >> 4 * p), "r"(base));
        const Pair centred = __hsub2(as_pair(biased), as_pair(base | 0x00080008));
        const Pair weights = __hfma2(centred, Pair(both.x, both.x), Pair(both.y, both.y));
        unsigned& fragment = fragments[word / 2 * 2 + p / 2][p % 2 * 2 + word % 2];
        memcpy(&fragment, &weights, sizeof weights);
        // Without this, the compiler may compute the register after the WGMMAs' fence.
        asm volatile("" : "+r"(fragment));
      }
    }
  }

  __device__ __forceinline__ static Pair as_pair(unsigned bits) {
    Pair pair;
    memcpy(&pair, &bits, sizeof pair);
    return pair;
  }
};

}  // namespace kb
