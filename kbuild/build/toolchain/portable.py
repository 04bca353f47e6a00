"""Remove from a compiler's output whatever depends on where it ran."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

from kbuild.build.toolchain.cpp import c_string

# Names with internal linkage hold a hash of the source's path.
_PATH_HASH = re.compile(r"(_GLOBAL__N__|_INTERNAL_|__nv_static_\d+__)[0-9a-f]{8}(?=_)")
_BYTE_LINES = re.compile(r"\n\.b8 \d+(?:(?:,|\n\.b8 )\d+)*(?=\n)")


def portable_text(text: str, system_folders: Sequence[Path], folder: Path) -> str:
    """Replace the paths of the build `folder` and of the toolkit with names that never vary."""
    text = re.sub(re.escape(str(folder)) + r"/(?:tmp\w+/(?:\.\./)?)?", "", text)
    text = re.sub(r"[^\s\"():]*/bin/\.\./+(?:targets/[^/]+/)?include/+", "system/", text)
    for system in sorted(map(str, system_folders), key=len, reverse=True):
        text = text.replace(f"{system}/", "system/")
    return text


def portable_ptx(ptx: str, system_folders: Sequence[Path], folder: Path) -> str:
    """Rewrite the `.file` directives, and the symbols that hold a hash of the source's path."""

    def file_name(match: re.Match[str]) -> str:
        path = os.fsdecode(codecs.decode(match[2].encode(), "unicode_escape").encode("latin-1"))
        name = portable_text(path, system_folders, folder)
        return match[1] + c_string(os.path.normpath(os.path.join("/kbuild", name)))

    def debug_string(match: re.Match[str]) -> str:
        codes = match[0].replace(".b8", "").replace(",", " ").split()
        text = "".join(map(chr, map(int, codes)))
        plain = _plain_names(text)
        return match[0] if plain == text else f"\n.b8 {','.join(str(ord(c)) for c in plain)}"

    ptx = re.sub(r'(\n[ \t]*\.file\s+\d+\s+)"(.*)".*', file_name, ptx)
    return _BYTE_LINES.sub(debug_string, _plain_names(ptx))


def _plain_names(text: str) -> str:
    return _PATH_HASH.sub(r"\g<1>00000000", text)  # debug sections count on the names' lengths
