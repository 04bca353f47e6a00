"""The files around a kernel's source, in which its callers and their helpers may be."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.deliver.adopt import syntax
from kbuild.deliver.adopt.macro_sources import MacroSources
from kbuild.deliver.adopt.preprocess import folders_around, source_files, without_directives
from kbuild.deliver.adopt.python_callers import PythonCallers
from kbuild.deliver.adopt.source_index import Call, SourceIndex
from kbuild.deliver.adopt.syntax import Function, text_of

CUDA_SUFFIXES = (".cu", ".cuh")
_HOST_SUFFIXES = (*CUDA_SUFFIXES, ".cpp", ".cc", ".c", ".h", ".hpp")
_MOST_NEIGHBOURS = 4  # files that are parsed in a search for one function
_MOST_HEADERS = 20  # through which a file may be included
_MOST_FILES = 2000  # that are searched for a name


def _python_files_around(file: Path) -> Iterator[Path]:
    """Yield the nearest first."""
    files = (each for folder in folders_around(file) for each in source_files(folder, (".py",)))
    yield from dict.fromkeys(itertools.islice(files, 2 * _MOST_FILES))


class Repository:
    """Parses each file once, and finds a function's callers in the files around it."""

    def __init__(self) -> None:
        self._indexes: dict[str, SourceIndex] = {}
        self._contents: dict[Path, dict[Path, bytes]] = {}
        self._definitions: dict[tuple[str, Path], list[Function]] = {}
        self._python: dict[Path, PythonCallers] = {}

    def index(self, path: Path) -> SourceIndex:
        real = os.path.realpath(path)
        if real not in self._indexes:
            self._indexes[real] = SourceIndex(path)
        return self._indexes[real]

    def python_around(self, index: SourceIndex) -> PythonCallers:
        return self._python.setdefault(index.path, PythonCallers(_python_files_around(index.path)))

    def macro_sources(self, index: SourceIndex) -> MacroSources:
        naming = partial(self._files_naming, index=index)
        return MacroSources(index.path, index.source, self.python_around(index), naming)

    def includers_of(self, index: SourceIndex) -> Iterator[SourceIndex]:
        """Yield the `.cu` files nearby that include a file, themselves or through other headers."""
        reached = [index.path]
        for header in itertools.islice(reached, _MOST_HEADERS):
            if header.suffix != ".cu" or header == index.path:
                naming = self._files_matching(rb'include\s*["<](.*/)?%b[">]', header.name, index)
                reached += (file for file in naming if file not in reached)
        files = [file for file in reached[1:] if file.suffix == ".cu"]
        for file in files[:_MOST_NEIGHBOURS]:
            with contextlib.suppress(KbuildError):  # It cannot be read.
                if os.path.realpath(index.path) in self.index(file).source.files:
                    yield self.index(file)

    def calls_of(self, function: Function, index: SourceIndex) -> list[Call]:
        if calls := index.calls_of(function):
            return calls
        files = list(self._files_naming(function.name, index))
        if function.is_kernel:  # Many files may declare it.
            launching = set(self._files_matching(rb"\b%b\s*(<[^;{]*>\s*)?<<", function.name, index))
            files.sort(key=lambda file: file not in launching)
        for file in files[:_MOST_NEIGHBOURS]:
            with contextlib.suppress(KbuildError):  # It cannot be read.
                other = self.index(file)
                # A file may have a function of its own by that name.
                own = other.functions.get(function.name, [])
                is_same = all(text_of(each.body) == text_of(function.body) for each in own)
                if is_same and (calls := other.calls_of(function)):
                    return calls
        return []

    def definitions_of(self, name: str, index: SourceIndex) -> list[Function]:
        """Return a helper that computes a size or a `dim3`, and that another file defines."""
        key = name, index.path
        if key not in self._definitions:
            head = rb"\b(int|long|unsigned|dim3|\w+_t)\s+%b\s*\([^;{]*\{"
            contents = self._contents_around(index)
            files = self._files_matching(head, name, index)
            texts = (contents[f].decode(errors="replace") for f in itertools.islice(files, 1))
            nodes = (n for t in texts for n in syntax.walk(syntax.parse(without_directives(t))))
            functions = (Function.of(n) for n in nodes if n.type == "function_definition")
            self._definitions[key] = [each for each in functions if each and each.name == name]
        return self._definitions[key]

    def _contents_around(self, index: SourceIndex) -> dict[Path, bytes]:
        root = folders_around(index.path)[:3][-1]
        if root not in self._contents:
            self._contents[root] = {}
            for file in itertools.islice(source_files(root, _HOST_SUFFIXES), _MOST_FILES):
                with contextlib.suppress(OSError):
                    self._contents[root][file] = file.read_bytes() if file.is_file() else b""
        return self._contents[root]

    def _files_matching(self, pattern: bytes, name: str, index: SourceIndex) -> Iterator[Path]:
        """Yield the nearest first. The `%b` in `pattern` stands for `name`."""
        wanted = re.compile(pattern % re.escape(name.encode()))
        files = self._files_naming(name, index)
        return (file for file, content in files.items() if wanted.search(content))

    def _files_naming(self, name: str, index: SourceIndex) -> dict[Path, bytes]:
        """Return those that the source does not include, with their contents, the nearest first."""
        found = [
            (file, content)
            for file, content in self._contents_around(index).items()
            if name.encode() in content and os.path.realpath(file) not in index.source.files
        ]
        found.sort(key=lambda each: os.path.relpath(each[0], index.path).count(os.sep))
        return dict(found)
