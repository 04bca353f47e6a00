"""Run a compiler or another tool, and read the version that it prints."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from kbuild.base.errors import CannotRun


def run_program(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    folder: Path | None = None,
    errors_last: bool = False,
) -> tuple[int, str]:
    """Return a program's exit code, and all that it prints. It is told to print in English."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env={**environment, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if errors_last else subprocess.STDOUT,
        )
    except OSError as error:
        raise CannotRun(
            f"cannot start {command[0]}: {error.strerror}", hint="see `kbuild doctor`"
        ) from None
    return done.returncode, (done.stdout + (done.stderr or b"")).decode("utf-8", "replace")


def tool_output(command: Sequence[str | Path]) -> str:
    """Run a tool that must succeed, and return its output, followed by its warnings."""
    code, output = run_program(command, os.environ, errors_last=True)
    if code:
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
