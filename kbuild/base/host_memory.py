"""Check that this machine has the memory for a case, before any of it is allocated."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path

from kbuild.base.errors import CannotRun


def available_memory() -> float:
    found = [math.inf]
    with contextlib.suppress(OSError):
        stated = re.findall(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text())
        found += (int(kilobytes) << 10 for kilobytes in stated)
    with contextlib.suppress(OSError, ValueError):  # a container's own limit, unless it is "max"
        found.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(found)


def require_memory(nbytes: int) -> None:
    if nbytes > (free := available_memory()):
        message = (
            f"this case needs {nbytes >> 20:,} MiB of host memory, and {int(free) >> 20:,} are free"
        )
        raise CannotRun(message, hint="use a smaller case")
