"""Build the machine and translated kernels with the host's C++ compiler, cache them, load them."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.cache.store import Cache
from kbuild.build.toolchain.tools import tool_output

_MACHINE_FOLDER = Path(__file__).with_name("machine")
_COMMON_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-w",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-math-errno",
)
_MACHINE_FLAGS = ("-O2", "-pthread", "-fno-semantic-interposition", "-Wl,-Bsymbolic")
# Most of a run is spent in the machine. -O1 takes up to twice as long to compile, and gains little.
# The machine brings the system's libraries along, and linking to them again would take longer than
# compiling a short kernel.
_KERNEL_FLAGS = ("-Og", "-fno-plt", "-nostdlib")

_machine: ctypes.CDLL | None = None


def host_compiler() -> list[str]:
    """Return the command that compiles C++: $CXX, else g++, else clang++."""
    command = shlex.split(os.environ.get("CXX", ""))
    if not command:
        installed = [name for name in ("g++", "clang++") if shutil.which(name)]
        command = installed[:1] or ["g++"]
    if not shutil.which(command[0]):
        raise CannotRun(
            f"the CPU device needs a C++ compiler, and `{command[0]}` was not found",
            hint="install g++, or set CXX",
        )
    return command


def load_machine(store: Cache) -> ctypes.CDLL:
    """Return the machine's library. A process loads it once, and all kernels link to it."""
    global _machine
    if _machine is None:
        library = _build(store, '#include "machine.cpp"\n', _MACHINE_FLAGS)
        _machine = _load(library, ctypes.RTLD_GLOBAL)
    return _machine


def load_kernels(store: Cache, source: str) -> ctypes.CDLL:
    """Return the library of some translated kernels."""
    # With an empty cache, the machine takes seconds to compile too, so compile both at once.
    with ThreadPoolExecutor(1) as pool:
        machine = pool.submit(load_machine, store)
        library = _build(store, source, _KERNEL_FLAGS)
        machine.result()
    return _load(library, ctypes.RTLD_LOCAL)


@cache
def _fingerprint(*command: str) -> bytes:
    """Return all that a library depends on, other than its own source and flags."""
    compiler = (command, tool_output([*command, "--version"]))
    host = (platform.machine(), platform.libc_ver())
    files = [path.read_bytes() for path in sorted(_MACHINE_FOLDER.glob("*.?pp"))]
    return repr((compiler, host, _COMMON_FLAGS, files)).encode()


def _build(store: Cache, source: str, flags: tuple[str, ...]) -> bytes:
    """Return the shared library for `source`, from the cache if it is there."""
    command = host_compiler()
    key = hashlib.sha256(_fingerprint(*command) + repr((flags, source)).encode()).hexdigest()
    if cached := store.read_derived("host", key):
        return cached
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        output = Path(folder, "library.so")
        done = subprocess.run(
            [*command, *_COMMON_FLAGS, *flags, "-I", _MACHINE_FOLDER, "-xc++", "-", "-o", output],
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            errors = "\n".join(line for line in done.stderr.splitlines() if "error" in line)
            raise CannotRun(
                f"{command[0]} could not build the code for the CPU device:\n{errors[:2000]}",
                hint="use --device cuda",
            )
        library = output.read_bytes()
    store.write_derived("host", key, library)
    return library


def _load(library: bytes, mode: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="kbuild-") as folder:
        # The loader takes two files with one path for the same library, so name it by its content.
        path = Path(folder, f"{hashlib.sha256(library).hexdigest()}.so")
        path.write_bytes(library)
        try:
            return ctypes.CDLL(str(path), mode)
        except OSError as error:
            raise CannotRun(
                f"cannot load the code for the CPU device: {error}",
                hint="set TMPDIR to a folder that allows running programs",
            ) from None
