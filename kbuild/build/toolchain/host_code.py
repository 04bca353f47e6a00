"""Compile the kernels of a source that does not compile as a whole.

A header that is missing gets a stand-in. In the preprocessed text, host functions and the other
kernels then lose their bodies, and each declaration in which the compiler still finds an error is
removed, unless that could change what the kernels do. Lines keep their numbers.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from kbuild.base.record import record
from kbuild.build.toolchain.base import ToolResult
from kbuild.build.toolchain.declarations import (
    LINE_MARKER,
    Declaration,
    Place,
    Token,
    UnbalancedBrackets,
    read_declarations,
)
from kbuild.build.toolchain.diagnostics import ERROR
from kbuild.build.toolchain.job import CALLS, PROBE_HEADERS, CompileJob
from kbuild.build.toolchain.libraries import TORCH, library_of, stand_in_includes
from kbuild.build.toolchain.missing_macros import doubtful_macros
from kbuild.build.toolchain.nvcc import Nvcc
from kbuild.build.toolchain.source_tree import LIBRARY_FOLDER, MAIN

_NOT_FOUND = re.compile(r"fatal error: (?:(.+): No such file or directory|'(.+)' file not found)")
_STAND_INS = "missing/a/b/c/d/e/f"  # It is deep, so that a name with `..` in it stays within it.
_TORCH_NAMESPACES = ("at", "c10", "torch")
# What is left of a function or a variable is then unused, or undefined.
_QUIET = "#pragma nv_diag_suppress 114, 177, 550, 821\n"


@record
class FrontEnd:
    result: ToolResult
    missing_headers: tuple[str, ...] = ()
    is_whole: bool = False  # If so, the PTX has all the source's device code, whatever was wanted.


def compile_to_ptx(
    job: CompileJob, folder: Path, source: bytes, wanted: Collection[str] | None
) -> FrontEnd:
    """`wanted` has C++ that names the device code that is needed. None stands for every kernel."""
    (folder / MAIN).write_bytes(source)
    whole = job.compiler.to_ptx(folder, job.tree, job.arch, job.flags)
    if whole.output is not None or not isinstance(job.compiler, Nvcc):
        return FrontEnd(whole, is_whole=True)
    if job.is_template and not _NOT_FOUND.search(whole.log):
        return FrontEnd(whole)  # A template is written for kbuild, so this is a mistake in it.
    return _KernelsOnly(job, job.compiler, folder, source, wanted).compile(whole)


class _KernelsOnly:
    def __init__(
        self,
        job: CompileJob,
        nvcc: Nvcc,
        folder: Path,
        source: bytes,
        wanted: Collection[str] | None,
    ) -> None:
        self._job = job
        self._nvcc = nvcc
        self._folder = folder
        self._wanted = wanted
        self._tree = replace(job.tree, include=(*job.tree.include, _STAND_INS))
        self._missing: list[str] = []
        self._source = source
        self._text = ""

    def compile(self, whole: ToolResult) -> FrontEnd:
        if _NOT_FOUND.search(whole.log):
            self._stand_in_for_all()
        result = self._preprocess()
        if result.output is not None:
            self._text = result.output.decode("utf-8", "surrogateescape")
            self._forget_unreached()
            try:
                result = self._compile_kernels()
            except UnbalancedBrackets:
                result = self._compile_text()
        if self._missing:
            # Such a header could hold a specialisation or an overload, which nothing would miss.
            unknown = [header for header in self._missing if not library_of(header)]
            if unknown and result.output is not None:
                warning = f"warning: the kernel was compiled without {', '.join(unknown)}"
                result = replace(result, log=f"{result.log}{warning}, which kbuild cannot find\n")
            return FrontEnd(result, tuple(self._missing))
        first = ERROR.search(whole.log)
        if first is None:
            return FrontEnd(whole)
        if result.output is None:
            return FrontEnd(whole if first[0] in result.log else result)
        place = f"{first['file']}({first['line'] or first['gcc_line']})"
        warning = f"{place}: warning: the kernel does not use this code, which has an error:"
        return FrontEnd(replace(result, log=f"{result.log}{warning} {first['message']}\n"))

    # ---- Headers

    def _preprocess(self, *options: str) -> ToolResult:
        job = self._job
        (self._folder / MAIN).write_bytes(self._source)
        while True:
            result = self._nvcc.preprocess(self._folder, self._tree, job.arch, job.flags, options)
            found = _NOT_FOUND.search(result.log) if result.output is None else None
            if not found or not self._stand_in_for(found[1] or found[2]):
                return result

    def _stand_in_for_all(self) -> None:
        """The preprocessor stops at the first missing header, unless it only lists the headers."""
        rule = os.fsdecode(self._preprocess("-Xcompiler=-M,-MG").output or b"")
        for header in re.split(r"(?<!\\)\s+|\\\n", rule.partition(":")[2]):
            if "\\" not in header and not os.path.exists(self._folder / header):
                self._stand_in_for(header)

    def _forget_unreached(self) -> None:
        """A macro from one stand-in may have kept the preprocessor from another."""
        reached = {os.path.normpath(marker[2]) for marker in LINE_MARKER.finditer(self._text)}
        self._missing = [
            h for h in self._missing if os.path.normpath(f"{_STAND_INS}/{h}") in reached
        ]

    def _stand_in_for(self, header: str) -> bool:
        path = Path(os.path.normpath(self._folder / _STAND_INS / header))
        if header in self._missing or not path.is_relative_to(self._folder / "missing"):
            return False
        self._missing.append(header)
        from_wheels = self._job.tree.library_files
        names = [n for n in stand_in_includes(header) if n in from_wheels or not library_of(n)]
        lines = [f"#include <{name}>" for name in names]
        if TORCH in map(library_of, names):
            lines.append("namespace torch { using namespace at; }")
        (self._folder / _STAND_INS).mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines))
        return True

    # ---- Declarations

    def _is_users(self, file: str) -> bool:
        if file == CALLS or file.endswith(PROBE_HEADERS):
            return False
        path = (self._folder / file).resolve()
        return not any(map(path.is_relative_to, self._nvcc.system_folders))

    def _compile_kernels(self) -> ToolResult:
        files = {marker[2] for marker in LINE_MARKER.finditer(self._text)}
        declarations = read_declarations(
            self._text, set(filter(self._is_users, files)).__contains__
        )
        needed = _needed(declarations, self._wanted)
        self._cut_bodies(
            each
            for each in declarations
            if (each.is_for_host or (each.is_kernel and each not in needed))
            and not _is_of_library(each)
        )
        still_needed = needed
        refusal = None
        while True:
            result = self._compile_text()
            if result.output is not None:
                return self._unless_in_doubt(result, needed)
            blamed = _blamed(result.log, declarations)
            removed = [each for each, place in blamed if _can_go(each, place, still_needed)]
            self._blank([(each.tokens[0].start, each.tokens[-1].end, "") for each in removed])
            if not removed:
                # If the kernel does look into such a class, this result has the cause.
                refusal = refusal or result
                removed = [each for each, place in blamed if _can_be_incomplete(each, place)]
                self._cut_bodies(removed)
            if not removed:
                return refusal or result
            gone = {part for each in removed for part in (each, *each.methods)}
            declarations = [each for each in declarations if each not in gone]
            still_needed = still_needed & _needed(declarations, self._wanted)

    def _cut_bodies(self, declarations: Iterable[Declaration]) -> None:
        with_bodies = (each for each in declarations if each.body is not None or each.is_class)
        self._blank([(f.tokens[len(f.head)].start, f.tokens[-1].end, ";") for f in with_bodies])

    def _blank(self, spans: Sequence[tuple[int, int, str]]) -> None:
        """Put some text, and then spaces, in place of each span. Line markers stay."""
        pieces, position = [], 0
        for start, end, text in sorted(spans):
            start = max(start, position)
            if start < end:
                old = self._text[start:end]
                blank = re.sub(r'(?m)^(# \d+ ".*)|.+', lambda m: m[1] or " " * len(m[0]), old)
                pieces += [self._text[position:start], text, blank[len(text) :]]
                position = end
        self._text = "".join(pieces) + self._text[position:]

    def _compile_text(self) -> ToolResult:
        (self._folder / MAIN).write_bytes((_QUIET + self._text).encode("utf-8", "surrogateescape"))
        job = self._job
        flags = job.flags.for_preprocessed()
        if TORCH in map(library_of, self._missing):  # Torch gives this flag to every extension.
            flags = flags.with_option("--expt-relaxed-constexpr", None)
        return self._nvcc.to_ptx(self._folder, self._tree, job.arch, flags)

    def _unless_in_doubt(self, result: ToolResult, needed: Collection[Declaration]) -> ToolResult:
        """Fail if the kernels depend on whether a missing header would have defined some macro."""
        if not self._missing:
            return result
        places = {
            (each.tokens[0].place[0], line)
            for each in needed
            for line in range(each.tokens[0].place[1], each.tokens[-1].place[1] + 1)
        }
        doubts = doubtful_macros(self._job, self._missing, places, self._undefined_macros)
        log = "".join(
            f'{file}({line}): error: the kernel depends on "{macro}", which a missing header may'
            f' define; if it does not, add "-U{macro}" to `flags`\n'
            for macro, (file, line) in doubts.items()
        )
        return ToolResult(result.command, log, None) if doubts else result

    def _undefined_macros(self) -> set[str]:
        """Return the macros that some `#if` tests while they are not defined."""
        output = self._preprocess("-Xcompiler=-dU").output or b""
        return {name.decode() for name in re.findall(rb"(?m)^#undef (\w+)", output)}


def _needed(
    declarations: Sequence[Declaration], wanted: Collection[str] | None
) -> set[Declaration]:
    """Return all that the wanted code may use, as far as names can tell."""
    reached = {"operator", *(word for text in wanted or () for word in re.findall(r"\w+", text))}
    if wanted is None:
        reached.update(name for each in declarations if each.is_kernel for name in each.names)
    # A method or an operator is of no use without its classes. A library may use a specialisation
    # that the source never names.
    classes = [each for each in declarations if each.is_class and not each.is_specialisation]
    class_names = {name for each in classes for name in each.names}
    owners = {method: each.names for each in classes for method in each.methods}
    waiting = {
        each: owners.get(each) or each.operands & class_names
        for each in declarations
        if not each.is_for_host
    }
    # A library's words, such as a template's `Result`, never mean one of the user's classes.
    own_classes = {each for each in classes if not _is_of_library(each)}
    own_words = set(reached)

    def is_reached(declaration: Declaration, types: set[str]) -> bool:
        words = own_words if declaration in own_classes else reached
        return bool(declaration.names & words) and types <= reached

    needed: set[Declaration] = set()
    while found := [each for each, types in waiting.items() if is_reached(each, types)]:
        for each in found:
            del waiting[each]
            needed.add(each)
            reached |= each.words
            if not _is_of_library(each):
                own_words |= each.words
    return needed


def _is_of_library(declaration: Declaration) -> bool:
    return declaration.tokens[0].place[0].startswith(LIBRARY_FOLDER)


def _blamed(log: str, declarations: Sequence[Declaration]) -> list[tuple[Declaration, Place]]:
    """Return the declarations on the lines of the errors, and of the instantiations behind them."""
    places: set[Place] = set()
    for message in re.split(r"\n(?=\S)", log):
        if error := ERROR.match(message):
            places.add((error["file"], int(error["line"] or error["gcc_line"])))
            instantiations = re.findall(r'at line (\d+) of "?([^"\n]+)', message)
            places.update((file, int(line)) for line, file in instantiations)
    return [(each, place) for each in declarations for place in each.places & places]


def _can_go(declaration: Declaration, error: Place, needed: Collection[Declaration]) -> bool:
    """Without an overload or a specialisation that it needs, a kernel might take another."""
    if declaration not in needed:
        return True
    start = [token.text for token in declaration.tokens[:2]]
    is_template = start == ["template", "<"]
    if start[0] == "template" and not is_template:  # It is an explicit instantiation.
        return True
    if start[0] == "namespace":  # It is an alias, and any use of it then fails to compile.
        return True
    # A type of torch's that is not declared is none that the kernel has.
    is_one_of_several = declaration.is_function or is_template or start[0] == "using"
    return is_one_of_several and _names_torch(declaration.head, error)


def _can_be_incomplete(declaration: Declaration, error: Place) -> bool:
    """Whether it is a class with no base. Code that looks into it then fails to compile.

    An incomplete trait may only rule out an overload, so a template has to hold a type of torch's.
    """
    if not declaration.is_class:
        return False
    if declaration.outline[0] == "template":
        return declaration.outline[3:] == ["{", ";"] and _names_torch(declaration.tokens, error)
    return declaration.outline[2:] == ["{", ";"]


def _names_torch(tokens: Sequence[Token], place: Place) -> bool:
    return any(
        token.place == place and token.text in _TORCH_NAMESPACES and after.text == "::"
        for token, after in pairwise(tokens)
    )
