"""Find an `#if` that decides what a kernel does, and tests a macro from a missing header."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from kbuild.build.toolchain.declarations import Place
from kbuild.build.toolchain.job import CompileJob
from kbuild.build.toolchain.libraries import library_of

_LINE = re.compile(r'#line (\d+)(?: "(.*)")?$')
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*?)\s*(?://.*|/\*.*)?$", re.DOTALL)
_WORD = re.compile(r"\b[A-Za-z_]\w*")
FOR_AMD = re.compile("ROCM|HIP")  # A macro with this in its name is off in a build for CUDA.
# The compiler or the build sets these, and a header does not.
_NOT_FROM_HEADERS = re.compile(rf"_[_A-Z].*|NDEBUG|WIN32|WIN64|.*({FOR_AMD.pattern}).*")


class _Conditional(NamedTuple):
    """All from an `#if` to its `#endif`."""

    tests: list[tuple[Place, str]]  # each macro that it tests
    lines: list[tuple[Place, str]]


def doubtful_macros(
    job: CompileJob,
    missing: Sequence[str],
    device_code: Collection[Place],
    undefined_macros: Callable[[], set[str]],
) -> dict[str, Place]:
    """Return each such macro, and its first test. `device_code` has the lines of the kernels."""
    libraries = [library_of(header) for header in missing]
    prefixes = tuple(p for library in libraries for p in (library.macros if library else [""]))
    settled = {value for name, value in job.flags.options if name in ("-U", "--undefine-macro")}
    files = [
        list(_numbered_lines(data.decode("utf-8", "replace"))) for data in job.tree.files.values()
    ]
    used = _words_used([line for lines in files for line in lines], device_code)
    suspects = [
        (place, macro)
        for lines in files
        for conditional in _conditionals(lines)
        for place, macro in conditional.tests
        if macro.startswith(prefixes)
        and macro not in settled
        and not _NOT_FROM_HEADERS.fullmatch(macro)
        and _decides(conditional, device_code, used)
    ]
    undefined = undefined_macros() if suspects else set()
    doubts: dict[str, Place] = {}
    for place, macro in suspects:
        if macro in undefined:
            doubts.setdefault(macro, place)
    return doubts


def _numbered_lines(text: str) -> Iterator[tuple[Place, str]]:
    """A line that a backslash continues is joined to the next."""
    file, number = "", 1
    for line in re.split(r"(?<!\\)\n", text):
        if marker := _LINE.match(line):
            file, number = marker[2] or file, int(marker[1])
            continue
        yield (file, number), line
        number += 1 + line.count("\n")


def _definition(line: str) -> tuple[str, list[str]] | None:
    """Return the macro that a line defines, and the words in its value."""
    directive = _DIRECTIVE.match(line)
    words = _WORD.findall(directive[2]) if directive and directive[1] == "define" else []
    return (words[0], words[1:]) if words else None


def _words_used(lines: Sequence[tuple[Place, str]], device_code: Collection[Place]) -> set[str]:
    """Return the words of the device code before preprocessing, and those of its macros."""
    values: dict[str, list[str]] = {}
    for name, words in filter(None, (_definition(line) for _, line in lines)):
        values.setdefault(name, []).extend(words)
    pending = [w for place, line in lines if place in device_code for w in _WORD.findall(line)]
    used = set()
    while pending:
        used.add(word := pending.pop())
        pending += values.pop(word, ())
    return used


def _conditionals(lines: Sequence[tuple[Place, str]]) -> Iterator[_Conditional]:
    opened: list[tuple[int, list[tuple[Place, str]]]] = []
    for index, (place, line) in enumerate(lines):
        directive = _DIRECTIVE.match(line)
        keyword = directive[1] if directive else ""
        if keyword in ("if", "ifdef", "ifndef"):
            opened.append((index, []))
        if directive and opened and keyword.startswith(("if", "elif")):
            opened[-1][1].extend((place, macro) for macro in _WORD.findall(directive[2]))
        elif keyword == "endif" and opened:
            start, tests = opened.pop()
            if not _is_include_guard(lines[start:index], [macro for _, macro in tests]):
                yield _Conditional(tests, list(lines[start:index]))


def _is_include_guard(lines: Sequence[tuple[Place, str]], tested: Sequence[str]) -> bool:
    """A default value differs from a guard in that all of its `#if` is directives."""
    code = [line for _, line in lines[1:] if line.strip()]
    defined = _definition(code[0]) if code else None
    if not defined or defined[0] not in tested:
        return False
    has_value = code[0].split()[-1] != defined[0]
    return not has_value or any(not line.lstrip().startswith(("#", "/")) for line in code)


def _decides(conditional: _Conditional, device_code: Collection[Place], used: set[str]) -> bool:
    """The branch that was skipped may have device code too, and the kernel may lie around it."""
    (file, first), (_, last) = conditional.lines[0][0], conditional.lines[-1][0]
    if any((file, line) in device_code for line in range(first, last + 1)):
        return True
    for _, line in conditional.lines:
        defined = _definition(line)
        if defined and defined[0] in used:
            return True
        if "__device__" in line and used.intersection(re.findall(r"(\w+)\s*[(<]", line)):
            return True
    return False
