// Comes before the other headers in a library that should build quickly.
//
// The compiler then leaves the kernel as it is. The kernel calls the instructions' functions, and
// only those are optimised.
#pragma once

#define KB_INLINE inline __attribute__((visibility("hidden")))
#ifdef __clang__
#define KB_UNOPTIMISED __attribute__((optnone))
#else
#define KB_UNOPTIMISED \
  __attribute__((optimize("O0", "wrapv", "fp-contract=off", "no-strict-aliasing")))
#endif
