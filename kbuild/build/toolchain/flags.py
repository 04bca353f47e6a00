"""Compiler flags from the project, the recipe and the environment, and which tool gets each."""

from __future__ import annotations

import os
import re
import shlex
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import UsageError
from kbuild.base.record import record
from kbuild.recipe.flags import with_absolute_folders

_PRE_INCLUDE = ("-include", "--pre-include")
_DEFINE = ("-D", "--define-macro")
_OPTIONS_FILE = ("-optf", "--options-file")
_PTXAS = ("-Xptxas", "--ptxas-options")
_MAX_REGISTERS = ("-maxrregcount", "--maxrregcount")
_FMAD = ("-fmad", "--fmad")
_DEBUG = ("-G", "--device-debug")
_SPLIT_COMPILE = ("-split-compile", "--split-compile")
_HOST = ("-Xcompiler", "--compiler-options")
# NVRTC refuses these when they are given twice, so the last one counts, under its first spelling.
_ONLY_ONCE = {
    spelling: spellings[0]
    for spellings in (_FMAD, _MAX_REGISTERS, _DEBUG, _SPLIT_COMPILE, ("-std", "--std"))
    for spelling in spellings
}
_WARNINGS_AS_ERRORS = ("-Werror", "--Werror")
_NO_WARNINGS = ("-w", "--disable-warnings")
_OPTIONS_FILE_HINT = "list its flags instead: the key must see them"
# A build system's command line has these, and kbuild decides such things itself.
_SET_ASIDE_WITH_VALUE = {
    **dict.fromkeys(
        ("-arch", "--gpu-architecture", "-gencode", "--generate-code", "-code", "--gpu-code"),
        "`arch` or --arch chooses the architectures",
    ),
    **dict.fromkeys(("-ccbin", "--compiler-bindir"), "NVCC_CCBIN chooses the host compiler"),
    **dict.fromkeys(("-o", "--output-file", "-MT", "-MF"), "kbuild names its own files"),
}
_SET_ASIDE = {
    **_SET_ASIDE_WITH_VALUE,
    **dict.fromkeys(("-c", "--compile", "-MD", "-MMD", "-MP", "-cubin"), "kbuild runs each step"),
    **dict.fromkeys(("-dc", "--device-c", "-dlto", "-dlink"), "`link` lists the files to link"),
}
_FOR_GCC = re.compile(
    r"-(f(no-)?(PI[CE]|pic|openmp|visibility|permissive).*|march|mtune|pthread|W[a-z,].*)"
)
_NVCC_WARNINGS = ("-Wreorder", "-Wno-deprecated", "-Wext-lambda", "-Wdefault-stream", "-Wmissing-l")
# These mean nothing to NVRTC, which always optimises, has no host code, and would refuse them.
_ONLY_NVCC_WITH_VALUE = (
    *_HOST,
    *("-Xcudafe", "-Xfatbin", "-Xlinker", "--linker-options", "-Xnvlink", "-t", "--threads"),
    *("-cudart", "--cudart", "-default-stream", "--default-stream", "-x", "--x"),
)
_ONLY_NVCC = re.compile(
    r"-O\d?|--optimize|-g|--debug|-[Ll](?!ineinfo).+|--?shared|--?(expt-)?(relaxed-constexpr"
    r"|extended-lambda)|--?forward-unknown.*|--?allow-unsupported-compiler|-Wno-deprecated.*|-Wreorder"
    r"|--?compress.*|-v|--verbose|--?res(ource)?-usage"
)
# Torch's extensions define these, which take the operators and conversions from __half.
_NO_HALF = ("__CUDA_NO_HALF", "__CUDA_NO_BFLOAT")
_TAKES_VALUE = (
    *_PRE_INCLUDE,
    *_PTXAS,
    *_MAX_REGISTERS,
    *_FMAD,
    *_SPLIT_COMPILE,
    *_SET_ASIDE_WITH_VALUE,
    *_ONLY_NVCC_WITH_VALUE,
    "-std",
    "--std",
    "-dopt",
    "--dopt",
    "-D",
    "-U",
)

# nvcc and the host compiler read these. kbuild hides them from the tools, and applies those that
# it supports itself, so that the cache key covers their effect.
FOLDER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
PROFILE_VARIABLES = (
    "PTXAS_FLAGS",
    "OCG_FLAGS",
    "CUDAFE_FLAGS",
    "NVVM_FLAGS",
    "INCLUDES",
    "SYSTEM_INCLUDES",
)


@record
class Flags:
    options: tuple[tuple[str, str | None], ...]  # each a name, and its value if it takes one
    folders: tuple[Path, ...]
    pre_includes: tuple[str, ...]
    set_aside: tuple[str, ...] = ()  # a note on each flag that was given and has no effect

    def with_option(self, name: str, value: str | None) -> Flags:
        others = (option for option in self.options if option[0] != name)
        return replace(self, options=(*others, (name, value)))

    def for_nvrtc(self) -> Flags:
        def is_kept(name: str) -> bool:
            return name not in _ONLY_NVCC_WITH_VALUE and not _ONLY_NVCC.fullmatch(name)

        return replace(self, options=tuple(each for each in self.options if is_kept(each[0])))

    def with_half_operators(self, unless: Sequence[str]) -> Flags:
        """Drop the macros that cripple __half, except those that the flags `unless` define."""

        def is_kept(name: str, value: str | None) -> bool:
            cripples = name in _DEFINE and value is not None and value.startswith(_NO_HALF)
            return not cripples or any(flag.endswith(value or "") for flag in unless)

        return replace(self, options=tuple(each for each in self.options if is_kept(*each)))

    def for_preprocessed(self) -> Flags:
        """Return the flags for text that has been preprocessed, and may have many errors."""
        options = [each for each in self.options if each[0] not in _DEFINE]
        # nvcc includes cuda_runtime.h unasked, and the text has it already.
        options += [("-D", "__CUDA_RUNTIME_H__"), ("-Xcudafe", "--error_limit=100000")]
        return replace(self, options=tuple(options))

    @property
    def is_debug(self) -> bool:
        return any(name == "-G" for name, _ in self.options)

    def without_debugging(self) -> Flags:
        return replace(self, options=tuple(each for each in self.options if each[0] != "-G"))

    def spelled(self) -> list[str]:
        return [_spell(name, value) for name, value in self.options]

    def definitions(self) -> list[str]:
        """Return each `NAME=value` of the flags that define macros."""
        return [value for name, value in self.options if value and name in _DEFINE]

    def for_front_end(self) -> list[str]:
        names = [name for name, _ in self.options]
        defaults = []
        if "-std" not in names:
            defaults.append("-std=c++17")
        if not self.is_debug:
            defaults.append("-lineinfo")
        own = [_spell(name, value) for name, value in self.options if name not in _PTXAS]
        return defaults + [flag for flag in own if flag not in defaults]

    @property
    def changes_ptxas_mode(self) -> bool:
        """Whether ptxas gets flags that are spelled in another way than these."""
        return any(name in ("-G", *_WARNINGS_AS_ERRORS, *_NO_WARNINGS) for name, _ in self.options)

    def for_ptxas(self) -> list[str]:
        """Return what nvcc would give it."""
        is_optimised = any(name in ("-dopt", "--dopt") for name, _ in self.options)
        found = ["-lineinfo"]
        if ("-G", None) in self.options and not is_optimised:
            found = ["-g", "--dont-merge-basicblocks", "--return-at-end"]
        for name, value in self.options:
            if name in _PTXAS:
                found += (value or "").replace(",", " ").split()
            elif name in _WARNINGS_AS_ERRORS and "all-warnings" in (value or "").split(","):
                found.append("--warning-as-error")
            elif name in _NO_WARNINGS:
                found.append("-w")
            elif name in (*_MAX_REGISTERS, *_FMAD):
                found.append(_spell(name, value))
        return found


def _spell(name: str, value: str | None) -> str:
    if value is None:
        return name
    return f"{name}{value}" if name in ("-D", "-U") else f"{name}={value}"


def gather_flags(written: Sequence[str], variables: Iterable[str]) -> Flags:
    """Combine the flags from `read_flags`, KBUILD_FLAGS, and the compiler's other `variables`."""
    words = list(written)
    folders = []
    for variable in ("KBUILD_FLAGS", *variables):
        text = os.environ.get(variable, "")
        if variable in FOLDER_VARIABLES:
            folders += [part for part in text.split(os.pathsep) if part]
            continue
        try:
            added = shlex.split(text)
        except ValueError as error:
            raise UsageError(f"cannot read ${variable}: {error}") from None
        if variable == "PTXAS_FLAGS":
            added = [f"-Xptxas={word}" for word in added]
        if added:
            added = list(with_absolute_folders((word, Path.cwd()) for word in added))
        words = added + words if "PREPEND" in variable else words + added

    options: dict[object, tuple[str, str | None]] = {}
    pre_includes = []
    set_aside = []
    for name, value in _names_and_values(words):
        _refuse_if_hidden_from_key(name, value or "")
        if reason := _why_set_aside(name, value):
            set_aside.append(f"the flag `{name}` is set aside, because {reason}")
        elif name == "-I" and value:
            folders.append(value)
        elif name in _PRE_INCLUDE:
            pre_includes += (value or "").split(",")
        elif name in _ONLY_ONCE:
            options[_ONLY_ONCE[name]] = _ONLY_ONCE[name], value
        else:
            options[len(options)] = name, value
    return Flags(
        options=tuple(options.values()),
        folders=tuple(Path(os.path.abspath(folder)) for folder in folders),
        pre_includes=tuple(pre_includes),
        set_aside=tuple(dict.fromkeys(set_aside)),
    )


def _why_set_aside(name: str, value: str | None) -> str:
    is_nvcc_warning = name.startswith(_NVCC_WARNINGS) or (name in _WARNINGS_AS_ERRORS and value)
    if _FOR_GCC.fullmatch(name) and not is_nvcc_warning:
        return "it is for the host's compiler"
    return _SET_ASIDE.get(name, "")


def _names_and_values(words: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Read `-Dvalue`, `-name=value`, `-name value` and `-name`."""
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        name, equals, value = word.partition("=")
        if word[:2] in ("-I", "-D", "-U") and len(word) > 2:
            yield word[:2], word[2:].removeprefix("=")
        elif equals:
            yield name, value
        elif name in _TAKES_VALUE:
            yield name, remaining.popleft() if remaining else ""
        elif name in _WARNINGS_AS_ERRORS:  # Written as for g++, it has no value.
            has_kinds = remaining and not remaining[0].startswith("-")
            yield name, remaining.popleft() if has_kinds else "all-warnings"
        else:
            yield name, None


def _refuse_if_hidden_from_key(name: str, value: str) -> None:
    if name in _OPTIONS_FILE:
        raise UsageError(f"kbuild cannot take the flag `{name}`", hint=_OPTIONS_FILE_HINT)
    passed_on = re.split(r"""[\s,"']+""", value)
    is_for_a_tool = name.startswith("-X") or name.endswith("-options")
    if is_for_a_tool and any(flag.startswith(_OPTIONS_FILE) for flag in passed_on):
        raise UsageError(f"kbuild cannot take the flag `{name} {value}`", hint=_OPTIONS_FILE_HINT)
    if name in _HOST and any(flag.startswith(("-I", "-i", "@")) for flag in passed_on):
        raise UsageError(f"`{name} {value}` hides headers from the cache key", hint="use `include`")
