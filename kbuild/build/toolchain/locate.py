"""Find CUDA installations, and remember what their compilers said about themselves."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun
from kbuild.base.files import replace_file
from kbuild.base.record import record

INSTALL_HINT = "reinstall kbuild with its dependencies, which include NVIDIA's compiler wheels"

CompilerInfo = dict[str, Any]


def cuda_roots() -> list[Path]:
    """Return the folders that may hold bin/, include/ and lib/: toolkits, then NVIDIA's wheels."""
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    roots += [Path(entry) / "nvidia" / "cu13" for entry in sys.path]
    roots.append(Path("/usr/local/cuda"))
    return [Path(os.path.abspath(root)) for root in roots if os.path.isdir(root)]


def find_program(name: str) -> Path | None:
    """Find a program of the toolkit: under CUDA_HOME, then on PATH, then wherever else CUDA is."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [os.path.join(home, "bin")] if home else []
    folders += [*os.get_exec_path(), *(str(root / "bin") for root in cuda_roots())]
    for folder in folders:
        if found := shutil.which(os.path.join(folder, name)):
            return Path(os.path.abspath(found))
    return None


def tool_output(command: Sequence[str | Path]) -> str:
    """Run a tool that must succeed, and return all that it prints."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={**os.environ, "LC_ALL": "C"},
        )
    except OSError as error:
        raise CannotRun(
            f"cannot start {command[0]}: {error.strerror}", hint="see `kbuild doctor`"
        ) from None
    output = (done.stdout + done.stderr).decode("utf-8", "replace")
    if done.returncode:
        raise CannotRun(f"{command[0]} does not work: {output.strip()}", hint="see `kbuild doctor`")
    return output


def version_in(text: str) -> str:
    """Return the release and build that an NVIDIA tool printed, or wrote at the top of PTX."""
    found = re.findall(r"V\d+\.\d+\.\d+", text) + re.findall(r"(?:CL-|compiler\.)\d+", text)
    return "; ".join(found) or " ".join(text.split())


def release_in(version: str) -> int:
    """Return the CUDA release that `version_in` found, as a number: V12.8.93 is 12080."""
    found = re.search(r"V(\d+)\.(\d+)", version)
    if found is None:
        raise CannotRun(f"`{version}` is not a version of CUDA", hint="see `kbuild doctor`")
    return 1000 * int(found[1]) + 10 * int(found[2])


def _stamp(path: str) -> list[int]:
    # The change time is the field that no tool can set back.
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


@record
class CompilerMemo:
    """Remembers what a compiler said about itself, for as long as its files are unchanged."""

    folder: Path

    def recall(
        self, key: Iterable[object], query: Callable[[], tuple[CompilerInfo, list[Path]]]
    ) -> CompilerInfo:
        """Return the information stored under `key`, or else call `query` and store its answer.

        `query` returns the information, and the files whose change makes it out of date.
        """
        digest = hashlib.sha256(json.dumps([str(part) for part in key]).encode()).hexdigest()
        file = self.folder / f"{digest[:32]}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads(file.read_bytes())
            if all(_stamp(path) == stamp for path, stamp in saved["stamps"].items()):
                return dict(saved["facts"])
        info, files = query()
        stamps = {str(path): _stamp(str(path)) for path in files}
        with contextlib.suppress(CannotRun):  # a read-only cache only costs asking again
            replace_file(file, json.dumps({"stamps": stamps, "facts": info}).encode())
        return info
