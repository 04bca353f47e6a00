"""Ask the compiler for kernels' symbols, their parameters' types and the layout of structs.

The probe is C++ that follows the user's source. It defines `__device__` variables whose initial
values are the answers, and those values are read back from the PTX.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kbuild.base.errors import CannotRun
from kbuild.build.ptx.entries import find_kernel
from kbuild.build.toolchain.job import CALLS, PROBE_HEADERS, CompileJob
from kbuild.build.toolchain.source_tree import MAIN
from kbuild.build.toolchain.type_codes import element_name, library_type
from kbuild.plan.artifact import CompiledKernel, MemberLayout, Parameter, member_owner
from kbuild.runtime.dtypes import DTYPES

_PROBE_VARIABLE = re.compile(
    r"^(?:\.visible )?\.global [^=;\n]*\bkbuild_"
    r"(kernel|signature|fact|address|targets|fact_target)_(\d+)\b"
    r"[^=;]*= *([^;]*);\n",
    re.MULTILINE,
)
_DEFINED = re.compile(rb"#[ \t]*define[ \t]+(\w+)")
_RECORD = struct.Struct("<5i")  # KbParameter, in signature.cuh
_TARGET = struct.Struct("<4i180s")  # KbTarget, below

# This finds what is behind a type's pointers and array bounds, and has the compiler name it.
# signature.cuh is part of every cache key and this is not, so what it tells must only add to that.
# Nor may it instantiate a static member, as KbAlign has: NVRTC would put that into the cubin.
# A compiler that cannot evaluate it gives no answer. A kernel receives a reference as a pointer.
_TARGETS = """\
namespace kbuild_signature { template <class KbT> struct KbDescribe<KbT&> : KbDescribe<KbT*> {}; }
#if __cplusplus >= 201402L && (!defined(__GNUC__) || __GNUC__ >= 9 || defined(__clang__))
namespace kbuild_signature {
struct KbTarget { int kb_pointers, kb_letter, kb_size, kb_align; char kb_name[180]; };
template <class KbT, class = void> struct KbAlignOf { enum { kb_bytes = 1 }; };
template <> struct KbAlignOf<void> { enum { kb_bytes = 1 }; };
template <class KbT>
struct KbAlignOf<KbT, decltype(void(sizeof(KbT)))> { enum { kb_bytes = alignof(KbT) }; };
template <class KbT> struct KbBehind {
  __host__ __device__ static constexpr KbTarget kb_get(int kb_pointers) {
    KbTarget kb_made{kb_pointers, KbKind<KbT>::kb_letter, KbKind<KbT>::kb_size,
                     KbAlignOf<KbT>::kb_bytes, {}};
    const char* kb_text = __PRETTY_FUNCTION__;
    while (*kb_text && *kb_text != '=') ++kb_text;
    for (int kb_at = 0; kb_at < 179 && kb_text[kb_at]; ++kb_at)
      kb_made.kb_name[kb_at] = kb_text[kb_at];
    return kb_made;
  }
};
template <class KbT> struct KbBehind<KbT*> {
  __host__ __device__ static constexpr KbTarget kb_get(int kb_pointers) {
    return KbBehind<typename KbBare<KbT>::KbType>::kb_get(kb_pointers + 1);
  }
};
template <class KbT> struct KbBehind<KbT&> : KbBehind<KbT*> {};
template <class KbT> struct KbBehind<KbT* __restrict__> : KbBehind<KbT*> {};
template <class KbT, decltype(sizeof 0) kb_count>
struct KbBehind<KbT[kb_count]> : KbBehind<typename KbBare<KbT>::KbType> {};
template <class KbFunction> struct KbTargets { int kb_none = 1; };
template <class... KbTs> struct KbTargets<void (*)(KbTs...)> {
  KbTarget kb_all[sizeof...(KbTs) + 1] = {KbBehind<KbTs>::kb_get(0)..., {1, 1, 1, 1, {}}};
};
}
#define KBUILD_TARGETS(kb_name, kb_type) __device__ kbuild_signature::KbTargets<kb_type> kb_name{};
#define KBUILD_TARGET(kb_name, kb_type) __device__ kbuild_signature::KbTarget kb_name = \\
  kbuild_signature::KbBehind<kbuild_signature::KbValue<kb_type>::KbType>::kb_get(0);
#else
#define KBUILD_TARGETS(kb_name, kb_type)
#define KBUILD_TARGET(kb_name, kb_type)
#endif
"""

# This follows members.cuh. KbStructIn is the struct that a type points to, or is an array of.
# KBUILD_LAYOUT gives what KBUILD_FACT does, and that struct's size beside the offset.
# The pragma lets it name members that are not public.
_LAYOUTS = """\
#pragma nv_diag_suppress 265, 269, 330, 410
namespace kbuild_signature {
template <class KbT> struct KbStructIn : KbBare<KbT> { enum { kb_size = 0 }; };
template <class KbT> struct KbStructIn<KbT*> : KbBare<KbT> { enum { kb_size = sizeof(KbT) }; };
template <class KbT, decltype(sizeof 0) kb_count>
struct KbStructIn<KbT[kb_count]> : KbStructIn<KbT*> {};
template <class KbT> struct KbReceived { using KbType = KbT; };
template <class KbT> struct KbReceived<KbT&> { using KbType = KbT*; };
}
#define KBUILD_STRUCT_IN(kb_type) \\
  kbuild_signature::KbStructIn<kbuild_signature::KbValue<kb_type>::KbType>
#define KBUILD_LAYOUT(kb_name, kb_type, kb_offset, kb_size) \\
  __device__ kbuild_signature::KbFact kb_name{ \\
      kbuild_signature::KbDescribe<kbuild_signature::KbValue<kb_type>::KbType>::kb_value, \\
      {(int)(kb_offset), kb_size, 0, 0, 0}, {1, 1, 1, 1, 1}};
"""


@dataclass(frozen=True)
class ProbedKernel:
    symbol: str
    parameters: tuple[Parameter, ...]


def with_probe(job: CompileJob, kernels: Sequence[str]) -> bytes:
    """Return the source and its probe, which has a line for each kernel and each layout query."""
    layout_queries = job.layout_queries
    lines = [_kernel_probe(index, kernel) for index, kernel in enumerate(kernels)]
    lines += [_layout_probe(index, layout_queries) for index in range(len(layout_queries))]
    definitions = _TARGETS + _LAYOUTS if layout_queries else _TARGETS
    macros = _clashing_macros(job, definitions)
    hide = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in macros)
    restore = "".join(f'#pragma pop_macro("{name}")\n' for name in macros)
    questions = "".join(f"{line}\n" for line in ("#line 1", *lines))
    source, include, ending = job.tree.files[MAIN].rpartition(b"#include <kbuild/")
    probe = f'#line 1 "{CALLS}"\n{definitions}{restore}{questions}'
    return source + hide.encode() + include + ending + probe.encode()


def _clashing_macros(job: CompileJob, definitions: str) -> list[str]:
    """Return the user's macros that would change the probe's own text, as `#define uint` would."""
    own = [data for name, data in job.tree.files.items() if name.endswith(PROBE_HEADERS)]
    code = re.sub(rb"//.*", b"", b"".join((*own, definitions.encode())))
    defined = {name for data in job.tree.files.values() for name in _DEFINED.findall(data)}
    defined.update(each.partition("=")[0].encode() for each in job.flags.definitions())
    return sorted(name.decode() for name in defined & set(re.findall(rb"\b[a-z]\w*", code)))


def _kernel_probe(index: int, kernel: str) -> str:
    before, address = "", f"&{kernel}"
    if kernel.endswith(")"):  # An overload's parameter types may belong to its namespaces.
        name, _, parameters = kernel[:-1].rpartition("(")
        scopes = name.partition("<")[0].removeprefix("::").split("::")[:-1]
        usings = (f"using namespace ::{'::'.join(scopes[: n + 1])}; " for n in range(len(scopes)))
        before = (
            f"namespace kbuild_{index} {{ {''.join(usings)}using KbF = void (*)({parameters}); }} "
        )
        address = f"static_cast<kbuild_{index}::KbF>(&{name})"
    return (
        f'{before}extern "C" {{ __device__ auto kbuild_kernel_{index} = {address}; __device__'
        f" kbuild_signature::KbSignature<decltype(kbuild_kernel_{index})>"
        f" kbuild_signature_{index}{{}};"
        f" KBUILD_TARGETS(kbuild_targets_{index}, decltype(kbuild_kernel_{index})) }}"
    )


def _layout_probe(index: int, queries: Sequence[tuple[str, str]]) -> str:
    owner, member = queries[index]
    aliases = f"using KbOwner{index} = {_owner_type(owner, queries)};"
    if member:
        struct_in = f"KBUILD_STRUCT_IN(KbOwner{index})"
        part = f"(({struct_in}::KbType*)0)->{member}"
        aliases += f" using KbMember{index} = decltype({part});"
        own_type, place = f"KbMember{index}", f"KBUILD_OFFSET(&{part}), {struct_in}::kb_size"
        address = ""
    else:
        own_type, place = f"KbOwner{index}", "0, 0"
        address = f"__device__ auto kbuild_address_{index} = &::{owner};"
    layout = f"KBUILD_LAYOUT(kbuild_fact_{index}, {own_type}, {place})"
    layout += f" KBUILD_TARGET(kbuild_fact_target_{index}, {own_type})"
    return f'{aliases} extern "C" {{ {layout} {address} }}'


def _owner_type(owner: str, queries: Sequence[tuple[str, str]]) -> str:
    """`owner` is a variable's name, "KERNEL:POSITION" for a parameter, or an earlier member."""
    for index, query in enumerate(queries):
        if member_owner(*query) == owner:
            return f"KbMember{index}"
    kernel, _, position = owner.partition(":")
    if kernel.isdigit():
        declared = f"kbuild_signature::KbNth<{position}, decltype(kbuild_kernel_{kernel})>::KbType"
        return f"kbuild_signature::KbReceived<{declared}>::KbType"
    return f"decltype(::{owner})"


def _unpack(form: struct.Struct, initializer: str) -> list[tuple[Any, ...]]:
    data = bytes(int(number) for number in re.findall(r"\d+", initializer))
    data += bytes(-len(data) % form.size)  # PTX leaves out trailing zeros
    return list(form.iter_unpack(data))


def _records(initializer: str) -> list[tuple[int, ...]]:
    """Decode an array of KbParameter, without the record that marks its end."""
    return _unpack(_RECORD, initializer)[:-1]


def _parameter(record: tuple[int, ...], targets: Iterator[tuple[Any, ...]]) -> Parameter:
    """The next of `targets` is this parameter's KbTarget, if the compiler gave any."""
    is_pointer, type_code, element_size, size, alignment = record
    element = element_name(type_code, element_size)
    if target := next(targets, None):
        pointers, type_code, element_size, behind_alignment, text = target
        name = text.decode(errors="replace").strip("= \0").removesuffix("]")
        if pointers >= is_pointer:
            behind = library_type(name) or element_name(type_code, element_size)
            if pointers > is_pointer and behind in DTYPES and behind_alignment > element_size:
                behind = "void"  # A vector may only carry bytes.
            element = behind + "*" * (pointers - is_pointer)
    return Parameter(bool(is_pointer), element, size, alignment)


def read_probe(
    ptx: str, layout_queries: Sequence[tuple[str, str]]
) -> tuple[list[ProbedKernel], list[MemberLayout]]:
    """Return the answers that the compiler wrote into `ptx`."""
    values = {
        (kind, int(index)): text.strip() for kind, index, text in _PROBE_VARIABLE.findall(ptx)
    }
    kernels = []
    for index in range(sum(kind == "kernel" for kind, _ in values)):
        targets = iter(_unpack(_TARGET, values.get(("targets", index), "")))
        records = _records(values["signature", index])
        parameters = tuple(_parameter(record, targets) for record in records)
        kernels.append(ProbedKernel(values["kernel", index], parameters))
    layouts = []
    for index, (owner, member) in enumerate(layout_queries):
        records = _records(values.get(("fact", index), ""))
        if len(records) == 2:
            offset, item_size = records[1][:2]
            symbol = values.get(("address", index), "").removeprefix("generic(").rstrip(")")
            targets = iter(_unpack(_TARGET, values.get(("fact_target", index), "")))
            own_type = _parameter(records[0], targets)
            layouts.append(MemberLayout(owner, member, own_type, offset, symbol, item_size))
    return kernels, layouts


def without_probe(ptx: str) -> str:
    """Remove the probe's variables, except from a debug build, whose sections refer to them."""
    return ptx if ".debug_info" in ptx else _PROBE_VARIABLE.sub("", ptx)


def describe_kernel(name: str, kernel: ProbedKernel, ptx: str, ptxas_log: str) -> CompiledKernel:
    """Add a kernel's resources, from the log of ptxas, and its launch bounds, from the PTX."""
    report = re.search(
        rf"Compiling entry function '{re.escape(kernel.symbol)}'"
        r".*?(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores"
        r".*?Used (?P<registers>\d+) registers(?P<rest>[^\n]*)",
        ptxas_log,
        re.DOTALL,
    )
    if report is None:
        raise CannotRun(f"ptxas did not report the resources of `{name}`:\n{ptxas_log}")
    shared = re.search(r"(\d+) bytes smem", report["rest"])
    barriers = re.search(r"used (\d+) barriers", report["rest"])
    stack_with_calls = re.search(r"(\d+) bytes cumulative stack", report["rest"])
    definition = find_kernel(ptx, kernel.symbol)
    directives = ptx[definition.directives] if definition else ""

    def directive(word: str) -> tuple[int, ...]:
        match = re.search(rf"\.{word} ([\d, ]+)", directives)
        return tuple(map(int, match[1].split(","))) if match else ()

    max_block, cluster = directive("maxntid"), directive("reqnctapercluster")
    return CompiledKernel(
        name=name,
        symbol=kernel.symbol,
        parameters=kernel.parameters,
        registers=int(report["registers"]),
        spill_bytes=int(report["spills"]),
        stack_bytes=int(stack_with_calls[1] if stack_with_calls else report["stack"]),
        shared_bytes=int(shared[1]) if shared else 0,
        max_threads=math.prod(max_block) if max_block else 0,
        cluster=(*cluster, 1, 1)[:3] if cluster else (),
        barriers=int(barriers[1]) if barriers else 0,
    )
