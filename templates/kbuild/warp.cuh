// Shuffles among the lanes of a warp.
#pragma once

namespace kb {

// This is the member mask of a shuffle or vote in which the whole warp takes part.
inline constexpr unsigned all_lanes = 0xffffffffu;

// Reduces `value` with `join` over each group of `count` neighbouring lanes, by butterfly shuffles.
// `count` is a power of two, or at least 32. Every lane must call this, and each gets its group's
// result.
template <class Join>
__device__ __forceinline__ float join_lanes(float value, int count, Join join) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (distance < count) value = join(value, __shfl_xor_sync(all_lanes, value, distance));
  return value;
}

}  // namespace kb
