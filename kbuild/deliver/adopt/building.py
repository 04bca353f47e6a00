"""Build a draft, adding the flags and headers that the compiler's errors call for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from kbuild.base.errors import KbuildError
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
_MOST_SWITCHES = 2  # that are tried for one error


def build_with_remedies(draft: Draft, runner: DraftRunner) -> None:
    """If nothing that is added lets it build, raise the first error and leave it as it was."""
    try:
        runner.build(draft)
    except KbuildError as error:
        flags, headers = draft.flags, draft.headers
        first = str(error).partition("\n")[0]
        needed = [each for name, each in _TORCH_HEADERS.items() if f'"{name}"' in first]
        remedies: list[tuple[list[str], list[str]]] = [
            ([], [each]) for each in needed if each not in headers
        ]
        remedies += ((each, []) for each in _flags_to_try(draft, str(error)))
        for more_flags, more_headers in remedies:
            draft.flags, draft.headers = [*flags, *more_flags], [*headers, *more_headers]
            with contextlib.suppress(KbuildError):
                return build_with_remedies(draft, runner)
        draft.flags, draft.headers = flags, headers
        raise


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
