"""Errors that reach the user: where, what, the likely fix, and the exit code they stand for."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import field
from enum import IntEnum
from pathlib import Path

from kbuild.base.record import record

_LONGEST_LINE = 240  # Of a longer line, an error shows only the part around the fault.


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_RUN = 3


def worst(codes: Iterable[Exit]) -> Exit:
    """Return the exit code of a command whose parts ended with `codes`."""
    seen = set(codes)
    return next((c for c in (Exit.USAGE, Exit.FAILED, Exit.NOT_RUN) if c in seen), Exit.OK)


def listed(names: Iterable[object]) -> str:
    """Return the names as a message shows them, such as "`x`, `y`"."""
    return ", ".join(f"`{name}`" for name in names)


def first_line(message: str) -> str:
    return message.partition("\n")[0]


def with_type(error: BaseException) -> str:
    """Return another library's exception as a message shows it, such as "KeyError: 'x'"."""
    return f"{type(error).__name__}: {error}"


def display_path(path: Path) -> str:
    """Return `path` relative to the working folder, if it lies below it."""
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else path)


@record
class Location:
    """A span of characters in a file or, with no path, in a command-line value."""

    path: Path | None
    text: str = field(repr=False, compare=False)
    offset: int = 0
    width: int = 1

    @classmethod
    def of_line(cls, path: Path, text: str, line: int, word: str = "") -> Location:
        """Return the span of `word` on a 1-based line, or else of the whole line."""
        lines = text.split("\n")
        index = min(max(line, 1), len(lines)) - 1
        start = sum(len(earlier) + 1 for earlier in lines[:index])
        found = word and re.search(rf"(?<!\w){re.escape(word)}(?!\w)", lines[index])
        span = found or re.search(r"\S.*\S|\S|$", lines[index])
        assert span
        return cls(path, text, start + span.start(), len(span[0]))

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.offset) + 1

    @property
    def column(self) -> int:
        return self.offset - self.text.rfind("\n", 0, self.offset)

    def within(self, offset: int, width: int) -> Location:
        return Location(self.path, self.text, self.offset + offset, width)

    def excerpt(self) -> str:
        source = self.text.split("\n")[self.line - 1].rstrip()
        start = max(0, self.column - _LONGEST_LINE // 2) if len(source) > _LONGEST_LINE else 0
        source = source[start : start + _LONGEST_LINE]
        indent = "".join(c if c == "\t" else " " for c in source[: self.column - 1 - start])
        carets = "^" * max(1, min(self.width, len(source) - len(indent)))
        return f"    {source}\n    {indent}{carets}"

    def __str__(self) -> str:
        if self.path is None:
            return "command line"
        return f"{display_path(self.path)}:{self.line}:{self.column}"


class KbuildError(Exception):
    exit_code = Exit.USAGE

    def __init__(self, message: str, where: Location | None = None, hint: str = "") -> None:
        super().__init__(message, where, hint)
        self.message = message
        self.where = where
        self.hint = hint

    def __str__(self) -> str:
        first, *rest = f"error: {self.message}".split("\n")
        lines = [f"{self.where}: {first}", self.where.excerpt()] if self.where else [first]
        lines += rest
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class RecipeError(KbuildError):
    """A recipe, template or project file is wrong."""


class UsageError(KbuildError):
    """The command line is wrong."""


class NewerFormat(UsageError):
    """A later version of kbuild wrote a file, so this version neither reads nor changes it."""


def refuse_newer(what: str, found: object, known: int, where: Location | None = None) -> None:
    if type(found) is int and found > known:
        message = f"{what} has format {found}, and this kbuild reads up to {known}"
        raise NewerFormat(message, where, "upgrade kbuild")


class CheckFailed(KbuildError):
    """A check ran and did not hold."""

    exit_code = Exit.FAILED


class CannotRun(KbuildError):
    """Something that the work needs is missing here."""

    exit_code = Exit.NOT_RUN


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choice nearest to `word`, or lists them all."""
    known = sorted(choices)
    folded = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word.lower(), folded, n=1):
        return f"did you mean `{folded[close[0]]}`?"
    return f"choose from: {', '.join(known)}" if known else ""
