"""Compiler flags from the project, the recipe and the environment, and which tool gets each."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kbuild.base.errors import UsageError
from kbuild.base.record import record

_FOLDER = ("-I", "--include-path", "-isystem", "--system-include")
_PRE_INCLUDE = ("-include", "--pre-include")
_DEFINE = ("-D", "--define-macro")
_OPTIONS_FILE = ("-optf", "--options-file")
_PTXAS = ("-Xptxas", "--ptxas-options")
_MAX_REGISTERS = ("-maxrregcount", "--maxrregcount")
_FMAD = ("-fmad", "--fmad")
_DEBUG = ("-G", "--device-debug")
_HOST = ("-Xcompiler", "--compiler-options")
# NVRTC refuses these when they are given twice, so the last one counts, under its first spelling.
_ONLY_ONCE = {
    spelling: spellings[0]
    for spellings in (_FMAD, _MAX_REGISTERS, _DEBUG, ("-std", "--std"))
    for spelling in spellings
}
_REFUSED = {
    **dict.fromkeys(
        ("-arch", "--gpu-architecture", "-gencode", "--generate-code"), "use `arch` or --arch"
    ),
    **dict.fromkeys(("-code", "--gpu-code"), "use `arch` or --arch"),
    **dict.fromkeys(_OPTIONS_FILE, "list its flags instead: the key must see them"),
    **dict.fromkeys(
        ("-ccbin", "--compiler-bindir"), "set NVCC_CCBIN: the key must see its version"
    ),
    **dict.fromkeys(("-o", "--output-file"), "use --out"),
}
_TAKES_VALUE = (
    *_FOLDER,
    *_PRE_INCLUDE,
    *_PTXAS,
    *_MAX_REGISTERS,
    *_FMAD,
    *_HOST,
    "-std",
    "--std",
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
        if "-G" not in names:
            defaults.append("-lineinfo")
        own = [_spell(name, value) for name, value in self.options if name not in _PTXAS]
        return defaults + [flag for flag in own if flag not in defaults]

    def for_ptxas(self) -> list[str]:
        found = ["-g", "-O0"] if ("-G", None) in self.options else ["-lineinfo"]
        for name, value in self.options:
            if name in _PTXAS:
                found += (value or "").replace(",", " ").split()
            elif name in (*_MAX_REGISTERS, *_FMAD):
                found.append(_spell(name, value))
        return found


def _spell(name: str, value: str | None) -> str:
    if value is None:
        return name
    return f"{name}{value}" if name in ("-D", "-U") else f"{name}={value}"


def gather_flags(written: Sequence[str], variables: Iterable[str]) -> Flags:
    """Combine the `written` flags, KBUILD_FLAGS, and the compiler's environment `variables`."""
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
        words = added + words if "PREPEND" in variable else words + added

    options: dict[object, tuple[str, str | None]] = {}
    pre_includes = []
    for name, value in _names_and_values(words):
        _refuse_if_hidden_from_key(name, value or "")
        if name in _FOLDER:
            folders += (value or "").split(",")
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
    )


def _names_and_values(words: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Read `-Dvalue`, `-name=value`, `-name value` and `-name`."""
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if word[:2] in ("-I", "-D", "-U") and len(word) > 2:
            yield word[:2], word[2:].removeprefix("=")
        elif equals:
            yield name, value
        elif name in _TAKES_VALUE:
            yield name, next(remaining, "")
        else:
            yield name, None


def _refuse_if_hidden_from_key(name: str, value: str) -> None:
    if name in _REFUSED:
        raise UsageError(f"kbuild cannot take the flag `{name}`", hint=_REFUSED[name])
    passed_on = re.split(r"""[\s,"']+""", value)
    is_for_a_tool = name.startswith("-X") or name.endswith("-options")
    if is_for_a_tool and any(flag.startswith(_OPTIONS_FILE) for flag in passed_on):
        raise UsageError(f"kbuild cannot take the flag `{name} {value}`", hint=_REFUSED["-optf"])
    if name in _HOST and any(flag.startswith(("-I", "-i", "@")) for flag in passed_on):
        raise UsageError(f"`{name} {value}` hides headers from the cache key", hint="use `include`")
