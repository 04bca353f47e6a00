// How the kernels of [compute] read and write a few neighbouring elements of a row.
#pragma once

#include "compute_math.cuh"
#include "overlap.cuh"
#include "pack.cuh"

namespace kb {

// A Vector is N elements as they lie in memory. As words, they stay packed in their registers.
template <class T, int N>
struct Vector {
  static constexpr int bytes = N * sizeof(T);
  static constexpr int words = (bytes + 3) / 4;
  unsigned word[words];

  // Returns an element. A float of under 32 bits is widened to f32.
  __device__ __forceinline__ auto operator[](int i) const {
    if constexpr (is_same<T, __nv_bfloat16>) {
      return __uint_as_float(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
    } else {
      const int first = i * sizeof(T) / 4;
      const unsigned long long bits = sizeof(T) == 8 ? word[first] | (0ull + word[first + 1]) << 32
                                                     : word[first] >> i * sizeof(T) % 4 * 8;
      T element;
      memcpy(&element, &bits, sizeof element);
      if constexpr (is_half<T> || is_fp8<T>)
        return static_cast<float>(element);
      else
        return element;
    }
  }

  // Sets an element that is still zero.
  __device__ __forceinline__ void set(int i, const Bits<sizeof(T)>& bits) {
    if constexpr (sizeof(T) < 4) {
      word[i * sizeof(T) / 4] |= unsigned(bits.word) << i * sizeof(T) % 4 * 8;
    } else {
#pragma unroll
      for (int j = 0; j < sizeof(T) / 4; ++j) word[i * sizeof(T) / 4 + j] = bits.word[j];
    }
  }

  template <class From>
  __device__ __forceinline__ static Vector rounded(const From (&values)[N]) {
    Vector vector{};
    if constexpr (N > 1 && is_same<From, float> && (is_half<T> || is_fp8<T>)) {
#pragma unroll
      for (int i = 0; i < N; i += 2)
        vector.word[i * sizeof(T) / 4] |= round_pair<T>(values[i], values[i + 1])
                                          << i * sizeof(T) % 4 * 8;
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const T element = round_to<T>(values[i]);
        Bits<sizeof(T)> bits;
        memcpy(&bits, &element, sizeof bits);
        vector.set(i, bits);
      }
    }
    return vector;
  }

  __device__ __forceinline__ static Vector load_elements(const T* from) {
    Vector vector{};
    if constexpr (sizeof(T) == 2 && N >= 4) {
      vector.load_pairs(from);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) vector.set(i, reinterpret_cast<const Bits<sizeof(T)>*>(from)[i]);
    }
    return vector;
  }

  // Elements of 16 bits move in aligned pairs. That may leave one over at each end.
  __device__ __forceinline__ void load_pairs(const T* from) {
    if (!elements_to_alignment<2>(from)) {
#pragma unroll
      for (int i = 0; i < words; ++i) word[i] = reinterpret_cast<const unsigned*>(from)[i];
      return;
    }
    const auto* singles = reinterpret_cast<const unsigned short*>(from);
    unsigned before = singles[0] << 16;
#pragma unroll
    for (int i = 0; i < words; ++i) {
      const unsigned after =
          i + 1 < words ? reinterpret_cast<const unsigned*>(from + 1)[i] : singles[N - 1];
      word[i] = __funnelshift_r(before, after, 16);
      before = after;
    }
  }

  __device__ __forceinline__ void store_elements(T* to, long long stride = 1) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Bits<sizeof(T)> bits;
      if constexpr (sizeof(T) < 4)
        bits.word = word[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8;
      else
        memcpy(&bits, word + i * sizeof(T) / 4, sizeof bits);
      reinterpret_cast<Bits<sizeof(T)>*>(to)[i * stride] = bits;
    }
  }

  // These four need an address that is a multiple of `bytes`.
  __device__ __forceinline__ static Vector load(const T* from) {
    Vector vector{};
    const Bits<bytes> bits = *reinterpret_cast<const Bits<bytes>*>(from);
    memcpy(&vector, &bits, bytes);
    return vector;
  }

  // After a conditional load of 16 bits, the compiler would widen the element at once. So it would
  // wait for each such load before it started the next.
  __device__ __forceinline__ static Vector load_global(const T* from) {
    if constexpr (bytes == 2) {
      Vector v;
      asm volatile("ld.global.u16 %0, [%1];"
                   : "=r"(v.word[0])
                   : "l"(__cvta_generic_to_global(from)));
      return v;
    } else {
      return load(from);
    }
  }

  // This leaves nothing in L1. Unlike pack.cuh's load_once, it may read what its kernel writes.
  __device__ __forceinline__ static Vector stream(const T* from) {
    if constexpr (bytes == 16) {
      Vector v;
      asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(v.word[0]), "=r"(v.word[1]), "=r"(v.word[2]), "=r"(v.word[3])
                   : "l"(__cvta_generic_to_global(from)));
      return v;
    } else {
      return load_global(from);
    }
  }

  __device__ __forceinline__ void store(T* to) const {
    if constexpr (bytes == 8) {
      __stwb(reinterpret_cast<uint2*>(to), uint2{word[0], word[1]});
    } else {
      Bits<bytes> bits;
      memcpy(&bits, this, bytes);
      store_bits<Reuse::maybe>(reinterpret_cast<Bits<bytes>*>(to), bits);
    }
  }
};

// Returns one element, widened as a Vector's are.
template <class T>
__device__ __forceinline__ auto load(const T* from) {
  return Vector<T, 1>::load_elements(from)[0];
}

// This leaves the element as it is, so that nothing waits for it yet. It is 0 unless `given`.
template <class T>
__device__ __forceinline__ Vector<T, 1> load_scalar(const T* from, bool given = true) {
  return given ? Vector<T, 1>::load_global(from) : Vector<T, 1>{};
}

__device__ __forceinline__ bool is_inside(long long position, long long length) {
  return static_cast<unsigned long long>(position) < length;
}

// The compiler then computes the pointer once, and not from its parts for each access.
template <class T>
__device__ __forceinline__ T* pinned(T* pointer) {
  const char* bytes = reinterpret_cast<const char*>(pointer);
  asm("" : "+l"(bytes));
  __builtin_assume(__isGlobal(bytes));
  return reinterpret_cast<T*>(const_cast<char*>(bytes));
}

// The compiler then keeps no result that it has computed from `value`.
template <class T>
__device__ __forceinline__ void hide_from_compiler(T& value) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (unsigned& word : words) asm volatile("" : "+r"(word));
  memcpy(&value, words, sizeof value);
}

// In rows of up to this length, the sum of two columns' numbers fits in an int.
inline constexpr int longest_short_row = (1 << 30) - 1;

// A Span is the N neighbouring columns that a thread works on at one time. They lie `offset`
// elements after the pointers that it takes. If `Aligned`, every buffer has a Vector there.
// `Col` may be int if the rows are no longer than `longest_short_row`.
template <int N, bool Aligned, class Offset = int, class Col = long long>
struct Span {
  static constexpr int size = N;
  template <class T>
  using Values = Vector<T, N>;
  Col first;  // the number of its first column
  Offset offset;

  __device__ long long col(int i) const { return first + i; }

  // Comparing these two is the same as comparing the columns, and takes only 32 bits.
  __device__ int place(int i) const { return i; }
  __device__ int place_of(long long col) const {
    if constexpr (is_same<Col, int>)
      return int(clamp<long long>(col, -1, longest_short_row)) - first;
    else
      return clamp(col, first - 1, first + N) - first;
  }

  // A buffer that is not `given` has zeros.
  template <class T>
  __device__ __forceinline__ Values<T> load(const T* row, bool given = true) const {
    if (!given) return {};
    if (Aligned || !elements_to_alignment<N>(row + offset))
      return Values<T>::load_global(row + offset);
    return Values<T>::load_elements(row + offset);
  }

  // This is `load` for elements that are not needed again. Rows that are not aligned share their
  // cache lines, so they still need L1.
  template <class T>
  __device__ __forceinline__ Values<T> stream(const T* row) const {
    return Aligned ? Values<T>::stream(row + offset) : load(row);
  }

  template <class T>
  __device__ __forceinline__ void prefetch(const T* row) const {
    prefetch_to_l2(row + offset);
  }

  template <class T, class From>
  __device__ __forceinline__ void store(T* row, const From (&values)[N]) const {
    const auto vector = Values<T>::rounded(values);
    if (Aligned || !elements_to_alignment<N>(row + offset))
      vector.store(row + offset);
    else
      vector.store_elements(row + offset);
  }

  // Sets `values` to the elements at `position(column)` in a row of `length`, or to `outside`. That
  // position must rise by one from each column to the next, except where it wraps around. If it
  // `is_shift`, it does that only at the row's end.
  template <class Value, class T, class Position>
  __device__ __forceinline__ void gather(Value (&values)[N], const T* row, long long length,
                                         Value outside, bool is_shift, Position position) const {
    const long long start = position(first);
    const auto rises_throughout = [&] { return position(first + N - 1) - start == N - 1; };
    if (length >= N && is_inside(start, length - (N - 1)) && (is_shift || rises_throughout()) &&
        !elements_to_alignment<N>(row + start))
      return unpack(values, row + start);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = outside;
    if ((start <= -N || start >= length) && (is_shift || rises_throughout())) return;
    fill_singly(values, [&](int i) {
      const long long at = position(first + i);
      return is_inside(at, length) ? Value(kb::load(row + at)) : outside;
    });
  }

  // This is `gather` for the position (column + shift) % length, where both are less than `length`.
  template <class Value, class T>
  __device__ __forceinline__ void rotate(Value (&values)[N], const T* row, Col length,
                                         Col shift) const {
    const Col start = first + (first < length - shift ? shift : shift - length);
    if (start <= length - N && !elements_to_alignment<N>(row + start))
      return unpack(values, row + start);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = 0;
    fill_singly(values, [&](int i) {
      return kb::load(row + start + (i < length - start ? i : i - length));
    });
  }

 private:
  template <class Value, class T>
  __device__ __forceinline__ static void unpack(Value (&values)[N], const T* aligned) {
    const auto vector = Values<T>::load(aligned);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = vector[i];
  }

  // The values move down by one each time, so that this rare loop need not be unrolled.
  template <class Value, class Element>
  __device__ __forceinline__ static void fill_singly(Value (&values)[N], Element element) {
#pragma unroll 1
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int j = 1; j < N; ++j) values[j - 1] = values[j];
      values[N - 1] = element(i);
    }
  }
};

template <int N>
using ShortSpan = Span<N, true, int, int>;

// This is N elements in `Together` at a time. Each such part keeps its own register, so that
// nothing waits for one load before the next starts.
template <class T, int N, int Together>
struct SplitVector {
  Vector<T, Together> parts[N / Together];
  __device__ __forceinline__ auto operator[](int i) const {
    return parts[i / Together][i % Together];
  }
};

// This says how the elements of a LooseSpan move.
enum class Loose {
  singly,       // in any kind of memory
  in_fours,     // The same, but those of 16 bits are aligned, and move together.
  conditional,  // singly from global memory, with loads that a branch may skip
};

// This is a Span that has no Vector, since each lane has a row with an alignment of its own. In a
// transposed stage, its elements also lie `stride` apart.
template <int N, Loose Moves = Loose::singly>
struct LooseSpan : ShortSpan<N> {
  template <class T>
  static constexpr int together = Moves == Loose::in_fours && sizeof(T) == 2 ? 4 : 1;

  template <class T>
  using Values = SplitVector<T, N, together<T>>;

  template <class T>
  __device__ __forceinline__ Values<T> load(const T* row, bool given = true,
                                            long long stride = 1) const {
    using Part = Vector<T, together<T>>;
    Values<T> values{};
#pragma unroll
    for (int i = 0; i < N && given; i += together<T>) {
      const T* from = row + this->offset * stride + i * stride;
      values.parts[i / together<T>] =
          Moves == Loose::conditional ? Part::load_global(from) : Part::load(from);
    }
    return values;
  }

  template <class T>
  __device__ __forceinline__ Values<T> stream(const T* row) const {
    return load(row);
  }

  template <class T, class From>
  __device__ __forceinline__ void store(T* row, const From (&values)[N],
                                        long long stride = 1) const {
    const auto vector = Vector<T, N>::rounded(values);
    if constexpr (together<T> == 4)
      *reinterpret_cast<uint2*>(row + this->offset) = {vector.word[0], vector.word[1]};
    else
      vector.store_elements(row + this->offset * stride, stride);
  }

  template <class Value, class T, class Position>
  __device__ __forceinline__ void gather(Value (&values)[N], const T* row, long long length,
                                         Value outside, bool, Position position) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const long long at = position(this->col(i));
      values[i] = is_inside(at, length) ? Value(kb::load(row + at)) : outside;
    }
  }

  template <class Value, class T>
  __device__ __forceinline__ void rotate(Value (&values)[N], const T* row, int length,
                                         int shift) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int at = this->first + i + shift;
      values[i] = kb::load(row + (at < length ? at : at - length));
    }
  }
};

// This is the work of one thread on one Span of a row. It has the members of a RowWalk, and if the
// stage reduces, the Span is the whole row. compute_rows.cuh says what a Stage is.
template <class Stage, class Span>
struct SpanWalk {
  typename Stage::Row row;
  Span span;
  typename Stage::template Held<Span> held;
  typename Stage::template Shared<Span> shared;
  typename Stage::Scalars scalars;

  __device__ __forceinline__ void start(const Stage& stage, unsigned number, unsigned col) {
    span.first = col & longest_short_row;
    span.offset = 0;
    row = stage.row(number, span.first);
  }

  __device__ __forceinline__ void load(const Stage& stage) {
    held = stage.load(row, span);
    scalars = stage.load_scalars(row);
  }

  __device__ __forceinline__ void run(const Stage& stage) {
    shared = stage.load_shared(row, span);
    stage.run(row, scalars, *this);
  }

  template <class Use>
  __device__ __forceinline__ void pass(Use use) const {
    use(span, held, shared);
  }

  template <class... Reducers>
  __device__ bool merge(Reducers&...) const {
    return true;
  }

  __device__ bool leads() const { return span.first == 0; }
};

// This says what a stage does with a buffer. It does neither if the caller has not given that one.
struct Access {
  bool reads, writes;
};

// Returns `memory` as a pointer to elements of the first argument's type.
template <class T>
__device__ __forceinline__ T* as_elements_of(const T*, const void* memory) {
  return static_cast<T*>(const_cast<void*>(memory));
}

}  // namespace kb
