"""Find CUDA installations and their programs."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild.base.record import record

DEFAULT_MAJOR = 13  # the version of CUDA whose wheels kbuild depends on
_CUDA_12_WHEELS = ("cuda_nvrtc", "cuda_runtime", "cuda_nvcc", "cuda_cccl")


def install_hint(major: int = DEFAULT_MAJOR) -> str:
    if major == DEFAULT_MAJOR:
        return "reinstall kbuild with its dependencies, which include NVIDIA's compiler wheels"
    return f"install kbuild's `cuda{major}` extra, or set CUDA_HOME to a CUDA {major} toolkit"


def cuda_roots(major: int = DEFAULT_MAJOR) -> list[Path]:
    """Return the folders that may hold bin/, include/ and lib/: toolkits, then NVIDIA's wheels.

    They are the places to look for `major`, and may hold any version.
    """
    roots = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    roots += _wheel_folders(major)
    roots += [Path("/usr/local/cuda"), Path(f"/usr/local/cuda-{major}"), Path(sys.prefix)]
    return [Path(os.path.abspath(root)) for root in roots if os.path.isdir(root)]


def _wheel_folders(major: int) -> list[Path]:
    """CUDA 13's wheels share one folder, and each of CUDA 12's has its own."""
    names = _CUDA_12_WHEELS if major == 12 else (f"cu{major}",)
    folders = (os.path.join(entry, "nvidia", name) for entry in sys.path for name in names)
    return [Path(os.path.abspath(folder)) for folder in folders if os.path.isdir(folder)]


@record
class Toolkit:
    """What one installation of CUDA has of the things that NVRTC needs."""

    nvrtc: Path | None
    ptxas: Path | None
    include: tuple[Path, ...]  # empty unless the headers are complete


def find_toolkits(major: int) -> list[Toolkit]:
    """Return the installations of this major version, in the order of `cuda_roots`."""
    toolkits, wheels = [], _wheel_folders(major)
    for root in cuda_roots(major):
        folders = [root]
        if root in wheels:  # Torch's wheels and kbuild's may be in different site-packages.
            folders = wheels
        elif not (root / "include/crt").is_dir():
            folders += sorted(root.glob("targets/*"))  # as conda-forge lays it out
        nvrtc = _library(folders, f"libnvrtc.so.{major}")
        if nvrtc or _library(folders, f"libcudart.so.{major}"):
            toolkits.append(Toolkit(nvrtc, _first(folders, "bin/ptxas"), _headers(folders)))
    return toolkits


def _first(folders: Sequence[Path], name: str) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).exists()), None)


def _library(folders: Sequence[Path], name: str) -> Path | None:
    return _first(folders, f"lib64/{name}") or _first(folders, f"lib/{name}")


def _headers(folders: Sequence[Path]) -> tuple[Path, ...]:
    """Return the folders of the runtime's, the compiler's and CCCL's headers, which may be one."""
    runtime, compiler = _first(folders, "include/cuda.h"), _first(folders, "include/crt")
    if runtime is None or compiler is None:
        return ()
    found = [runtime.parent, compiler.parent]
    if cccl := _first(folders, "include/cccl"):
        found.append(cccl)
    elif library := _first(folders, "include/cuda"):  # CCCL has no folder of its own in CUDA 12
        found.append(library.parent)
    return tuple(dict.fromkeys(found))


def find_programs(name: str, major: int = DEFAULT_MAJOR) -> Iterator[Path]:
    """Yield each copy of a program: under CUDA_HOME, then on PATH, then wherever else CUDA is."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [os.path.join(home, "bin")] if home else []
    folders += [*os.get_exec_path(), *(str(root / "bin") for root in cuda_roots(major))]
    for folder in folders:
        if found := shutil.which(os.path.join(folder, name)):
            yield Path(os.path.abspath(found))


def find_program(name: str) -> Path | None:
    return next(find_programs(name), None)
