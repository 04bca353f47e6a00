// Describes a kernel's parameters as numbers, which kbuild reads back from the PTX.
// It follows the user's code, so its names keep clear of any that a macro is likely to have.
#pragma once

struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;

namespace kbuild_signature {

// The letter is f, b (bf16), i, u, c (plain char), ? (bool), v (void), p (pointer) or s (other).
template <char kb_letter_, class KbElement>
struct KbIs {
  static constexpr int kb_letter = kb_letter_, kb_size = sizeof(KbElement);
};

template <class KbT, bool = __is_enum(KbT)>
struct KbKind : KbIs<'s', char> {};
template <class KbT>
struct KbKind<KbT, true> : KbKind<__underlying_type(KbT)> {};
template <class KbT>
struct KbKind<KbT*, false> : KbIs<'p', void*> {};
template <class KbT, decltype(sizeof 0) kb_count>
struct KbKind<KbT[kb_count], false> : KbKind<KbT> {};

#define KBUILD_KIND(kb_type, kb_letter, kb_element) \
  template <>                                       \
  struct KbKind<kb_type, false> : KbIs<kb_letter, kb_element> {};
#define KBUILD_KINDS(kb_type, kb_letter, kb_vector) \
  KBUILD_KIND(kb_type, kb_letter, kb_type)          \
  KBUILD_KIND(kb_vector##1, kb_letter, kb_type)     \
  KBUILD_KIND(kb_vector##2, kb_letter, kb_type) KBUILD_KIND(kb_vector##3, kb_letter, kb_type)
#define KBUILD_NARROW_KINDS(kb_type, kb_letter, kb_vector) \
  KBUILD_KINDS(kb_type, kb_letter, kb_vector) KBUILD_KIND(kb_vector##4, kb_letter, kb_type)

KBUILD_NARROW_KINDS(float, 'f', float)
KBUILD_NARROW_KINDS(signed char, 'i', char)
KBUILD_NARROW_KINDS(short, 'i', short)
KBUILD_NARROW_KINDS(int, 'i', int)
KBUILD_NARROW_KINDS(unsigned char, 'u', uchar)
KBUILD_NARROW_KINDS(unsigned short, 'u', ushort)
KBUILD_NARROW_KINDS(unsigned, 'u', uint)
KBUILD_KINDS(double, 'f', double)
KBUILD_KINDS(long, 'i', long)
KBUILD_KINDS(long long, 'i', longlong)
KBUILD_KINDS(unsigned long, 'u', ulong)
KBUILD_KINDS(unsigned long long, 'u', ulonglong)
KBUILD_KIND(__half, 'f', short)
KBUILD_KIND(__half2, 'f', short)
KBUILD_KIND(__nv_bfloat16, 'b', short)
KBUILD_KIND(__nv_bfloat162, 'b', short)
KBUILD_KIND(char, 'c', char)
KBUILD_KIND(bool, '?', bool)
KBUILD_KIND(void, 'v', char)

template <class KbT>
struct KbBare {
  using KbType = KbT;
};
template <class KbT>
struct KbBare<const KbT> : KbBare<KbT> {};
template <class KbT>
struct KbBare<volatile KbT> : KbBare<KbT> {};
template <class KbT>
struct KbBare<const volatile KbT> : KbBare<KbT> {};

template <class KbT, class = void>
struct KbAlign {
  static constexpr int kb_bytes = 1;
};
template <class KbT>
struct KbAlign<KbT, decltype(void(sizeof(KbT)))> {
  static constexpr int kb_bytes = alignof(KbT);
};
template <>
struct KbAlign<void> {
  static constexpr int kb_bytes = 1;
};

struct KbParameter {
  int kb_is_pointer, kb_letter, kb_element_size, kb_size, kb_pointee_align;
};

template <class KbT>
struct KbDescribe {
  static constexpr KbParameter kb_value{0, KbKind<KbT>::kb_letter, KbKind<KbT>::kb_size,
                                        sizeof(KbT), 1};
};
template <class KbT>
struct KbDescribe<KbT*> {
  using KbPointee = typename KbBare<KbT>::KbType;
  static constexpr KbParameter kb_value{1, KbKind<KbPointee>::kb_letter, KbKind<KbPointee>::kb_size,
                                        8, KbAlign<KbPointee>::kb_bytes};
};

// Only a kernel's type has a definition here, and its last entry is there to make it non-empty.
template <class KbFunction>
struct KbSignature;
template <class... KbParameters>
struct KbSignature<void (*)(KbParameters...)> {
  KbParameter kb_parameters[sizeof...(KbParameters) + 1] = {KbDescribe<KbParameters>::kb_value...,
                                                            {1, 1, 1, 1, 1}};
};

}  // namespace kbuild_signature
