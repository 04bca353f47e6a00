// Describes structs' members and a module's variables, as signature.cuh does parameters.
#pragma once

#include <kbuild/signature.cuh>

namespace kbuild_signature {

template <int kb_index, class KbFunction>
struct KbNth;
template <int kb_index, class KbFirst, class... KbRest>
struct KbNth<kb_index, void (*)(KbFirst, KbRest...)> : KbNth<kb_index - 1, void (*)(KbRest...)> {};
template <class KbFirst, class... KbRest>
struct KbNth<0, void (*)(KbFirst, KbRest...)> {
  using KbType = KbFirst;
};

template <class KbT>
struct KbValue : KbBare<KbT> {};
template <class KbT>
struct KbValue<KbT&> : KbValue<KbT> {};
template <class KbT>
struct KbValue<KbT* __restrict__> : KbBare<KbT*> {};
template <class KbT>
struct KbValue<KbT* const __restrict__> : KbBare<KbT*> {};

// It has the form of a signature: one parameter, one that holds the offset, and an end.
struct KbFact {
  KbParameter kb_value, kb_offset, kb_end;
};

}  // namespace kbuild_signature

#ifdef __CUDACC_RTC__
#define KBUILD_OFFSET(kb_address) __INTADDR__(kb_address)
#else
#define KBUILD_OFFSET(kb_address) (unsigned long long)(kb_address)
#endif

#define KBUILD_FACT(kb_name, kb_type, kb_offset)                                              \
  __device__ kbuild_signature::KbFact kb_name{                                                \
      kbuild_signature::KbDescribe<kbuild_signature::KbValue<kb_type>::KbType>::kb_value,     \
      {(int)(kb_offset), 0, 0, 0, 0},                                                         \
      {1, 1, 1, 1, 1}};
