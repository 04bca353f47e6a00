"""The files that references and data have imported or read. This runs in a device's process."""

from __future__ import annotations

import importlib.util
import os
import site
import sys
import sysconfig
from types import FrameType
from typing import Any

import kbuild
from kbuild.device.protocol import Device

_RECIPE_CODE = "<recipe>"  # the file name of an expression, and the module name of a function
# Installed libraries are no part of a recipe, and neither is what the system makes up.
_IGNORED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(kbuild.__file__),
        *("/proc", "/sys", "/dev", "/etc"),
    )
)
_opened: set[str] = set()
_written: set[str] = set()  # such as a log or a cache, which is a result and no source
_is_watching = False


def watch(device: Device) -> None:
    global _is_watching
    if not _is_watching:  # a hook can never be removed
        _is_watching = True
        sys.addaudithook(_note_open)


def opened_files(device: Device) -> list[str]:
    """Return those of every recipe so far, since a module is read only at its first import."""
    return sorted(path for path in _opened - _written if os.path.isfile(path))


def _note_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    path = os.path.abspath(os.fsdecode(arguments[0]))
    if path.startswith(_IGNORED) or not _is_in_recipe_code(sys._getframe()):
        return
    if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
        _written.add(path)
        return
    if os.path.basename(os.path.dirname(path)) == "__pycache__":
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else ""
    _opened.add(path)


def _is_in_recipe_code(frame: FrameType | None) -> bool:
    while frame:
        if _RECIPE_CODE in (frame.f_code.co_filename, frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return False
