"""Read files in any common encoding, and write them atomically."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from pathlib import Path

from kbuild.base.errors import CannotRun, Location, RecipeError, display_path

MOST_FILE_BYTES = 64 << 20
_FIRST_READ_BYTES = 1 << 16
_STRING = r'"(?:\\.|[^"\\\n])*"|' + r"'[^'\n]*'"
_COMMENTS = {".toml": r"#[^\n]*", ".lock": r"#[^\n]*", ".py": r"#[^\n]*", ".json": "(?!)"}
_C_COMMENT = r"//[^\n]*|/\*.*?(?:\*/|\Z)|\{#.*?(?:#\}|\Z)"


def replace_file(path: Path, data: bytes) -> None:
    """Write `path` whole, or leave it as it was. A link or a device is written through."""
    real = Path(os.path.realpath(path))
    temporary = real.with_name(f".{real.name[:100]}.{os.getpid()}.{threading.get_native_id()}")
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        temporary.write_bytes(data)
        if real.exists():
            temporary.chmod(real.stat().st_mode)
        temporary.replace(real)
    except OSError as error:
        raise CannotRun(f"cannot write {display_path(path)}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def read_bytes(path: Path, most: int = MOST_FILE_BYTES) -> bytes:
    """Read a user's file of at most `most` bytes. UTF-16 becomes UTF-8, and any BOM is dropped."""
    try:
        with open(path, "rb") as file:
            # A read allocates all that it asks for, so ask for little at first.
            data = file.read(_FIRST_READ_BYTES)
            if len(data) == _FIRST_READ_BYTES:
                data += file.read(most)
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
    """Read text with plain newlines. It must be UTF-8, except in its comments."""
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
