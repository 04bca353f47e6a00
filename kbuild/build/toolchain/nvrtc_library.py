"""NVRTC's C interface, through ctypes. Only a worker process loads it.

A worker has imported no framework, so the library that runs is the one at the path that was
asked for, whichever NVRTC torch has loaded in the parent.
"""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.locate import install_hint
from kbuild.build.toolchain.source_tree import MAIN
from kbuild.build.toolchain.tools import version_in


def _install_hint(path: Path) -> str:
    """`path` ends with its major version, as libnvrtc.so.12 does."""
    return install_hint(int(path.suffix.removeprefix(".")))


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        for builtins in path.parent.glob(f"libnvrtc-builtins.so{path.suffix}.*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens it by name, and does not look beside itself
        nvrtc = ctypes.CDLL(str(path))
    except OSError as error:
        raise CannotRun(f"cannot load NVRTC: {error}", hint=_install_hint(path)) from None
    nvrtc.nvrtcGetErrorString.restype = c_char_p
    return nvrtc


def _call(nvrtc: ctypes.CDLL, function: str, *args: object) -> None:
    if status := getattr(nvrtc, function)(*args):
        raise CannotRun(f"{function} failed: {nvrtc.nvrtcGetErrorString(status).decode()}")


def compile_to_ptx(path: Path, source: bytes, options: Sequence[str]) -> tuple[str, bytes | None]:
    """Return the log, and the PTX unless the source has an error."""
    nvrtc, program = _load(path), c_void_p()

    def fetch(getter: str) -> bytes:
        size = c_size_t()
        _call(nvrtc, f"{getter}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        _call(nvrtc, getter, program, buffer)
        return buffer.raw.rstrip(b"\0")

    _call(nvrtc, "nvrtcCreateProgram", byref(program), source, MAIN.encode(), 0, None, None)
    try:
        words = (c_char_p * len(options))(*map(os.fsencode, options))
        status = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = fetch("nvrtcGetProgramLog").decode("utf-8", "replace")
        if status:
            return log or nvrtc.nvrtcGetErrorString(status).decode(), None
        return log, fetch("nvrtcGetPTX")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def cache_options(release: int) -> list[str]:
    """Turn off NVRTC's own cache, which came in 12.9. It would answer without regard to the key."""
    return ["--no-cache"] if release >= 12090 else []


def describe(path: Path) -> tuple[str, list[int]]:
    """Return NVRTC's version, and the architectures that it supports."""
    nvrtc, major, minor, count = _load(path), c_int(), c_int(), c_int()
    _call(nvrtc, "nvrtcVersion", byref(major), byref(minor))
    log, ptx = compile_to_ptx(path, b"", cache_options(1000 * major.value + 10 * minor.value))
    if ptx is None:
        raise CannotRun(f"{path} cannot compile an empty file: {log}", hint=_install_hint(path))
    _call(nvrtc, "nvrtcGetNumSupportedArchs", byref(count))
    arches = (c_int * count.value)()
    _call(nvrtc, "nvrtcGetSupportedArchs", arches)
    return version_in(ptx.decode()), list(arches)
