"""Divide a source that the engine wrote into parts, which several cores can compile at once.

NVRTC spends most of its time on one thread, and under one lock, so each part needs a process. The
parts do not depend on how many cores there are, and so neither does the cubin. Lines keep their
numbers in each.
"""

from __future__ import annotations

import itertools
import re

from kbuild.runtime.rounding import cdiv

# The engine's kernels share no variable, and each ends with a brace at the start of a line.
_KERNEL = re.compile(rb"^(__global__ [^{]*\{)(.*?)^\}", re.MULTILINE | re.DOTALL)
_MOST_PARTS = 8


def count_parts(kernels: int) -> int:
    """Each part reads the headers again, which takes half as long as a small kernel does."""
    return max(1, min(cdiv(kernels, 2), _MOST_PARTS))


def part_of(source: bytes, number: int, parts: int) -> bytes:
    """Return `source` with only one part's kernels. Neighbours are alike, so they are dealt out."""
    owners = itertools.cycle(range(parts))
    return _KERNEL.sub(lambda k: k[0] if next(owners) == number else _line_ends(k[0]), source)


def outline_of(source: bytes) -> bytes:
    """Return `source` with empty kernels, which is all that the probe needs."""
    return _KERNEL.sub(lambda k: k[1] + _line_ends(k[2]) + b"}", source)


def _line_ends(text: bytes) -> bytes:
    return b"\n" * text.count(b"\n")
