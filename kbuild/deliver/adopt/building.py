"""Build a draft, adding the flags, headers and macros that the compiler's errors call for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from kbuild.base.errors import KbuildError, first_line
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.recipe_text import toml
from kbuild.deliver.adopt.runner import DraftRunner
from kbuild.deliver.adopt.undefined_macros import (
    undefined_macros,
    with_macros,
    without_doubtful_macros,
)
from kbuild.hardware.target import Arch
from kbuild.recipe.expr import Value
from kbuild.runtime.dtypes import DTYPES

# These are added if the compiler's error has the words. torch gives most to every extension.
_FLAGS_FOR_ERRORS = {
    "--expt-relaxed-constexpr": ["--expt-relaxed-constexpr"],
    "--extended-lambda": ["--extended-lambda"],
    '"(concept|consteval)" is undefined|no member "(span|bit_cast|numbers)"': ["-std=c++20"],
    # An old copy of CUB includes Thrust, which would bring in the toolkit's CUB beside it.
    "/thrust/system/cuda/|/cub/.*already": ["-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP"],
    'more than one|"operator.*(__half|bfloat16).* has already been defined': [
        "-D__CUDA_NO_HALF_OPERATORS__",
        "-D__CUDA_NO_HALF_CONVERSIONS__",
        "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
        "-D__CUDA_NO_HALF2_OPERATORS__",
    ],
}
# A source may count on another header to include one of these, or on an older version of torch.
_HEADERS_FOR_NAMES = {
    r"u?int(8|16|32|64|ptr)_t|U?INT(8|16|32|64)_(MIN|MAX)": "cstdint",
    r"(FLT|DBL)_(MIN|MAX|EPSILON)": "cfloat",
    r"U?(INT|LONG|LLONG|SHRT|CHAR)_(MIN|MAX)|CHAR_BIT": "climits",
    r"CUDART_(INF|NAN|PI)(_F)?": "math_constants.h",
    r"(__)?half2?|__(float2half|half2float)\w*": "cuda_fp16.h",
    r"(__)?nv_bfloat162?": "cuda_bf16.h",
    r"__nv_fp8\w+": "cuda_fp8.h",
    r"(make_)?cu(Float|Double)?Complex|cuC(real|imag|add|sub|mul|div|abs|onj)f?": "cuComplex.h",
    **{name: name for name in ("array", "map", "set", "string", "tuple", "vector")},
    **{name: name for name in ("optional", "unordered_map", "unordered_set", "complex")},
    r"(make_)?pair": "utility",
    r"mem(cpy|set)": "cstring",
    r"(shared|unique)_ptr": "memory",
    "assert": "cassert",
    "printf": "cstdio",
    "numeric_limits": "limits",
    r"(is_same|enable_if|conditional)(_[tv])?": "type_traits",
    "gpuAtomicAdd": "ATen/cuda/Atomic.cuh",
    r"ScalarType\w*": "c10/core/ScalarType.h",
    "acc_type": "ATen/AccumulateType.h",
    "opmath_type": "ATen/OpMathType.h",
    "ceil_div": "ATen/ceil_div.h",
    "CUDA_KERNEL_LOOP": "ATen/cuda/detail/KernelUtils.h",
}
# These are tried for a template's type that nothing gives, if the compiler's error has the words.
_TYPES_FOR_ERRORS = {
    "pointer": ["float*"],
    "integral": ["int"],
    "class type|initializer|no suitable|no operator|no instance": ["float2", "float3", "float4"],
}
_OTHER_INTEGERS = (1, 32, 128)  # for a template's integer that nothing gives
_OWN_INSTRUCTIONS = (Arch(90, "a"), Arch(100, "a"), Arch(120, "a"))
_MISSING_OR_TWICE = re.compile(r'"(\w+)" (?:is undefined|has already been)')
_MEANS_CUDA = re.compile(r"\w*(WITH|USE|HAVE|ENABLE|GOOGLE)_(CUDA|GPU)")
_MOST_SWITCHES = 2  # that are tried for one error
_MOST_BUILDS = 16  # Once as many have failed, a kernel's other drafts get no remedies.


def build_with_remedies(draft: Draft, runner: DraftRunner) -> tuple[Draft, KbuildError | None]:
    """Return the draft as it builds, or else the one that got furthest, with its error.

    The search is depth-first. A remedy that leaves the error as it was is taken no further.
    """
    failures: list[tuple[Draft, KbuildError]] = []  # each with another error than the one before
    pending = [(draft, "")]  # each with the error that it is meant to cure
    for _ in range(_MOST_BUILDS):
        if not pending or (failures and runner.failed_builds >= _MOST_BUILDS):
            break
        tried, cured = pending.pop()
        try:
            runner.build(tried)
        except KbuildError as error:
            if (first := first_line(str(error))) != cured:
                failures.append((tried, error))
                pending += reversed([(each, first) for each in _remedies(tried, str(error))])
        else:
            return tried, None
    # A flag that defines a macro may have caused its error, and not only uncovered it.
    sure = [
        (tried, error)
        for tried, error in failures
        if tried is draft or (tried.guesses == draft.guesses and _macros(tried) == _macros(draft))
    ]
    return max(sure, key=lambda each: len(each[0].flags) + len(each[0].headers))


def _macros(draft: Draft) -> list[str]:
    known = {flag for flags in _FLAGS_FOR_ERRORS.values() for flag in flags}
    return [flag for flag in draft.flags if flag.startswith("-D") and flag not in known]


def _remedies(draft: Draft, error: str) -> Iterator[Draft]:
    first = first_line(error)
    for names, header in _HEADERS_FOR_NAMES.items():
        if (
            re.search(rf'(identifier|member) "({names})"|: ({names}) is not a template', first)
            and header not in draft.headers
        ):
            yield replace(draft.copy(), headers=[*draft.headers, header])
    # A source's macro, such as `N`, may break a header that comes after it.
    clash = re.search(r"\(in \S*/include/([\w.]+\.h):\d+\)", first)
    if clash and clash[1] not in draft.headers:
        yield replace(draft.copy(), headers=[*draft.headers, clash[1]])
    undefined = re.search(r"uses `(.+)`, which is declared but not defined", first)
    if undefined and (file := draft.macros.file_defining(undefined[1])) and file not in draft.link:
        yield replace(draft.copy(), link=[*draft.link, file])
    if "cannot resolve `" in first and not draft.overload:  # A host function may have its name.
        yield replace(draft.copy(), overload=draft.parameter_types)
    if ".target" in first and draft.arch is None:
        yield from (replace(draft.copy(), arch=each) for each in _OWN_INSTRUCTIONS)
    if other_draft := without_doubtful_macros(draft, error):
        yield other_draft
    for flags in _flags_to_try(draft, error):
        other = replace(draft.copy(), flags=[*draft.flags, *flags])
        other.notes.append(f"the compiler's errors called for {' '.join(flags)}")
        for name in (flag.removeprefix("-D") for flag in flags):
            is_switch = name in draft.macros.source.switches and not _MEANS_CUDA.fullmatch(name)
            is_open = draft.macros.may_be_configured(name) and not draft.macros.is_configured_on(
                name
            )
            if is_switch and is_open:
                other.guesses.append(f"no file defines `{name}`, but the project's build may")
        yield other
    if macros := undefined_macros(draft, error):
        yield from with_macros(draft, macros, error)
    elif re.search("instantiation of|too much shared data", error):
        yield from _with_other_template_arguments(draft, first)
        yield from _with_other_variants(draft, first)


def _with_other_template_arguments(draft: Draft, message: str) -> Iterator[Draft]:
    """Yield drafts that differ in one of the template arguments that no caller gives."""
    for_error = (types for words, types in _TYPES_FOR_ERRORS.items() if re.search(words, message))
    types = [each for group in for_error for each in group]
    open_types = [name for name in draft.open_template_arguments if name in draft.variants]
    for name in open_types:
        yield from (_with_fixed_type(draft, name, each) for each in types)
    if open_types[1:] and "integral" in message:  # An expression may mix several.
        yield reduce(partial(_with_fixed_type, cpp_type="int"), open_types, draft)
    for name in draft.open_template_arguments:
        for value in _OTHER_INTEGERS if name in draft.params and not types else ():
            other = draft.copy()
            other.open_template_arguments.remove(name)
            other.params[name] = [value]
            yield other


def _with_other_variants(draft: Draft, message: str) -> Iterator[Draft]:
    """The host may never use the first values together, or its dispatch macro was misread."""
    for name, (first, *others) in draft.variants.items():
        is_float = first in DTYPES and DTYPES[str(first)].kind == "float"
        if is_float and "integral" in message and name not in draft.open_template_arguments:
            yield _with_fixed_type(draft, name, "int")
        elif others:
            other = draft.copy()
            leave_out(other, name, first, "it does not build")
            yield other


def leave_out(draft: Draft, variant: str, value: Value, reason: str) -> None:
    draft.variants[variant].remove(value)
    draft.notes.append(f"{variant} = {toml(value)} is left out: {reason}")


def _with_fixed_type(draft: Draft, variant: str, cpp_type: str) -> Draft:
    draft = draft.copy()
    draft.open_template_arguments = [n for n in draft.open_template_arguments if n != variant]
    for argument in draft.arguments:
        if argument.dtype == variant:
            argument.dtype, argument.unknown_type = draft.dtype_of(argument).name, cpp_type
    del draft.variants[variant]
    draft.callee = re.sub(rf"\b{variant}\b", cpp_type, draft.callee)
    draft.guesses.append(f"the template argument `{variant}` is a guess: `{cpp_type}` compiles")
    return draft


def _flags_to_try(draft: Draft, error: str) -> Iterator[list[str]]:
    named = (flags for words, flags in _FLAGS_FOR_ERRORS.items() if re.search(words, error))
    if added := [flag for flags in named for flag in flags if flag not in draft.flags]:
        yield added
    # A name may be declared only with, or only without, a macro that the build defines.
    switches = draft.macros.source.switches
    if any(f"-D{macro}" in draft.flags for macro in switches):
        return
    names = set(_MISSING_OR_TWICE.findall(error)[:1])
    declaring = [macro for macro, words in switches.items() if names & words]
    for macro in declaring[:_MOST_SWITCHES]:
        yield [f"-D{macro}"]
    if for_cuda := [f"-D{macro}" for macro in switches if _MEANS_CUDA.fullmatch(macro)]:
        yield for_cuda
