"""Build a draft, adding the flags, headers and macros that the compiler's errors call for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace

from kbuild.base.errors import KbuildError, listed
from kbuild.build.toolchain.libraries import LIBRARIES
from kbuild.deliver.adopt.draft import Draft
from kbuild.deliver.adopt.runner import DraftRunner

# torch gives these flags to every extension. Each is added if the compiler's error has its words.
_FLAGS_FOR_ERRORS = {
    "--expt-relaxed-constexpr": ["--expt-relaxed-constexpr"],
    "--extended-lambda": ["--extended-lambda"],
    "more than one": [
        "-D__CUDA_NO_HALF_OPERATORS__",
        "-D__CUDA_NO_HALF_CONVERSIONS__",
        "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
        "-D__CUDA_NO_HALF2_OPERATORS__",
    ],
}
# Older versions of torch declared these in headers that are gone, or that only host code can use.
_TORCH_HEADERS = {
    "gpuAtomicAdd": "ATen/cuda/Atomic.cuh",
    "acc_type": "ATen/AccumulateType.h",
    "opmath_type": "ATen/OpMathType.h",
    "ceil_div": "ATen/ceil_div.h",
    "CUDA_KERNEL_LOOP": "ATen/cuda/detail/KernelUtils.h",
}
_MISSING_OR_TWICE = re.compile(r'"(\w+)" (?:is undefined|has already been)')
_OF_LIBRARIES = tuple(prefix for each in LIBRARIES for prefix in each.macros)
_GUESSED_MACRO = 4
_MOST_SWITCHES = 2  # that are tried for one error


def build_with_remedies(draft: Draft, runner: DraftRunner) -> Draft:
    """Return the draft as it builds. If no remedy helps, raise the first error."""
    try:
        runner.build(draft)
    except KbuildError as error:
        for other in _remedies(draft, str(error)):
            with contextlib.suppress(KbuildError):
                return build_with_remedies(other, runner)
        raise
    return draft


def _remedies(draft: Draft, error: str) -> Iterator[Draft]:
    first = error.partition("\n")[0]
    for name, header in _TORCH_HEADERS.items():
        if f'"{name}"' in first and header not in draft.headers:
            yield replace(draft.copy(), headers=[*draft.headers, header])
    for flags in _flags_to_try(draft, error):
        yield replace(draft.copy(), flags=[*draft.flags, *flags])
    if macros := _undefined_macros(draft, error):
        other = draft.copy()
        for name in macros:
            other.params[other.new_name(name)] = [_GUESSED_MACRO]
        other.guesses.append(f"no file defines {listed(macros)}, so `params` has a guess")
        yield other


def _undefined_macros(draft: Draft, error: str) -> list[str]:
    """A source that is compiled at run time may leave sizes to its caller's `-D` flags."""
    message = error.partition("\n")[0].partition("error:")[2]
    # If a header is missing, the macro may be there, and the error says so.
    is_undefined = "is undefined" in message and "were not found" not in error
    if not is_undefined and "#error" not in message:
        return []
    words = dict.fromkeys(re.findall(r"\b[A-Z][A-Z0-9_]+\b", message))
    return [each for each in words if draft.is_free(each) and not each.startswith(_OF_LIBRARIES)]


def _flags_to_try(draft: Draft, error: str) -> Iterator[list[str]]:
    named = (flags for words, flags in _FLAGS_FOR_ERRORS.items() if words in error)
    if added := [flag for flags in named for flag in flags if flag not in draft.flags]:
        yield added
    # A name may be declared only with, or only without, a macro that the build defines.
    names = set(_MISSING_OR_TWICE.findall(error)[:1])
    switches = [f"-D{macro}" for macro, words in draft.switches.items() if names & words]
    is_first = not any(f"-D{macro}" in draft.flags for macro in draft.switches)
    for flag in switches[:_MOST_SWITCHES] if is_first else ():
        if not re.search("HIP|ROCM", flag):
            yield [flag]
