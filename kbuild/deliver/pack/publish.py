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


def _read_wheel(path: Path) -> dict[str, bytes] | None:
    """Return the package's files, or None if the wheel is damaged.

    Wheels are compared by their files, because another zlib may compress them differently.
    """
    try:
        with zipfile.ZipFile(path) as wheel:
            return {n: wheel.read(n) for n in wheel.namelist() if ".dist-info/" not in n}
    except Exception:  # zipfile raises many kinds of error for a damaged archive
        return None


def _version_taken(
    path: Path, contents: Contents, old_manifest: str | None, manifest: dict[str, Any]
) -> CheckFailed:
    name = display_path(path)
    what = "other content"
    if old_manifest is not None and read_manifest(old_manifest, name)["files"] == manifest["files"]:
        what = "the same kernels, but other verdicts or changed files"
    message = f"{name} already holds {contents.name} {contents.version}, with {what}"
    return CheckFailed(message, hint="raise the version, or remove that if it was never released")


def _folder_holds(folder: Path, files: dict[str, bytes]) -> bool:
    return all(
        (folder / name).is_file() and (folder / name).read_bytes() == data
        for name, data in files.items()
    )


def publish(contents: Contents, out: Path) -> Published:
    python_files = package_files(contents)
    c_files = library_files(contents)
    manifest = contents.manifest()
    all_files = sorted({**python_files, **c_files}.items())
    manifest["files"] = {name: checksum(data) for name, data in all_files}
    manifest_in_wheel = f"{contents.name}/{MANIFEST}"
    c_files[MANIFEST] = f"{json.dumps(manifest, indent=1)}\n".encode()
    python_files[manifest_in_wheel] = c_files[MANIFEST]

    folder = out / f"{contents.name}-{contents.version}"
    has_folder = os.path.lexists(folder)
    if has_folder and not _folder_holds(folder, c_files):
        old = read_text(folder / MANIFEST) if (folder / MANIFEST).is_file() else None
        raise _version_taken(folder, contents, old, manifest)
    wheel = out / wheel_name(contents)
    has_wheel = os.path.lexists(wheel)
    if has_wheel and (old_files := _read_wheel(wheel)) != python_files:
        data = (old_files or {}).get(manifest_in_wheel)
        old = data.decode(errors="replace") if data else None
        raise _version_taken(wheel, contents, old, manifest)

    if not has_folder:
        _write_folder(folder, c_files)
    if not has_wheel:
        replace_file(wheel, make_wheel(contents, python_files))
    return Published(wheel, folder, is_new=not (has_folder and has_wheel))


def _write_folder(folder: Path, files: dict[str, bytes]) -> None:
    """Write the folder elsewhere and rename it, so that it is never seen half written."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".kbuild-", dir=folder.parent, ignore_cleanup_errors=True
        ) as temporary:
            staged = Path(temporary, "staged")
            staged.mkdir()
            for name, data in files.items():
                (staged / name).write_bytes(data)
            staged.rename(folder)
    except OSError as error:
        raise CannotRun(f"cannot write {display_path(folder)}: {error.strerror}") from None
