"""A kernel's PTX or SASS beside its source, and the difference between two kernels' code."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kbuild.base.files import read_text
from kbuild.build.local_memory import Origin
from kbuild.build.ptx.entries import find_kernel
from kbuild.build.ptx.line_info import LineTracker
from kbuild.build.toolchain.sass import CodeLine


@dataclass(frozen=True)
class SourceLineCode:
    """A run of consecutive instructions that come from one source line."""

    file: Path | None
    line: int | None
    source: str
    code: list[str]


def ptx_code(ptx: str, symbol: str) -> list[CodeLine]:
    """Return a kernel's lines, without comments and declarations of numbered registers."""
    kernel = find_kernel(ptx, symbol)
    assert kernel
    tracker, lines = LineTracker(ptx), []
    for raw in ptx[kernel.body].splitlines():
        text = " ".join(raw.partition("//")[0].split())
        if text.startswith(".loc "):
            tracker.follow(text)
        elif text and not re.match(r"\.reg [^;]*<\d+>;$", text):
            lines.append(CodeLine(text, tracker.place))
    return lines


def beside_source(code: Sequence[CodeLine], origin: Origin) -> Iterator[SourceLineCode]:
    lines_of = cache(lambda file: read_text(file).split("\n"))
    for found, group in itertools.groupby(code, lambda line: origin(line.place)):
        file, number = found or (None, None)
        source = "".join(lines_of(file)[number - 1 : number]) if file and number else ""
        yield SourceLineCode(file, number, source.strip(), [line.text for line in group])


def code_difference(old: Sequence[CodeLine], new: Sequence[CodeLine]) -> list[str]:
    """Return a unified diff, without the numbers of registers and labels, which any edit shifts."""

    def plain(code: Sequence[CodeLine]) -> list[str]:
        numbered = r"(%[a-z]+|\bU?[RP]|\.L_x_|\$L__BB)[0-9_]+\b|\.reuse"
        return [re.sub(numbered, lambda match: match[1] or "", line.text) for line in code]

    return list(difflib.unified_diff(plain(old), plain(new), lineterm="", n=2))[2:]
