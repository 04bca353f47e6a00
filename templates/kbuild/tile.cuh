// The types of a recipe's [tiling]. They say which thread holds each element of a register tile,
// and where each element of a shared tile lies.
#pragma once

#include "pack.cuh"

namespace kb {

// ---- Axes

// A thread's vectors alternate with other threads' (strided), or lie side by side (blocked).
enum class Layout { strided, blocked };

// A ThreadMap gives a thread's lane and warp coordinates along one axis, in a one-dimensional
// block. The axis has `Lanes` lanes in each of `Warps` warps, and the strides count in threadIdx.x.
template <int Lanes, int LaneStride, int Warps, int WarpStride>
struct ThreadMap {
  __device__ static constexpr int lanes() { return Lanes; }
  __device__ static constexpr int warps() { return Warps; }
  __device__ static int lane() { return threadIdx.x / LaneStride % Lanes; }
  __device__ static int warp() { return threadIdx.x / WarpStride % Warps; }
};

// A BlockAxis is the thread map of a block whose size is a run-time value. The axis lies along the
// block's x, y or z, for a `Dimension` of 0, 1 or 2.
template <int Dimension>
struct BlockAxis {
  __device__ static int lanes() {
    if (Dimension == 0) return blockDim.x;
    if (Dimension == 1) return blockDim.y;
    return blockDim.z;
  }
  __device__ static constexpr int warps() { return 1; }
  __device__ static int lane() {
    if (Dimension == 0) return threadIdx.x;
    if (Dimension == 1) return threadIdx.y;
    return threadIdx.z;
  }
  __device__ static int warp() { return 0; }
};

// An Axis is spread over threads by `Map`. Each thread has `Thread` elements, in vectors of
// `Vector`. Positions count from the start of the block's tile.
template <class Map, int Thread, int Vector, Layout Order, int Unroll>
struct Axis {
  static constexpr int thread = Thread;
  static constexpr int vector = Vector;
  static constexpr int unroll = Unroll;
  template <int Count>
  using WithThreadTile = Axis<Map, Count, Vector, Order, Unroll>;

  __device__ static constexpr int threads() { return Map::lanes() * Map::warps(); }
  __device__ static constexpr int block() { return threads() * Thread; }

  // Returns the position of this thread's element i.
  __device__ static int at(int i) {
    const int lane_stride = Order == Layout::blocked ? Thread : Vector;
    return Map::warp() * Map::lanes() * Thread + Map::lane() * lane_stride + offset(i);
  }

  // Returns how far a thread's element i is from its element 0.
  __device__ static constexpr int offset(int i) {
    return Order == Layout::blocked ? i : i / Vector * Map::lanes() * Vector + i % Vector;
  }
};

// A Loop is an axis that each block walks a tile at a time, such as a GEMM's k.
template <int Block, int Unroll>
struct Loop {
  static constexpr int unroll = Unroll;
  __device__ static constexpr int block() { return Block; }
  __device__ static int steps(long long size) { return (size + Block - 1) / Block; }
};

// A Grid maps blockIdx.x to a tile, in row-major order: the last axis varies fastest.
template <class... Axes>
struct Grid {
  struct Origin {
    long long at[sizeof...(Axes)];
    __device__ long long operator[](int axis) const { return at[axis]; }
  };

  // Returns where this block's tile starts, given the size of each spread axis.
  template <class... Sizes>
  __device__ static Origin origin(Sizes... sizes) {
    static_assert(sizeof...(Sizes) == sizeof...(Axes), "origin() takes each spread axis's size");
    const long long extents[] = {static_cast<long long>(sizes)...};
    const int tiles[] = {Axes::block()...};
    Origin found;
    unsigned rest = blockIdx.x;
#pragma unroll
    for (int axis = sizeof...(Axes) - 1; axis > 0; --axis) {
      const unsigned count = (extents[axis] + tiles[axis] - 1) / tiles[axis];
      found.at[axis] = static_cast<long long>(rest % count) * tiles[axis];
      rest /= count;
    }
    found.at[0] = static_cast<long long>(rest) * tiles[0];
    return found;
  }
};

// ---- Global memory

// A Window is a bounds-checked view of a row-major matrix, from a tile's corner on. Only the rows
// [0, rows) and the columns [first_col, cols) exist.
template <class Element>
struct Window {
  Element* corner;
  long long stride;
  int rows, cols, first_col;

  __device__ Element* at(int row, int col) const { return corner + row * stride + col; }

  // Returns whether `count` neighbouring elements from (row, col) all exist.
  __device__ bool has(int row, int col, int count = 1) const {
    return (row < rows) & (col >= first_col) & (col <= cols - count);
  }
};

// Narrows a count of rows or columns to an int, without changing which elements of a tile exist.
__device__ __forceinline__ int clamp_to_tile(long long count) {
  constexpr long long larger_than_any_tile = 1ll << 30;
  return max(0ll, min(count, larger_than_any_tile));
}

// Returns the window of a rows x cols matrix whose corner is at (row, col). The matrix's rows start
// `stride` elements apart.
template <class Element>
__device__ Window<Element> window(Element* matrix, long long rows, long long cols, long long row,
                                  long long col, long long stride) {
  return {matrix + row * stride + col, stride, clamp_to_tile(rows - row), clamp_to_tile(cols - col),
          0};
}

// Returns the same window of a dense matrix.
template <class Element>
__device__ Window<Element> window(Element* matrix, long long rows, long long cols, long long row,
                                  long long col) {
  return window(matrix, rows, cols, row, col, cols);
}

// Returns the one-row window of a vector from element `start` on, which may be negative.
template <class Element>
__device__ Window<Element> window(Element* vector, long long size, long long start) {
  return {vector + start, 0, 1, clamp_to_tile(size - start), clamp_to_tile(-start)};
}

// ---- Registers

// This axis is not spread over threads: each thread has all of it, as one vector of `Count`.
template <int Count>
using ThreadLocalAxis = Axis<ThreadMap<1, 1, 1, 1>, Count, Count, Layout::blocked, 1>;

using OneRow = ThreadLocalAxis<1>;

// A RegisterTile is one thread's fragment of a tile along one or two axes. Its elements lie side by
// side however far apart they are in memory. Index it with constants only, or it moves to local
// memory.
template <class Element, class First, class Second = void>
struct RegisterTile {
  using Rows = First;
  using Cols = Second;
  static constexpr int size = Rows::thread * Cols::thread;
  static constexpr int vector = Cols::vector;
  Element item[size];

  __device__ Element& operator[](int i) { return item[i]; }
  __device__ const Element& operator[](int i) const { return item[i]; }
  __device__ Element& operator()(int row, int col) { return item[row * Cols::thread + col]; }

  __device__ void fill(Element value) {
#pragma unroll
    for (int i = 0; i < size; ++i) item[i] = value;
  }

  // Elements outside the window get `outside`. `Reuse::never` is for data that no thread writes.
  template <Reuse Again = Reuse::maybe, class Source>
  __device__ void load(const Window<Source>& from, Element outside = Element()) {
    load_part<Again, size>(item, 0, from, outside);
  }

  // Loads the `Count` elements from element `first` on, into an array of their own.
  template <Reuse Again, int Count, class Source>
  __device__ static void load_part(Element (&to)[Count], int first, const Window<Source>& from,
                                   Element outside = Element()) {
    static_assert(sizeof(Source) == sizeof(Element), "a tile loads elements of its own type");
    // Vectors are loaded as plain bits, so that no load waits for the one before to be unpacked.
    Vector loaded[Count / vector];
    const auto fetch = [&](const Window<Source>& window, int i) {
      const Vector* bits = reinterpret_cast<const Vector*>(address(window, first + i));
      loaded[i / vector] = Again == Reuse::never ? load_once(bits) : *bits;
    };
    if (is_inside(from)) {
#pragma unroll
      for (int i = 0; i < Count; i += vector) fetch(from, i);
      memcpy(to, loaded, sizeof to);
      return;
    }
    const Window<Source> edge = opaque(from);
    Pack<Element, vector> filler;
#pragma unroll
    for (int i = 0; i < vector; ++i) filler.item[i] = outside;
#pragma unroll
    for (int i = 0; i < Count; i += vector) {
      memcpy(&loaded[i / vector], &filler, sizeof filler);
      if (is_whole(edge, first + i)) fetch(edge, i);
    }
    memcpy(to, loaded, sizeof to);
    for_each_edge_element<Count>(opaque(from), first,
                                 [&](int i, Source& in_memory) { to[i] = in_memory; });
  }

  // Starts to bring the tile's lines into the caches.
  template <class Source>
  __device__ static void prefetch(const Window<Source>& from) {
#pragma unroll
    for (int i = 0; i < size; i += vector)
      if (from.has(row(i), col(i)))
        asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address(from, i))));
  }

  // Elements outside the window are dropped.
  template <Reuse Again = Reuse::maybe>
  __device__ void store(const Window<Element>& to) const {
    const auto put = [&](const Window<Element>& window, int i) {
      Vector bits;
      memcpy(&bits, item + i, sizeof bits);
      store_bits<Again>(reinterpret_cast<Vector*>(address(window, i)), bits);
    };
    if (is_inside(to)) {
#pragma unroll
      for (int i = 0; i < size; i += vector) put(to, i);
      return;
    }
    const Window<Element> edge = opaque(to);
#pragma unroll
    for (int i = 0; i < size; i += vector)
      if (is_whole(edge, i)) put(edge, i);
    for_each_edge_element<size>(opaque(to), 0,
                                [&](int i, Element& in_memory) { in_memory = item[i]; });
  }

  // These return the position of element i in the block's tile.
  __device__ static int row(int i) { return Rows::at(i / Cols::thread); }
  __device__ static int col(int i) { return Cols::at(i % Cols::thread); }

 private:
  using Vector = Bits<sizeof(Element) * vector>;

  template <class Any>
  __device__ static Any* address(const Window<Any>& window, int i) {
    return window.at(row(i), col(0)) + Cols::offset(i % Cols::thread);
  }

  // Returns whether the vector that starts at element i is inside the window, and aligned.
  template <class Any>
  __device__ static bool is_whole(const Window<Any>& window, int i) {
    return window.has(row(i), col(i), vector) &
           !elements_to_alignment<vector>(window.at(row(i), 0));
  }

  // Returns whether every vector of this thread is whole.
  template <class Any>
  __device__ static bool is_inside(const Window<Any>& window) {
    return is_whole(window, 0) & window.has(row(size - 1), col(size - 1)) &
           (Rows::thread == 1 || window.stride % vector == 0);
  }

  // Returns the same window, in a way that the optimiser cannot see through. Otherwise it computes
  // the edge path's values early, and holds them in registers on the fast path too.
  template <class Any>
  __device__ static Window<Any> opaque(Window<Any> window) {
    int zero = 0;
    asm volatile("" : "+r"(zero));
    return {window.corner + zero, window.stride, window.rows, window.cols + zero,
            window.first_col + zero};
  }

  // Calls `visit` for each element that exists, in the vectors that are cut off or misaligned.
  template <int Count, class Any, class Visit>
  __device__ static void for_each_edge_element(const Window<Any>& window, int first, Visit visit) {
#pragma unroll
    for (int i = 0; i < Count; i += vector) {
      if (vector == 1 || is_whole(window, first + i)) continue;
      if (row(first + i) >= window.rows || col(first + i) >= window.cols) continue;
      Any* start = address(window, first + i);
      const int begin = window.first_col - col(first + i);
      const int end = window.cols - col(first + i);
#pragma unroll
      for (int j = 0; j < vector; ++j)
        if (j >= begin && j < end) visit(i + j, start[j]);
    }
  }
};

template <class Element, class Only>
struct RegisterTile<Element, Only, void> : RegisterTile<Element, OneRow, Only> {};

// A RegisterVector is `Count` neighbouring elements that one thread loads and stores by itself.
template <class Element, int Count>
using RegisterVector = RegisterTile<Element, ThreadLocalAxis<Count>>;

// ---- Shared memory

// The base is aligned to 1024 bytes, after which the 128-byte swizzle's pattern repeats.
__device__ __forceinline__ unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char kb_tiles[];
  return kb_tiles;
}

// A SharedTile refers to one stage of a tile that starts `Offset` bytes into dynamic shared memory.
// The swizzle is the one that TMA and WGMMA use: rows are cut into panels of `Swizzle` bytes, and
// the 16-byte chunks of each are permuted by an XOR with bits of the row's number.
template <class Element, int Rows, int Cols, int Stages, int Pad, int Swizzle, int Offset>
struct SharedTile {
  static constexpr int rows = Rows;
  static constexpr int cols = Cols;
  static constexpr int stages = Stages;
  static constexpr int swizzle = Swizzle;
  static constexpr int stage_bytes = (Rows * (Cols + Pad) * sizeof(Element) + 15) / 16 * 16;
  int start;  // in bytes

  __device__ explicit SharedTile(int stage = 0) : start(Offset + stage * stage_bytes) {}

  __device__ Element* data() const { return reinterpret_cast<Element*>(dynamic_shared() + start); }

  __device__ static constexpr int index(int row, int col) {
    if constexpr (Swizzle == 0) {
      return row * (Cols + Pad) + col;
    } else {
      constexpr int chunk_bytes = 16;
      constexpr int line_bytes = 128;  // the XOR changes once for each line of all 32 banks
      constexpr unsigned panel = Swizzle / sizeof(Element);
      constexpr unsigned chunk = chunk_bytes / sizeof(Element);
      const unsigned chunk_xor = unsigned(row) * Swizzle / line_bytes % (Swizzle / chunk_bytes);
      return (col / panel * Rows + row) * panel + ((col % panel) ^ (chunk_xor * chunk));
    }
  }

  __device__ Element& operator()(int row, int col) const { return data()[index(row, col)]; }
  __device__ Element& operator[](int col) const { return (*this)(0, col); }

  // Returns a view whose origin is at (row, col). Constant positions in it cost no arithmetic.
  __device__ SharedTile from(int row, int col) const {
    static_assert(Swizzle == 0, "from() cannot move the origin of a swizzled tile");
    SharedTile moved = *this;
    moved.start += index(row, col) * int(sizeof(Element));
    // Without this barrier, the optimiser keeps a register for each position.
    asm("" : "+r"(moved.start));
    return moved;
  }

  // Returns N neighbouring elements. `col` must be a multiple of N.
  template <int N>
  __device__ Pack<Element, N>& pack(int row, int col) const {
    static_assert(Rows == 1 || (Cols + Pad) % N == 0, "this padding misaligns the rows' vectors");
    return reinterpret_cast<Pack<Element, N>&>((*this)(row, col));
  }
};

// ---- Asynchronous copies from global to shared memory (cp.async)

enum class Copy { straight, transposed };
enum class Edges { anywhere, none };

// The block's `Threads` threads start to copy a window into a stage, `Width` elements at a time,
// with zeros where the window ends. Its rows must start and end on multiples of `Width`.
// With `Edges::none`, the window must cover the whole tile or nothing of it.
template <int Threads, int Width, Copy How = Copy::straight, Edges Where = Edges::anywhere,
          class Tile, class Element>
__device__ __forceinline__ void copy_async(const Tile& to, const Window<const Element>& from) {
  constexpr bool transposes = How == Copy::transposed;
  constexpr int bytes = Width * sizeof(Element);
  constexpr int rows = transposes ? Tile::cols : Tile::rows;  // of the window
  constexpr int cols = transposes ? Tile::rows : Tile::cols;
  static_assert(bytes == 4 || bytes == 8 || bytes == 16, "cp.async moves 4, 8 or 16 bytes");
  static_assert(cols % Width == 0 && (!transposes || Width == 1), "`Width` does not fit this copy");

  // The threads form a rectangle, `down` by `across`, that steps over the tile. `across` is a power
  // of two that divides both the threads and a row's packs; x & -x is the largest that divides x.
  // A transposing warp takes one sector from each of a few rows, which padding can spread over the
  // banks.
  constexpr int sector_bytes = 32;
  constexpr int packs = cols / Width;
  constexpr int row_limit = packs & -packs;
  constexpr int thread_limit = transposes ? sector_bytes / bytes : Threads & -Threads;
  constexpr int across = row_limit < thread_limit ? row_limit : thread_limit;
  constexpr int down = Threads / across;
  static_assert(Threads % across == 0);

  const int first_row = threadIdx.x / across;
  const int first_col = threadIdx.x % across * Width;
  const auto address = [&](int row, int col) -> unsigned {
    return __cvta_generic_to_shared(to.data()) +
           sizeof(Element) * (transposes ? to.index(col, row) : to.index(row, col));
  };
  const Element* source = from.at(first_row, first_col);
#pragma unroll
  for (int i = 0; i < rows; i += down) {
    if (i + down > rows && first_row + i >= rows) break;
#pragma unroll
    for (int j = 0; j < cols; j += across * Width) {
      // With no swizzle, each address is the thread's first one plus a constant.
      const unsigned target = Tile::swizzle
                                  ? address(first_row + i, first_col + j)
                                  : address(first_row, first_col) + (address(i, j) - address(0, 0));
      const int is_outside = Where == Edges::none
                                 ? min(from.rows, from.cols) <= 0
                                 : first_row >= from.rows - i || first_col >= from.cols - j;
      // The predicate is cp.async's ignore-src operand, which writes zeros. Only a 16-byte copy can
      // bypass L1, with .cg.
      if constexpr (bytes == 16)
        asm volatile(
            "{ .reg .pred p; setp.ne.s32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; "
            "}" ::"r"(target),
            "l"(source + j), "r"(is_outside)
            : "memory");
      else
        asm volatile(
            "{ .reg .pred p; setp.ne.s32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; "
            "}" ::"r"(target),
            "l"(source + j), "r"(is_outside), "n"(bytes)
            : "memory");
    }
    source += down * from.stride;
  }
}

// Commits the copies that this thread has started as one group.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the latest `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// ---- Compatibility names. Users' templates rely on these, so they must keep working.

// `{{ tiling.AXIS }}` prints this name, because a project's own copy of this header may have no
// ThreadMap.
template <int Lanes, int LaneStride, int Warps, int WarpStride>
using Seats = ThreadMap<Lanes, LaneStride, Warps, WarpStride>;

}  // namespace kb
