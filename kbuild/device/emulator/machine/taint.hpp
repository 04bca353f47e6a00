// How undefined bits pass from register to register. taint.py writes the calls.
//
// Registers are given by their numbers in a function's TaintFile. Number 0 is always defined, and
// stands for a constant. The functions are not inlined, which keeps the compiler quick.
#pragma once

#include "abi.hpp"

#define KB_OUT_OF_LINE static __attribute__((noinline, unused))

// It is on the heap, because a kernel may have more registers than a fiber's stack has room for.
struct TaintFile {
  Taint* const taints;

  explicit TaintFile(u32 count) : taints(new Taint[count]) {
    __builtin_memset(taints, 0, count * sizeof(Taint));
  }
  ~TaintFile() { delete[] taints; }
};

// Sets the undefined bits of `d`, which come from the first of the sources that has any.
KB_OUT_OF_LINE void taint_bits(Taint* s, u32 d, u64 bits, u32 a, u32 b = 0, u32 c = 0, u32 e = 0) {
  s[d] = {bits, s[s[a].bits ? a : s[b].bits ? b : s[c].bits ? c : e].origin};
}

// Any undefined bit of a source makes all of `d` undefined.
KB_OUT_OF_LINE void taint_all(Taint* s, u32 d, u32 a = 0, u32 b = 0, u32 c = 0, u32 e = 0) {
  if (s[a].bits | s[b].bits | s[c].bits | s[e].bits)
    taint_bits(s, d, ~0ull, a, b, c, e);
  else
    s[d].bits = 0;
}

KB_INLINE u64 whole_halves(u64 bits) {
  return (bits & 0xffff ? 0xffffu : 0) | (bits & 0xffff0000 ? 0xffff0000u : 0);
}

// The same, for each half of a packed type.
KB_OUT_OF_LINE void taint_halves(Taint* s, u32 d, u32 a = 0, u32 b = 0, u32 c = 0) {
  taint_bits(s, d, whole_halves(s[a].bits | s[b].bits | s[c].bits), a, b, c);
}

// In an integer sum or product, an undefined bit affects only itself and those above it.
KB_INLINE u64 and_above(u64 bits) { return bits | -bits; }

// A defined 0 in either operand decides that bit of an AND.
KB_INLINE u64 bits_of_and(u64 a, u64 a_bits, u64 b, u64 b_bits) {
  return (a_bits | b_bits) & (a | a_bits) & (b | b_bits);
}
