"""Read `flags`, whose include folders start at the file that names them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kbuild.recipe.document import Table

# The group has the folders. It is empty if they are in the next word.
_FOLDER_FLAG = re.compile(r"(?:-I|-isystem|--(?:include-path|system-include)(?==|$))=?(.*)")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")  # Quotes may hold spaces.


def read_flags(table: Table) -> tuple[str, ...]:
    """An item such as "-Xptxas -O2" is split into its words."""
    words: list[tuple[str, Path]] = []
    for node in table.many("flags"):
        assert node.origin.path
        words += [(word, node.origin.path.parent) for word in _split(node.text().strip())]
    return tuple(with_absolute_folders(words))


def _split(text: str) -> list[str]:
    if text.startswith("-D") and " -" not in text:
        return [text]  # A macro's value may have spaces.
    return list(map(_unquoted, _WORD.findall(text)))


def _unquoted(word: str) -> str:
    """Remove the quotes that a build system writes for the shell's sake, as in "'-fPIC'"."""
    if word[0] == word[-1] == "'":
        return word[1:-1]
    if " " in word and not word.startswith("-D"):  # A macro's quotes make it a string.
        return re.sub("[\"']", "", word)
    return word


def with_absolute_folders(words: Iterable[tuple[str, Path]]) -> Iterator[str]:
    """Yield the flags, with each include folder as one word: `-I` and an absolute path.

    Each word comes with the folder at which a relative path in it starts.
    """
    remaining = iter(words)
    for word, base in remaining:
        flag = _FOLDER_FLAG.fullmatch(word)
        if flag is None:
            yield word
            continue
        folders, base = (flag[1], base) if flag[1] else next(remaining, ("", base))
        yield from (f"-I{base / folder}" for folder in folders.split(",") if folder)
