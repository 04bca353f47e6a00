"""Reading files however they were saved, and writing them whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from pathlib import Path

from kbuild.base.errors import CannotRun, Location, RecipeError, display_path

MOST_FILE_BYTES = 64 << 20
_STRING = r'"(?:\\.|[^"\\\n])*"|' + r"'[^'\n]*'"
_COMMENTS = {".toml": r"#[^\n]*", ".lock": r"#[^\n]*", ".py": r"#[^\n]*", ".json": "(?!)"}
_C_COMMENT = r"//[^\n]*|/\*.*?(?:\*/|\Z)|\{#.*?(?:#\}|\Z)"


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` whole, or leave it as it was. A link or a device is written through."""
    real = Path(os.path.realpath(path))
    aside = real.with_name(f".{real.name[:100]}.{os.getpid()}.{threading.get_native_id()}")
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


def read_bytes(path: Path, most: int = MOST_FILE_BYTES) -> bytes:
    """A user's file, as UTF-8 if a BOM says that it is UTF-16, and without the BOM."""
    try:
        with open(path, "rb") as file:
            data = file.read(1 << 16)  # a read takes its whole size in memory first
            data += file.read(most) if len(data) == 1 << 16 else b""
    except OSError as error:
        raise RecipeError(f"cannot read {display_path(path)}: {error.strerror}") from None
    if len(data) > most:
        raise RecipeError(f"{display_path(path)} is over the limit of {most >> 20} MiB")
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        data = data.decode("utf-16", "replace").encode()
    return data.removeprefix(b"\xef\xbb\xbf")


def plain_newlines(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def read_text(path: Path, most: int = MOST_FILE_BYTES) -> str:
    """With plain newlines. It is UTF-8, but for its comments, which may be in any encoding."""
    data = plain_newlines(read_bytes(path, most))
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    text = data.decode(errors="replace")
    comment = _COMMENTS.get(path.suffix.lower(), _C_COMMENT)
    for found in re.finditer(f"({comment})|{_STRING}|\ufffd", text, re.DOTALL):
        if not found[1] and "\ufffd" in found[0]:
            where = Location(path, text, text.index("\ufffd", found.start()))
            raise RecipeError("this file is not UTF-8", where, "save it as UTF-8")
    return text
