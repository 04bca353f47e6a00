"""Build C++ with the host compiler into the cache, load it, and the runtime's structures."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from ctypes import c_char, c_char_p, c_double, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.cache.store import Cache
from kbuild.build.toolchain.locate import tool_output

RUNTIME = Path(__file__).with_name("machine")
NO_SITE = 2**32 - 1
_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-math-errno",
)
_RUNTIME_FLAGS = ("-O2", "-pthread", "-fno-semantic-interposition", "-Wl,-Bsymbolic")
_KERNEL_FLAGS = ("-O1", "-fno-plt")

# These mirror runtime/machine.hpp.


class Span(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        *((name, c_void_p) for name in ("data", "written")),
        *((name, c_uint64) for name in ("start", "size")),
        *((name, c_uint32) for name in ("element_size", "read_only")),
    )


TALLIES = (
    "global_requests",
    "global_bytes",
    "sectors",
    "ideal_sectors",
    "shared_requests",
    "bank_conflicts",
    "barriers",
)


class Request(ctypes.Structure):
    _fields_ = (
        *(
            (name, c_void_p)
            for name in ("kernel", "params", "buffers", "shared", "hits", "weights", "tallies")
        ),
        ("instruction_budget", c_uint64),
        ("workspace", c_uint64),
        ("time_limit", c_double),
        *((name, c_uint32 * 3) for name in ("grid", "block", "cluster")),
        *(
            (name, c_uint32)
            for name in (
                "param_bytes",
                "buffer_count",
                "shared_count",
                "run_count",
                "dynamic_bytes",
            )
        ),
        *(
            (name, c_uint32)
            for name in ("global_granule", "shared_granule", "workers", "sms", "resident_clusters")
        ),
    )


class Ending(IntEnum):
    DONE = 0
    FAULT = 1
    UNSUPPORTED = 2
    OVER_BUDGET = 3
    TOO_LARGE = 4
    TIME_LIMIT = 5


class Outcome(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("ending", "site", "other_site")),
        ("message", c_char * 1024),
    )


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or [
        next(filter(shutil.which, ("g++", "clang++")), "g++")
    ]
    if not shutil.which(command[0]):
        raise CannotRun(
            f"the CPU device needs a C++ compiler, and `{command[0]}` was not found",
            hint="install g++, or set CXX",
        )
    return command


@cache
def _fingerprint(*command: str) -> bytes:
    """All that a library depends on, beside its own source and flags."""
    files = [path.read_bytes() for path in sorted(RUNTIME.glob("*.?pp"))]
    return repr(
        (
            command,
            tool_output([*command, "--version"]),
            platform.machine(),
            platform.libc_ver(),
            _FLAGS,
            files,
        )
    ).encode()


def _load(store: Cache, source: str, flags: tuple[str, ...], mode: int) -> ctypes.CDLL:
    command = host_compiler()
    key = hashlib.sha256(_fingerprint(*command) + repr((flags, source)).encode()).hexdigest()
    with tempfile.TemporaryDirectory(prefix="kbuild-") as name:
        library = Path(name, f"{key}.so")
        if cached := store.read_derived("host", key):
            library.write_bytes(cached)
        else:
            done = subprocess.run(
                [*command, *_FLAGS, *flags, "-I", RUNTIME, "-xc++", "-", "-o", library],
                input=source,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if done.returncode:
                said = "\n".join(line for line in done.stderr.splitlines() if "error" in line)[
                    :2000
                ]
                raise CannotRun(
                    f"{command[0]} could not build the code for the CPU device:\n{said}",
                    hint="use --device cuda",
                )
            store.write_derived("host", key, library.read_bytes())
        try:
            return ctypes.CDLL(str(library), mode)
        except OSError as error:
            raise CannotRun(
                f"cannot load the code for the CPU device: {error}",
                hint="set TMPDIR to a folder that allows running programs",
            ) from None


_runtime: ctypes.CDLL | None = None


def load_runtime(store: Cache) -> ctypes.CDLL:
    """The runtime, loaded once so that every kernel's library binds to it."""
    global _runtime
    _runtime = _runtime or _load(
        store, '#include "runtime.cpp"\n', _RUNTIME_FLAGS, ctypes.RTLD_GLOBAL
    )
    return _runtime


def load_kernels(store: Cache, source: str) -> ctypes.CDLL:
    load_runtime(store)
    return _load(store, source, _KERNEL_FLAGS, ctypes.RTLD_LOCAL)
