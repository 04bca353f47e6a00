"""Run the C preprocessor over a file and the repository's own headers, and over nothing else."""

from __future__ import annotations

import itertools
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.base.files import read_text
from kbuild.build.toolchain.libraries import library_of
from kbuild.build.toolchain.missing_macros import FOR_AMD
from kbuild.deliver.adopt.build_files import BuildSettings, cmake_defaults, read_build_files
from kbuild.deliver.adopt.header_templates import HeaderTemplate
from kbuild.device.emulator.host_libraries import host_compiler

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n\0]+)[">]', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*?)[ \t]*(?://.*|/\*.*\*/)?$", re.MULTILINE)
_COMMENTED_OUT = re.compile(r"//[ \t]*#[ \t]*define[ \t]+(\w+)")
_INTEGER = re.compile(r"\s+\(?\s*(0[xX][0-9a-fA-F]{1,15}|[1-9][0-9]{0,17}|0)[uUlL]{0,3}\s*\)?")
# An integer macro expands to this, which has its value in an `#if` and shows its name afterwards.
_MARKED = re.compile(r"\(\s*(\d+)\s*\+\s*0\s*\*\s*kbuild_macro_(\w+)\s*\)")
_TEST_OF_MACRO = re.compile(r"\s*#\s*if(?:n?def\s+|\s*!?\s*defined[\s(]*|\s+)([A-Za-z]\w*)")
_PREDEFINED = """
#define __CUDACC__ 1
#define __NVCC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define CUDA_VERSION 13000
#define CUDART_VERSION 13000
#define __CUDA_ARCH__ 900
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __maxnreg__(...)
#define __align__(...)
#define __attribute__(...)
#define __grid_constant__
#define _Pragma(...)
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
#define C10_WARP_SIZE 32
"""
# A repository's copy of one of these libraries would be mixed with the toolkit's version.
_OF_TOOLKIT = ("cub/", "thrust/", "cuda/std/", "cuda/__", "nv/", "cooperative_groups")
_ROOT_MARKS = (".git", "setup.py", "pyproject.toml", "PKG-INFO", "kbuild.toml")
_MOST_LEVELS = 12  # between a file and the root of its repository
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".cu", ".inc", ".inl")
_MOST_HEADERS = 20_000  # among which one is sought
_TIME_LIMIT = 20


@dataclass(frozen=True)
class Preprocessed:
    text: str
    macros: dict[str, int]  # the integer macros, whose names are still in the text
    own_macros: set[str]  # those that the file itself defines, with no `#ifndef`
    guarded_macros: set[str]
    include_folders: list[Path]  # those that a compiler must be told of
    flags: list[str]  # those of the repository's build files that bear on it
    switches: dict[str, set[str]]  # each macro that it tests and lacks, and the words under that
    build_options: set[str]  # the macros that its build files define only for some builds
    defined_macros: set[str]  # those that the file or its headers define, under any condition
    commented_macros: set[str]  # those whose `#define` is commented out
    installed_headers: set[str]  # that it includes as `<name>`, and the repository does not have
    files: set[str]  # the real paths of the file and its headers
    revealing_macros: dict[str, str]  # that are among `flags` since they make its kernels appear
    header_templates: dict[str, HeaderTemplate]  # of the headers that its build would write


def source_files(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for above, folders, names in os.walk(folder):
        is_installed = "pyvenv.cfg" in names
        kept = (name for name in folders if not name.startswith(".") and name != "site-packages")
        folders[:] = [] if is_installed else sorted(kept)
        yield from (Path(above, name) for name in sorted(names) if name.endswith(suffixes))


def folders_around(file: Path) -> list[Path]:
    """Return the file's folder and those above it, up to its repository's root if it has one."""
    folders = list(Path(os.path.abspath(file)).parents)[:_MOST_LEVELS]
    for count, folder in enumerate(folders, 1):
        if any(os.path.lexists(folder / mark) for mark in _ROOT_MARKS):
            return folders[:count]
    return folders[:1]


class _Includes:
    """Finds the repository's headers that a file reaches, under any condition."""

    def __init__(self, file: Path, settings: BuildSettings) -> None:
        self._around = folders_around(file)
        self._listed_folders = settings.include
        self.include_folders: list[Path] = []
        self.numbers: dict[str, int] = {}  # of each file, by its real path
        self.texts: dict[int, str] = {}  # Each includes the others by their numbers.
        self.installed: set[str] = set()
        self.templates: dict[str, Path] = {}
        self._likely_folders = cache(lambda is_wide: list(self._list_folders(is_wide)))

    def add(self, file: Path) -> int:
        real = os.path.realpath(file)
        if real in self.numbers:
            return self.numbers[real]
        number = self.numbers[real] = len(self.numbers)

        def included(line: re.Match[str]) -> str:
            header = self._find(line[2], file.parent, is_quoted=line[1] == '"')
            if header:
                return f'#include "{self.add(header)}"'
            if "." in line[2]:  # A standard header has no suffix.
                self._look_for_template(line[2], file.parent)
            if line[1] == "<":
                self.installed.add(line[2])
            return ""

        self.texts[number] = _INCLUDE.sub(included, read_text(file)) + "\n"
        return number

    def _find(self, name: str, beside: Path, is_quoted: bool) -> Path | None:
        for folder in [beside, *self.include_folders] if is_quoted else self.include_folders:
            if os.path.isfile(folder / name):
                return folder / name
        if name.startswith(_OF_TOOLKIT):
            return None
        # A name such as <math.h> is the system's, even if the repository has such a file somewhere.
        for folder in self._likely_folders(is_quoted or "/" in name or ".cuh" in name):
            if os.path.isfile(folder / name) and folder.parent != Path("/usr"):
                self.include_folders.append(folder)
                return folder / name
        return self._find_anywhere(name) if is_quoted or name.endswith((".cuh", ".hpp")) else None

    def _find_anywhere(self, name: str) -> Path | None:
        """Take the only file in the repository whose path ends with the name."""
        found = [each for each in self._all_headers if each.endswith(f"/{name}")]
        if len(found) != 1 or library_of(name):
            return None
        self.include_folders.append(Path(found[0].removesuffix(f"/{name}")))
        return Path(found[0])

    @cached_property
    def _all_headers(self) -> list[str]:
        files = source_files(self._around[-1], _HEADER_SUFFIXES)
        return list(map(str, itertools.islice(files, _MOST_HEADERS)))

    def _look_for_template(self, name: str, beside: Path) -> None:
        stem = os.path.splitext(name)[0]
        above = (each / inner for each in self._around for inner in ("", "cmake"))
        for folder in (beside, *self.include_folders, *self._listed_folders, *above):
            for template in (f"{name}.in", f"{stem}.in", f"{name}.cmake", f"{name}.cmake.in"):
                if os.path.isfile(folder / template):
                    self.templates.setdefault(name, folder / template)

    def _list_folders(self, is_wide: bool) -> Iterator[Path]:
        yield from self._listed_folders
        for above in self._around:
            if is_wide:
                yield above
            for pattern in ("include*", "*", "*/*") if is_wide else ("include*",):
                yield from sorted(filter(os.path.isdir, above.glob(pattern)))
        yield from sorted(self._around[-1].parent.glob("include*"))


def preprocess(file: Path) -> Preprocessed:
    settings = read_build_files(folders_around(file))
    includes = _Includes(file, settings)
    includes.add(file)
    whole = "".join(includes.texts.values())
    defined = settings.macros_for(whole)
    counts = Counter(name for name, _ in _DEFINE.findall(whole))
    macros: dict[str, int] = {}

    def marked(line: re.Match[str]) -> str:
        number = _INTEGER.fullmatch(line[2])
        if not number or counts[line[1]] > 1:
            return line[0]
        macros[line[1]] = int(number[1], 0)
        return f"#define {line[1]} ({macros[line[1]]} + 0 * kbuild_macro_{line[1]})"

    kept = {
        number: _DEFINE.sub(lambda line: line[0] if line[1] in defined else marked(line), text)
        for number, text in includes.texts.items()
    }
    expanded = _expand(kept, defined)
    switches = _switches(whole, {*counts, *defined})
    revealing: dict[str, str] = {}
    if expanded is not None and "__global__" not in expanded:
        expanded, revealing = _reveal_kernels(kept, defined, switches) or (expanded, {})
    defined |= revealing
    text = _MARKED.sub(r" \2 ", whole if expanded is None else expanded)
    text = without_directives(text)
    text = re.sub(r"<<\s+<([^;]*?)>>\s*>", r"<<<\1>>>", text)  # as some formatters leave a launch
    guarded = set(re.findall(r"#\s*(?:ifndef\s+|if\s*!\s*defined\s*\(?\s*)(\w+)", whole))
    own = {name for name, _ in _DEFINE.findall(read_text(file))} - guarded
    defaults = cmake_defaults(folders_around(file)) if includes.templates else {}
    return Preprocessed(
        text,
        macros,
        own & macros.keys(),
        guarded & macros.keys(),
        includes.include_folders,
        [*settings.flags, *(f"-D{name}={value}" for name, value in defined.items())],
        switches,
        settings.options,
        set(counts),
        set(_COMMENTED_OUT.findall(whole)),
        includes.installed,
        set(includes.numbers),
        revealing,
        {name: HeaderTemplate(path, defaults) for name, path in includes.templates.items()},
    )


def _reveal_kernels(
    texts: dict[int, str], defined: dict[str, str], switches: dict[str, set[str]]
) -> tuple[str, dict[str, str]] | None:
    """Find a macro without which the file has no kernel. Return the text with it, and its value."""
    for name, words in switches.items():
        if "__global__" in words:
            macro = {name: "900" if "ARCH" in name else "1"}
            expanded = _expand(texts, defined | macro)
            if expanded and "__global__" in expanded:
                return expanded, macro
    return None


def _switches(text: str, defined: set[str]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    tests: list[str] = []  # for each `#if` that is open, the macro that it tests
    for line in text.splitlines():
        if re.match(r"\s*#\s*if", line):
            test = _TEST_OF_MACRO.match(line)
            is_open = test and test[1] not in defined and not FOR_AMD.search(test[1])
            tests.append(test[1] if test and is_open else "")
        elif re.match(r"\s*#\s*endif", line):
            del tests[-1:]
        elif tests and tests[-1]:
            found.setdefault(tests[-1], set()).update(re.findall(r"\w+", line))
    return found


def without_directives(text: str) -> str:
    return re.sub(r"^[ \t]*#(?:\\\n|.)*", "", text, flags=re.MULTILINE)


def _expand(texts: dict[int, str], macros: dict[str, str]) -> str | None:
    """Return None if there is no preprocessor. It goes on after an error, so those are ignored."""
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    given = f'{_PREDEFINED}{definitions}#include "0"\n'.encode(errors="replace")
    try:
        # With no folder to search, g++ gives up at the first `__has_include(<...>)`.
        options = ["-E", "-P", "-w", "-nostdinc", "-I.", "-std=c++17", "-x", "c++"]
        command = [*host_compiler(), *options, "-"]
        with tempfile.TemporaryDirectory(prefix="kbuild-init-") as folder:
            for number, text in texts.items():
                Path(folder, str(number)).write_bytes(text.encode(errors="replace"))
            done = subprocess.run(
                command, input=given, cwd=folder, capture_output=True, timeout=_TIME_LIMIT
            )
    except (CannotRun, OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace") if done.stdout or not done.returncode else None
