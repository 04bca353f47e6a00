"""Write a package, unless its version is already there with other content."""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun, CheckFailed, UsageError, display_path, refuse_newer
from kbuild.base.files import read_text, replace_file
from kbuild.deliver.pack.contents import FORMAT, Contents, checksum
from kbuild.deliver.pack.library import library_files
from kbuild.deliver.pack.wheel import make_wheel, package_files, wheel_name

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Published:
    wheel: Path
    folder: Path
    is_new: bool


def read_manifest(text: str, name: str) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(text)
        refuse_newer(name, version := manifest["format"], FORMAT)
        if version == FORMAT and isinstance(manifest["files"], dict):
            return manifest
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise UsageError(
        f"{name} is not a package's manifest", hint="remove it, or choose another --out"
    )


def _in_wheel(path: Path) -> dict[str, bytes] | None:
    """Another zlib may compress otherwise, so wheels are compared by what they hold."""
    try:
        with zipfile.ZipFile(path) as wheel:
            return {n: wheel.read(n) for n in wheel.namelist() if ".dist-info/" not in n}
    except Exception:  # zipfile has many kinds for a damaged archive
        return None


def _refuse(path: Path, contents: Contents, old: str | None, new: dict[str, Any]) -> CheckFailed:
    is_same_code = (
        old is not None and read_manifest(old, display_path(path))["files"] == new["files"]
    )
    what = (
        "the same kernels, but other verdicts or changed files" if is_same_code else "other content"
    )
    message = f"{display_path(path)} already holds {contents.name} {contents.version}, with {what}"
    return CheckFailed(message, hint="raise the version, or remove that if it was never released")


def publish(contents: Contents, out: Path) -> Published:
    python, c = package_files(contents), library_files(contents)
    manifest = contents.manifest()
    manifest["files"] = {name: checksum(data) for name, data in sorted({**python, **c}.items())}
    c[MANIFEST] = python[f"{contents.name}/{MANIFEST}"] = (
        f"{json.dumps(manifest, indent=1)}\n".encode()
    )
    wheel, folder = out / wheel_name(contents), out / f"{contents.name}-{contents.version}"
    if has_folder := os.path.lexists(folder):
        old = read_text(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
        if not all((folder / n).is_file() and (folder / n).read_bytes() == c[n] for n in c):
            raise _refuse(folder, contents, old, manifest)
    if (has_wheel := os.path.lexists(wheel)) and (held := _in_wheel(wheel)) != python:
        inner = (held or {}).get(f"{contents.name}/{MANIFEST}")
        raise _refuse(wheel, contents, inner.decode(errors="replace") if inner else None, manifest)
    if not has_folder:
        _write_folder(folder, c)
    if not has_wheel:
        replace_file(wheel, make_wheel(contents, python))
    return Published(wheel, folder, not (has_folder and has_wheel))


def _write_folder(folder: Path, files: dict[str, bytes]) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".kbuild-", dir=folder.parent, ignore_cleanup_errors=True
        ) as aside:
            whole = Path(aside, "whole")
            whole.mkdir()
            for name, data in files.items():
                (whole / name).write_bytes(data)
            whole.rename(folder)
    except OSError as error:
        raise CannotRun(f"cannot write {display_path(folder)}: {error.strerror}") from None
