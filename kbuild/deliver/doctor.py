"""What this machine has for kbuild, what it lacks, and how to get that."""

from __future__ import annotations

import importlib.metadata
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.build.cache.store import Cache
from kbuild.build.toolchain import find_compiler
from kbuild.build.toolchain.locate import DEFAULT_MAJOR, find_toolkits, install_hint
from kbuild.build.toolchain.pycuda import PYCUDA_HINT
from kbuild.build.toolchain.sass import find_disassembler
from kbuild.device.emulator.host_libraries import host_compiler
from kbuild.device.worker import DeviceWorker
from kbuild.hardware.detect import gpu_present
from kbuild.recipe.model import CUDA_MAJORS
from kbuild.runtime import driver
from kbuild.runtime.driver_version import dotted, first_driver
from kbuild.runtime.errors import DeviceError

_PYCUDA = "pycuda>=2025.1.2"
_PROFILER_HEADER = "nvidia-cuda-profiler-api==13.0.*"


@dataclass(frozen=True)
class Prerequisite:
    name: str
    needed_for: str
    found: str = ""
    problem: str = ""
    fix: str = ""
    essential: bool = False


def examine(cache: Cache, major: int | None) -> list[Prerequisite]:
    """`major` is the version of CUDA that the project asks for, if any."""

    def compiler(name: str) -> str:
        found = find_compiler(name, cache.memo, major)
        return f"{found.versions[name].partition(';')[0]} at {found.path}"

    def python() -> str:
        return f"{platform.python_version()} at {sys.executable}"

    def writable() -> str:
        with cache.staging():
            return str(cache.root)

    has_gpu = gpu_present()
    on_gpu = "running on a GPU"
    return [
        _check("python", "everything", python, essential=True),
        _check("cache", "compiling", writable, essential=True),
        _check("nvrtc", "compiling templates", lambda: compiler("nvrtc"), essential=True),
        _check("nvcc", "compiling plain .cu files", lambda: compiler("nvcc")),
        _check("nvdisasm", "`inspect`", lambda: str(find_disassembler())),
        _check("c++", "running on the CPU device", _host_compiler, essential=not has_gpu),
        _check("driver", on_gpu, lambda: _driver(major or DEFAULT_MAJOR), essential=has_gpu),
        _check("pycuda", on_gpu, lambda: _package("pycuda", PYCUDA_HINT), essential=has_gpu),
        _check("gpu", on_gpu, _gpu, essential=has_gpu),
        _check("torch", "torch peers in `bench`", lambda: _package("torch", "pip install torch")),
    ]


def _check(
    name: str, needed_for: str, find: Callable[[], str], essential: bool = False
) -> Prerequisite:
    """`find` describes what it has found, or raises an error that says what is missing."""
    try:
        return Prerequisite(name, needed_for, found=find(), essential=essential)
    except KbuildError as error:
        fix = "" if "see `kbuild doctor`" in error.hint else error.hint
        return Prerequisite(name, needed_for, problem=error.message, fix=fix, essential=essential)


def _host_compiler() -> str:
    return " ".join(host_compiler())


def _package(name: str, fix: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise CannotRun("not installed", hint=fix) from None


def _driver(major: int) -> str:
    needed = 1000 * major
    fix = f"install NVIDIA's driver, {first_driver(needed)} or later"
    try:
        version = driver.version()
    except DeviceError as error:
        raise CannotRun(str(error), hint=f"{fix}; in a container, pass the GPU through") from None
    supports = f"supports CUDA {dotted(version)}"
    if version < needed:
        if version // 1000 in CUDA_MAJORS:
            fix += f", or set cuda = {version // 1000} in kbuild.toml"
        raise CannotRun(f"it {supports}, and kbuild builds with CUDA {major}", hint=fix)
    return supports


def _gpu() -> str:
    with closing(DeviceWorker.first("cuda")) as worker:
        target = worker.info().target
    assert target
    return f"{target.name}, {target.arch}, {target.sms} SMs"


def install_pycuda(major: int | None) -> None:
    """Build pycuda with no toolkit: against the wheels' headers, and without cuRAND."""
    if not shutil.which("g++"):
        raise CannotRun("building pycuda needs g++", hint="install it, as with `apt install g++`")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotRun(
            "building pycuda needs Python's headers",
            hint="install them, as with `apt install python3-dev`",
        )
    major = major or DEFAULT_MAJOR
    include = next((toolkit.include for toolkit in find_toolkits(major) if toolkit.include), None)
    if include is None:
        message = f"building pycuda needs the headers of CUDA {major}, which were not found"
        raise CannotRun(message, hint=install_hint(major))
    with tempfile.TemporaryDirectory(prefix="kbuild-") as name:
        work = Path(name)
        pip = [sys.executable, "-m", "pip", "--quiet"]
        _step([*pip, "install", "--no-deps", "--target", work / "headers", _PROFILER_HEADER])
        _step([*pip, "download", "--no-deps", "--no-binary", "pycuda", "--dest", work, _PYCUDA])
        with tarfile.open(next(work.glob("pycuda-*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work / "source")
        # Linking needs only the driver's name. The real one is bound when pycuda is imported.
        stub = work / "libcuda.so"
        _step(["g++", "-shared", "-Wl,-soname,libcuda.so.1", "-xc++", "/dev/null", "-o", stub])
        settings = {
            "CUDA_ROOT": str(include[0].parent),
            "CUDA_INC_DIR": [*map(str, include), str(work / "headers/nvidia/cu13/include")],
            "CUDA_ENABLE_CURAND": False,
            "CUDADRV_LIB_DIR": [str(work)],
            "CXXFLAGS": ["-O1", "-g0"],
            "LDFLAGS": ["-Wl,--no-as-needed", f"-L{work}", "-lcuda"],
        }
        source = next((work / "source").iterdir())
        (source / "siteconf.py").write_text(
            "".join(f"{key} = {value!r}\n" for key, value in settings.items())
        )
        _step([*pip, "install", source])


def _step(command: list[str | Path]) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise CannotRun(f"this step of building pycuda failed: {' '.join(map(str, command))}")
