"""Errors that reach the user: where, what, the likely fix, and the exit code they stand for."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NOT_RUN = 3


def worst(codes: Iterable[Exit]) -> Exit:
    """The exit code of a command whose parts ended with `codes`."""
    seen = set(codes)
    return next((c for c in (Exit.USAGE, Exit.FAILED, Exit.NOT_RUN) if c in seen), Exit.OK)


def display_path(path: Path) -> str:
    """`path` relative to the working folder when it lies below it."""
    absolute = Path(os.path.abspath(path))
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else path)


@dataclass(frozen=True)
class Location:
    """A span of characters in a file or, with no path, in a command-line value."""

    path: Path | None
    text: str = field(repr=False, compare=False)
    offset: int = 0
    width: int = 1

    @classmethod
    def of_line(cls, path: Path, text: str, line: int, word: str = "") -> Location:
        """The span of `word` on a 1-based line, or else of the whole line."""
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
        return replace(self, offset=self.offset + offset, width=width)

    def excerpt(self) -> str:
        source = self.text.split("\n")[self.line - 1].rstrip()
        indent = "".join(c if c == "\t" else " " for c in source[: self.column - 1])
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
        lines = f"error: {self.message}".split("\n")
        if self.where:
            lines[:1] = f"{self.where}: {lines[0]}", self.where.excerpt()
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class RecipeError(KbuildError):
    """A recipe, template or project file is wrong."""


class UsageError(KbuildError):
    """The command line is wrong."""


class CheckFailed(KbuildError):
    """A check ran and did not hold."""

    exit_code = Exit.FAILED


class CannotRun(KbuildError):
    """Something that the work needs is missing here."""

    exit_code = Exit.NOT_RUN


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the choice nearest to `word`, or lists them all."""
    known = sorted(choices)
    folded = {choice.lower(): choice for choice in known}
    if close := difflib.get_close_matches(word.lower(), folded, n=1):
        return f"did you mean `{folded[close[0]]}`?"
    return f"choose from: {', '.join(known)}" if known else ""


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` whole, or leave it as it was. A link or a device is written through."""
    real = Path(os.path.realpath(path))
    aside = real.with_name(f".{real.name[:100]}.{os.getpid()}")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        aside.write_bytes(data)
        if real.exists():
            aside.chmod(real.stat().st_mode)
        aside.replace(real)
    except OSError as error:
        raise CannotRun(f"cannot write {display_path(path)}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            aside.unlink()


def read_text(path: Path) -> str:
    """A user's UTF-8 file, without its BOM and with plain newlines."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RecipeError(f"cannot read {display_path(path)}: {error.strerror}") from None
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        where = Location.of_line(path, data.decode("utf-8", "replace"), line, "\ufffd")
        raise RecipeError("this file is not UTF-8", where, "save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
