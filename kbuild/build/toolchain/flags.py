"""Compiler flags from the project, the recipe and the environment, sorted by who needs them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import UsageError

_FOLDER = ("-I", "--include-path", "-isystem", "--system-include")
_PRE_INCLUDE = ("-include", "--pre-include")
_PTXAS = ("-Xptxas", "--ptxas-options")
_MAX_REGISTERS = ("-maxrregcount", "--maxrregcount")
_FMAD = ("-fmad", "--fmad")
_DEBUG = ("-G", "--device-debug")
_HOST = ("-Xcompiler", "--compiler-options")
_REFUSED = {
    **dict.fromkeys(
        ("-arch", "--gpu-architecture", "-gencode", "--generate-code"), "use `arch` or --arch"
    ),
    **dict.fromkeys(("-code", "--gpu-code"), "use `arch` or --arch"),
    **dict.fromkeys(("-optf", "--options-file"), "list its flags instead: the key must see them"),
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

# nvcc and the host compiler read these. kbuild takes their effect over, so that the key has it.
FOLDER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
PROFILE_VARIABLES = (
    "PTXAS_FLAGS",
    "OCG_FLAGS",
    "CUDAFE_FLAGS",
    "NVVM_FLAGS",
    "INCLUDES",
    "SYSTEM_INCLUDES",
)


@dataclass(frozen=True)
class Flags:
    options: tuple[tuple[str, str | None], ...]
    folders: tuple[Path, ...]
    pre_includes: tuple[str, ...]

    def spelled(self) -> list[str]:
        return [_spell(name, value) for name, value in self.options]

    def for_front_end(self) -> list[str]:
        names = [name for name, _ in self.options]
        defaults = [] if "-std" in names else ["-std=c++17"]
        defaults += [] if "-G" in names else ["-lineinfo"]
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
    return name if value is None else f"{name}{'' if name in ('-D', '-U') else '='}{value}"


def gather_flags(written: Sequence[str], variables: Iterable[str]) -> Flags:
    """`written`, then KBUILD_FLAGS, then what the compiler's own environment `variables` add."""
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
        added = [f"-Xptxas={word}" for word in added] if variable == "PTXAS_FLAGS" else added
        words = added + words if "PREPEND" in variable else words + added

    options: dict[object, tuple[str, str | None]] = {}
    pre_includes = []
    pending = iter(words)
    for word in pending:
        value: str | None
        if word[:2] in ("-I", "-D", "-U") and len(word) > 2:
            name, value = word[:2], word[2:].removeprefix("=")
        else:
            name, equals, value = word.partition("=")
            value = value if equals else next(pending, "") if name in _TAKES_VALUE else None
        if name in _REFUSED:
            raise UsageError(f"kbuild cannot take the flag `{name}`", hint=_REFUSED[name])
        if name in _HOST and any(
            part.startswith(("-I", "-i", "@")) for part in (value or "").replace(",", " ").split()
        ):
            raise UsageError(
                f"`{name} {value}` hides headers from the cache key", hint="use `include`"
            )
        if name in _FOLDER:
            folders += (value or "").split(",")
        elif name in _PRE_INCLUDE:
            pre_includes += (value or "").split(",")
        else:
            # NVRTC refuses these twice, so the last one counts.
            single = next(
                (g[0] for g in (_FMAD, _MAX_REGISTERS, _DEBUG, ("-std", "--std")) if name in g),
                None,
            )
            options[single or len(options)] = (single or name, value)
    return Flags(
        tuple(options.values()),
        tuple(Path(os.path.abspath(f)) for f in folders),
        tuple(pre_includes),
    )
