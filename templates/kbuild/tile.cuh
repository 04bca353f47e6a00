// The types of a recipe's [tiling]: who holds which element, in registers and in shared memory.
#pragma once

#include "pack.cuh"

namespace kb {

// ---- Axes

enum class Layout { strided, blocked };

// Where a thread sits along an axis, when the block is one row of threads.
template <int Lanes, int LaneStep, int Warps, int WarpStep>
struct Seats {
  __device__ static constexpr int lanes() { return Lanes; }
  __device__ static constexpr int warps() { return Warps; }
  __device__ static int lane() { return threadIdx.x / LaneStep % Lanes; }
  __device__ static int warp() { return threadIdx.x / WarpStep % Warps; }
};

// The same, when the block's size is a run-time value. Each axis then has one of x, y and z.
template <int Which>
struct BlockAxis {
  __device__ static int lanes() {
    return Which == 0 ? blockDim.x : Which == 1 ? blockDim.y : blockDim.z;
  }
  __device__ static constexpr int warps() { return 1; }
  __device__ static int lane() {
    return Which == 0 ? threadIdx.x : Which == 1 ? threadIdx.y : threadIdx.z;
  }
  __device__ static int warp() { return 0; }
};

// An axis that is spread over threads. Positions count from the start of the block's tile.
template <class Seat, int Thread, int Vector, Layout Order, int Unroll>
struct Axis {
  static constexpr int thread = Thread, vector = Vector, unroll = Unroll;
  template <int Count>
  using WithThreadTile = Axis<Seat, Count, Vector, Order, Unroll>;

  __device__ static constexpr int threads() { return Seat::lanes() * Seat::warps(); }
  __device__ static constexpr int block() { return threads() * Thread; }

  // The position of this thread's element i, and how far that is from its element 0.
  __device__ static int at(int i) {
    const int step = Order == Layout::blocked ? Thread : Vector;
    return Seat::warp() * Seat::lanes() * Thread + Seat::lane() * step + offset(i);
  }
  __device__ static constexpr int offset(int i) {
    return Order == Layout::blocked ? i : i / Vector * Seat::lanes() * Vector + i % Vector;
  }
};

// An axis that each block walks, a tile at a time.
template <int Block, int Unroll>
struct Loop {
  static constexpr int unroll = Unroll;
  __device__ static constexpr int block() { return Block; }
  __device__ static int steps(long long size) { return (size + Block - 1) / Block; }
};

// The blocks of a derived grid. Those along the last axis are neighbours.
template <class... Axes>
struct Grid {
  struct Origin {
    long long at[sizeof...(Axes)];
    __device__ long long operator[](int axis) const { return at[axis]; }
  };

  // Where this block's tile starts, given the size of each spread axis.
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

// The part of a row-major matrix that starts at a tile's corner. Only the first `rows` rows exist,
// and the columns from `first_col` up to `cols`.
template <class Element>
struct Window {
  Element* corner;
  long long stride;
  int rows, cols, first_col;

  __device__ Element* at(int row, int col) const { return corner + row * stride + col; }
  __device__ bool has(int row, int col, int count = 1) const {
    return (row < rows) & (col >= first_col) & (col <= cols - count);
  }
};

__device__ __forceinline__ int clamp_to_tile(long long count) {
  return max(0ll, min(count, 1ll << 30));
}

template <class Element>
__device__ Window<Element> window(Element* matrix, long long rows, long long cols, long long row,
                                  long long col) {
  return {matrix + row * cols + col, cols, clamp_to_tile(rows - row), clamp_to_tile(cols - col), 0};
}

// Of a vector. `start` may be negative.
template <class Element>
__device__ Window<Element> window(Element* vector, long long size, long long start) {
  return {vector + start, 0, 1, clamp_to_tile(size - start), clamp_to_tile(-start)};
}

// ---- Registers

using OneRow = Axis<Seats<1, 1, 1, 1>, 1, 1, Layout::blocked, 1>;

// A thread's share of a tile, and no more: its elements lie side by side however far apart they
// are in memory. Index it with constants only, or it moves to local memory.
template <class Element, class First, class Second = void>
struct RegisterTile {
  using Rows = First;
  using Cols = Second;
  static constexpr int size = Rows::thread * Cols::thread, vector = Cols::vector;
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
    const Window<Source> edge = hidden(from);
    Pack<Element, vector> filler;
#pragma unroll
    for (int i = 0; i < vector; ++i) filler.item[i] = outside;
#pragma unroll
    for (int i = 0; i < Count; i += vector) {
      memcpy(&loaded[i / vector], &filler, sizeof filler);
      if (is_whole(edge, first + i)) fetch(edge, i);
    }
    memcpy(to, loaded, sizeof to);
    each_loose<Count>(hidden(from), first, [&](int i, Source& there) { to[i] = there; });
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
    const Window<Element> edge = hidden(to);
#pragma unroll
    for (int i = 0; i < size; i += vector)
      if (is_whole(edge, i)) put(edge, i);
    each_loose<size>(hidden(to), 0, [&](int i, Element& there) { there = item[i]; });
  }

  // The position of element i in the block's tile.
  __device__ static int row(int i) { return Rows::at(i / Cols::thread); }
  __device__ static int col(int i) { return Cols::at(i % Cols::thread); }

 private:
  using Vector = Bits<sizeof(Element) * vector>;

  template <class Any>
  __device__ static Any* address(const Window<Any>& window, int i) {
    return window.at(row(i), col(0)) + Cols::offset(i % Cols::thread);
  }
  template <class Any>
  __device__ static bool is_whole(const Window<Any>& window, int i) {
    return window.has(row(i), col(i), vector) &
           !elements_to_alignment<vector>(window.at(row(i), 0));
  }
  // Whether every vector of this thread is whole.
  template <class Any>
  __device__ static bool is_inside(const Window<Any>& window) {
    return is_whole(window, 0) & window.has(row(size - 1), col(size - 1)) &
           (Rows::thread == 1 || window.stride % vector == 0);
  }

  // Keeps the optimiser from working out an edge's values early, and holding them in registers.
  template <class Any>
  __device__ static Window<Any> hidden(Window<Any> window) {
    int zero = 0;
    asm volatile("" : "+r"(zero));
    return {window.corner + zero, window.stride, window.rows, window.cols + zero,
            window.first_col + zero};
  }

  // Visits the elements that exist, of the vectors that are cut off or misaligned.
  template <int Count, class Any, class Visit>
  __device__ static void each_loose(const Window<Any>& window, int first, Visit visit) {
#pragma unroll
    for (int i = 0; i < Count; i += vector) {
      if (vector == 1 || is_whole(window, first + i)) continue;
      if (row(first + i) >= window.rows || col(first + i) >= window.cols) continue;
      Any* start = address(window, first + i);
      const int least = window.first_col - col(first + i), end = window.cols - col(first + i);
#pragma unroll
      for (int j = 0; j < vector; ++j)
        if (j >= least && j < end) visit(i + j, start[j]);
    }
  }
};

template <class Element, class Only>
struct RegisterTile<Element, Only, void> : RegisterTile<Element, OneRow, Only> {};

// ---- Shared memory

__device__ __forceinline__ unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char kb_tiles[];
  return kb_tiles;
}

// One stage of a tile. A swizzle is the one that TMA and WGMMA use: the rows are cut into panels
// of that many bytes, and the 16-byte pieces of each are permuted by the row's number.
template <class Element, int Rows, int Cols, int Stages, int Pad, int Swizzle, int Offset>
struct SharedTile {
  static constexpr int rows = Rows, cols = Cols, stages = Stages, swizzle = Swizzle;
  static constexpr int stage_bytes = (Rows * (Cols + Pad) * sizeof(Element) + 15) / 16 * 16;
  int start;  // in bytes

  __device__ explicit SharedTile(int stage = 0) : start(Offset + stage * stage_bytes) {}

  __device__ Element* data() const { return reinterpret_cast<Element*>(dynamic_shared() + start); }

  __device__ static constexpr int index(int row, int col) {
    if constexpr (Swizzle == 0) {
      return row * (Cols + Pad) + col;
    } else {
      constexpr unsigned panel = Swizzle / sizeof(Element), piece = 16 / sizeof(Element);
      const unsigned turn = unsigned(row) * Swizzle / 128 % (Swizzle / 16);
      return (col / panel * Rows + row) * panel + (col % panel ^ turn * piece);
    }
  }

  __device__ Element& operator()(int row, int col) const { return data()[index(row, col)]; }
  __device__ Element& operator[](int col) const { return (*this)(0, col); }

  // The same stage as seen from (row, col). Constant positions in it cost no arithmetic.
  __device__ SharedTile from(int row, int col) const {
    static_assert(Swizzle == 0, "a swizzled tile looks different from each place");
    SharedTile moved = *this;
    moved.start += index(row, col) * int(sizeof(Element));
    asm("" : "+r"(moved.start));  // or the optimiser keeps a register for each position
    return moved;
  }

  // N neighbours, from a column that is a multiple of N.
  template <int N>
  __device__ Pack<Element, N>& pack(int row, int col) const {
    static_assert(Rows == 1 || (Cols + Pad) % N == 0, "this padding misaligns the rows' vectors");
    return reinterpret_cast<Pack<Element, N>&>((*this)(row, col));
  }
};

// ---- From global to shared memory, in the background

enum class Copy { straight, transposed };
enum class Edges { anywhere, none };

// The block's `Threads` threads start to copy a window into a stage, `Width` elements at a time,
// with zeros where the window ends. Its rows must start and end on multiples of `Width`.
// With `Edges::none`, the window must cover the whole tile or nothing of it.
template <int Threads, int Width, Copy How = Copy::straight, Edges Where = Edges::anywhere,
          class Tile, class Element>
__device__ __forceinline__ void copy_async(const Tile& to, const Window<const Element>& from) {
  constexpr bool turns = How == Copy::transposed;
  constexpr int bytes = Width * sizeof(Element);
  constexpr int rows = turns ? Tile::cols : Tile::rows, cols = turns ? Tile::rows : Tile::cols;
  static_assert(bytes == 4 || bytes == 8 || bytes == 16, "cp.async moves 4, 8 or 16 bytes");
  static_assert(cols % Width == 0 && (!turns || Width == 1), "`Width` does not fit this copy");
  // A transposing warp takes one 32-byte sector from each of a few rows, which padding can spread
  // over the banks.
  constexpr int most = turns ? 32 / bytes : Threads & -Threads, packs = cols / Width;
  constexpr int across = (packs & -packs) < most ? packs & -packs : most, down = Threads / across;
  static_assert(Threads % across == 0);
  const int first_row = threadIdx.x / across, first_col = threadIdx.x % across * Width;
  const auto place = [&](int row, int col) -> unsigned {
    return __cvta_generic_to_shared(to.data()) +
           sizeof(Element) * (turns ? to.index(col, row) : to.index(row, col));
  };
  const Element* source = from.at(first_row, first_col);
#pragma unroll
  for (int i = 0; i < rows; i += down, source += down * from.stride) {
    if (i + down > rows && first_row + i >= rows) break;
#pragma unroll
    for (int j = 0; j < cols; j += across * Width) {
      const unsigned target = Tile::swizzle
                                  ? place(first_row + i, first_col + j)
                                  : place(first_row, first_col) + (place(i, j) - place(0, 0));
      const int is_outside = Where == Edges::none
                                 ? min(from.rows, from.cols) <= 0
                                 : first_row >= from.rows - i || first_col >= from.cols - j;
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
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the latest `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace kb
