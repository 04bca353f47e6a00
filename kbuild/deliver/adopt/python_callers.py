"""What a repository's Python gives to the kernels that it compiles at run time, as with CuPy."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kbuild.base.errors import KbuildError
from kbuild.base.files import read_text
from kbuild.build.toolchain.cpp import split_list

_COMPILES_KERNELS = re.compile(r"cuda|CUDA|cupy|nvrtc|nvcc|load_module|[kK]ernel")
_LITERAL = r"""["']?(\d+|float|double|int|half)(?=["',)}\\\n])"""


@dataclass(frozen=True)
class PassedMacro:
    file: Path
    line: int
    value: str  # It is empty if the Python computes it.


class PythonCallers:
    """Searches the text of Python files. None of them is run."""

    def __init__(self, files: Iterable[Path]) -> None:
        """`files` has the nearest first. They are not listed or read until one is needed."""
        self._files = files

    @cached_property
    def _texts(self) -> dict[Path, str]:
        texts = {}
        for file in self._files:
            with contextlib.suppress(KbuildError):  # It cannot be read.
                if file.is_file() and _COMPILES_KERNELS.search(text := read_text(file)):
                    texts[file] = text
        return texts

    def _matches(self, word: str, pattern: str) -> Iterator[tuple[Path, re.Match[str]]]:
        for file, text in self._texts.items():
            if word in text:
                yield from ((file, each) for each in re.finditer(pattern, text))

    def macro(self, name: str) -> PassedMacro | None:
        """Find such as `f"-DROWS={rows}"`, `"#define ROWS %d"` or `{"ROWS": rows}`."""
        word = re.escape(name)
        start = rf"-D ?{word}=|#define {word} +"
        if name.isupper():  # Any other key is probably no macro.
            start += rf"""|["']{word}["']\]?\s*[:=]\s*|[(,]\s*{word}="""
        for file, match in self._matches(name, rf"(?:{start})(?:{_LITERAL})?"):
            return PassedMacro(file, match.string.count("\n", 0, match.start()) + 1, match[1] or "")
        return None

    def instantiations(self, kernel: str) -> list[list[str]]:
        """Return the template arguments in such as `"scale<float, 4>"`, the fullest lists first.

        An argument that the Python fills in is empty.
        """
        matches = self._matches(kernel, rf"""["':]{re.escape(kernel)} ?<([^"'\n]*)>["']""")
        lists = (split_list(match[1]) for _, match in matches)
        found = [["" if re.search("[{%]", each) else each for each in listed] for listed in lists]
        return sorted(found, key=lambda each: each.count(""))
