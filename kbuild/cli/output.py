"""Results to standard output, as text or as one JSON object; everything else to standard error."""

from __future__ import annotations

import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, ClassVar, TextIO

import typer

from kbuild.base.errors import CannotRun, Exit, KbuildError, worst
from kbuild.base.files import replace_file
from kbuild.plan.config import Config
from kbuild.recipe.model import Recipe

SCHEMA = 1
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE
_COLOURS = {
    **dict.fromkeys(("built", "cached", "pass", "measured", "ok", "found"), "green"),
    **dict.fromkeys(("tuned", "packed", "written"), "green"),
    **dict.fromkeys(("failed", "fail", "damaged"), "red"),
    **dict.fromkeys(("not_run", "missing"), "yellow"),
}


def echo(text: str, file: TextIO | None = None) -> None:
    try:
        typer.echo(text, file, color=False if os.environ.get("NO_COLOR") else None)
    except BrokenPipeError:  # the reader has left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())
        raise typer.Exit(_BROKEN_PIPE) from None


class Report:
    """Collects a command's results, and ends the command with their exit code."""

    started: ClassVar[bool] = False

    def __init__(self, as_json: bool, is_quiet: bool = False) -> None:
        self.as_json, self.is_quiet = as_json, is_quiet
        self.results: list[dict[str, Any]] = []
        self.errors: list[KbuildError] = []
        self.extra: dict[str, Any] = {}
        self.said: set[str] = set()
        self._out = sys.stdout

    def __enter__(self) -> Report:
        Report.started = True
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, OSError):
            error = CannotRun(
                f"{error.filename or 'a file operation failed'}: {error.strerror or error}"
            )
        if isinstance(error, KbuildError):
            self.fail(error)
        elif error:
            return
        code = worst(error.exit_code for error in self.errors)
        if self.as_json:
            self.print_json(code)
        raise typer.Exit(code)

    def print_json(self, code: Exit) -> None:
        echo(json.dumps(self.document(code), indent=2), self._out)

    def document(self, code: Exit | None = None) -> dict[str, Any]:
        """What --json prints."""
        code = worst(error.exit_code for error in self.errors) if code is None else code
        errors = list({str(error): _error_json(error) for error in self.errors}.values())
        whole = {"schema": SCHEMA, "ok": code == Exit.OK, "results": self.results, "errors": errors}
        return dict(_plain({**whole, **self.extra}))

    def say(self, text: str = "") -> None:
        if not self.as_json and not self.is_quiet:
            echo(text, self._out)

    def status(self, status: str, text: str) -> None:
        self.say(f"{typer.style(status.ljust(8), fg=_COLOURS.get(status))} {text}".rstrip())

    def note(self, text: str) -> None:
        """Say something on standard error, once."""
        if text not in self.said:
            self.said.add(text)
            print(text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.note(text if "warning" in text else f"warning: {text}")

    def fail(self, error: KbuildError, show: bool = True) -> None:
        self.errors.append(error)
        if show:
            self.note(str(error))

    def add(self, recipe: Recipe, config: Config | None, status: str, **fields: Any) -> None:
        self.results.append(
            {
                "recipe": recipe.name,
                "variants": config.variants if config else {},
                "params": config.params if config else {},
                "arch": str(config.arch) if config else None,
                "status": status,
                **({"schedule": config.knobs} if config and config.knobs else {}),
                **({"tuned_as": config.tuned_as} if config and config.tuned_as else {}),
                **fields,
            }
        )


def status_of(error: KbuildError | None, good: str, bad: str) -> str:
    return good if error is None else "not_run" if isinstance(error, CannotRun) else bad


def _error_json(error: KbuildError) -> dict[str, Any]:
    where = error.where if error.where and error.where.path else None
    return {
        "message": error.message,
        "hint": error.hint,
        "file": where.path if where else None,
        "line": where.line if where else None,
        "column": where.column if where else None,
    }


def _plain(value: Any) -> Any:
    """`value` as strict JSON has it: with no NaN, and with text for anything unusual."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_plain = (
        value is None
        or isinstance(value, int | str)
        or (isinstance(value, float) and math.isfinite(value))
    )
    return value if is_plain else str(value)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        for row in cells
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def file_name(label: str) -> str:
    plain = label.replace(" ", "-")
    return "".join(c if c.isalnum() or c in "-_.=" else f"%{ord(c):02x}" for c in plain)


def write_out(folder: Path, config: Config, suffix: str, data: bytes) -> Path:
    """Write a configuration's file under a readable name."""
    return write_file(folder / f"{file_name(config.label)}{suffix}", data)


def write_file(path: Path, data: bytes) -> Path:
    try:
        replace_file(path, data)
    except CannotRun as error:
        raise CannotRun(error.message, hint="choose another --out") from None
    return path
