// The mainloop and the epilogue of an fp8 product, for kbuild/gemm_wgmma.cuh.
//
// An fp8 WGMMA keeps only 13 fraction bits of its sums. So it sums each block of 128 along k from
// zero, and the CUDA cores add that to the totals in f32, with the block's scales if it has any.
#pragma once

#include "gemm_wgmma.cuh"

namespace kb {

// This is a matrix of scales, with a column for each block along k, or just one.
struct ScaleMatrix {
  const float* data;
  long long stride, block_stride;

  __device__ const float* at(int row, int block) const {
    return data + row * stride + block * block_stride;
  }
};

// With `HasScales`, a has a scale for each 1 x 128 block, and b one for each 128 x 128 block.
// A stage of the shared tile `Scales` has a row for each block along k. It holds the scale of each
// row of a, and then that of each segment of the tile's width. It has three stages more than the
// pipeline, because the scales are loaded four blocks at a time: those of a row share a sector.
template <class Traits, class Wgmma, bool HasScales, class Scales>
struct Fp8Mainloop {
  using Tile = typename Traits::Tile;
  static constexpr int block = 128;
  static constexpr int blocks_in_step = Traits::A::depth / block;
  // No segment straddles two blocks of b, wherever the tile starts.
  static constexpr int segment = (Tile::width | block) & -(Tile::width | block);
  static constexpr bool has_scales = HasScales;

  struct Arguments {
    ScaleMatrix a, b;
    int blocks;  // along k
  };

  __device__ __forceinline__ void load_scales(const Arguments& scales, const TilePlace& place,
                                              const Work& work, unsigned step, unsigned) {
    const int lane = threadIdx.x % 32;
    const unsigned steps_ahead = lane % 4 / blocks_in_step;
    if ((step - work.first_step) % (4 / blocks_in_step) == 0 &&
        step + steps_ahead < work.end_step) {
      const int k_block = step * blocks_in_step + lane % 4;
      const Scales stage((scale_state_.stage + steps_ahead) % Scales::stages);
      float* to = &stage(lane % blocks_in_step, 0);
      const bool has_block = k_block < scales.blocks;
      const float* from = scales.a.at(place.top + lane / 4, k_block);
      const int rows = has_block ? place.m - place.top : 0;
#pragma unroll 4
      for (int row = lane / 4; row < Tile::height; row += 8) {
        copy_word_async(to + row, from, row < rows);
        from += 8 * scales.a.stride;
      }
      for (int i = lane / 4; i < Tile::width / segment; i += 8) {
        const int col = place.left + i * segment;
        copy_word_async(to + Tile::height + i, scales.b.at(col / block, k_block),
                        has_block && col < place.n);
      }
    }
    scale_state_.advance();
  }

  // While one warpgroup adds a block to its totals, another has the tensor cores.
  template <int Cols>
  __device__ __forceinline__ void run(typename Tile::Sums& sums,
                                      typename Traits::Pipeline& pipeline, int steps, int warp) {
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) sums[i] = 0;
    float block_sums[Cols / 2];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      pipeline.wait_until_full();
#pragma unroll
      for (int part = 0; part < blocks_in_step * Tile::slabs; ++part) {
        const int k_block = part / Tile::slabs;
        const int slab = part % Tile::slabs;
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < block; k += Wgmma::k)
          multiply_slab<Traits, Wgmma, Cols>(
              block_sums, pipeline.stage(), Tile::slab_row(warp, slab), k_block * block + k, k > 0);
        wgmma_commit();
        const Factors factors(&Scales(scale_state_.stage)(k_block, 0), warp, slab);
        wgmma_wait_for(block_sums);
        if (part == blocks_in_step * Tile::slabs - 1) {
          if constexpr (HasScales) __syncwarp();
          pipeline.release(pipeline.stage());
        }
#pragma unroll
        for (int j = 0; j < Cols / 4; ++j) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            float& sum = sums[Tile::index(slab, i, j)];
            sum = fmaf(block_sums[Tile::index(0, i, j)], factors(i, j), sum);
          }
        }
      }
      pipeline.advance();
      scale_state_.advance();
    }
  }

 private:
  PipelineState<Scales::stages> scale_state_;

  // These are the products of the two scales, for a thread's sums in one slab. A warp's rows lie
  // in one segment if the tile is swapped, and else each group of 8 columns does.
  struct Factors {
    static constexpr int segments = Tile::width / segment;
    float item[Tile::swapped ? Tile::cols / 4 : 2 * segments];

    __device__ __forceinline__ Factors(const float* scales, int warp, int slab) {
      const float* b_scales = scales + Tile::height;
      if constexpr (HasScales && Tile::swapped) {
#pragma unroll
        for (int j = 0; j < Tile::cols / 4; ++j)
          item[j] = scales[Tile::col(j)] * b_scales[Tile::warp_row(warp, slab) / segment];
      } else if constexpr (HasScales) {
#pragma unroll
        for (int i = 0; i < 2 * segments; ++i)
          item[i] = scales[Tile::row(warp, slab, i % 2)] * b_scales[i / 2];
      }
    }

    __device__ __forceinline__ float operator()(int i, int j) const {
      if constexpr (!HasScales) return 1;
      return Tile::swapped ? item[j] : item[j / 2 * 8 / segment * 2 + i];
    }
  };
};

// With `HasScales`, this epilogue multiplies each sum by the scales of its rows of a and of b. Then
// it adds a bias.
template <class Tile, class Element, bool HasScales>
class Fp8Epilogue {
  using Bias = BiasEpilogue<Tile, Element>;

 public:
  struct Arguments {
    const Element* bias;
    ScaleMatrix a, b;
  };

  __device__ __forceinline__ Fp8Epilogue(const Arguments& arguments, const TilePlace& place)
      : bias_({arguments.bias}, place) {
    if constexpr (HasScales) {
      a_scale_.load(arguments.a.data, place, arguments.a.stride);
      b_scale_.load(arguments.b.data, place, arguments.b.stride);
    }
  }

  __device__ __forceinline__ void apply(typename Tile::Sums& sums) const {
    if constexpr (HasScales) {
      const auto multiply = [](float& sum, float scale) { sum *= scale; };
      a_scale_.apply(sums, multiply);
      b_scale_.apply(sums, multiply);
    }
    bias_.apply(sums);
  }

 private:
  Bias bias_;
  TileVector<Tile, Along::m, float> a_scale_;
  TileVector<Tile, Along::n, float> b_scale_;
};

}  // namespace kb
