"""Headers from installed wheels, and what is known about the libraries that host code uses."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kbuild.base.errors import CannotRun
from kbuild.base.record import record
from kbuild.recipe.model import Word

if TYPE_CHECKING:
    from importlib.metadata import Distribution


@record
class Library:
    name: str
    wheel: str  # It is empty if no wheel has the headers.
    headers: tuple[str, ...]  # how the names of its headers start
    macros: tuple[str, ...]  # and how those of its macros do
    # Where its wheels put the headers, from site-packages. Only a library for device code has any.
    folders: tuple[str, ...] = ()


TORCH = Library(
    "torch",
    "torch",
    ("torch/", "ATen/", "c10/", "THC/", "TH/", "caffe2/"),
    ("TORCH_", "AT_", "ATEN_", "C10_", "THC"),
    ("torch/include",),
)
_CUTLASS_FOLDERS = ("cutlass_library/source/include", "cutlass_library/source/tools/util/include")
_CURAND_FOLDERS = ("nvidia/cu13/include", "nvidia/curand/include")
_CUFFT_FOLDERS = ("nvidia/cu13/include", "nvidia/cufft/include")
LIBRARIES = (
    TORCH,
    Library("cutlass", "nvidia-cutlass", ("cutlass/", "cute/"), ("CUT",), _CUTLASS_FOLDERS),
    Library("curand", "nvidia-curand", ("curand",), ("CURAND",), _CURAND_FOLDERS),
    Library("cupy", "cupy-cuda13x", ("cupy/",), ("CUPY",), ("cupy/_core/include",)),
    Library("cublas", "nvidia-cublas", ("cublas",), ("CUBLAS",)),
    Library("cudnn", "nvidia-cudnn-cu13", ("cudnn",), ("CUDNN",)),
    Library("cufft", "nvidia-cufft", ("cufft",), ("CUFFT",), _CUFFT_FOLDERS),
    Library("cusolver", "nvidia-cusolver", ("cusolver",), ("CUSOLVER",)),
    Library("cusparse", "nvidia-cusparse", ("cusparse",), ("CUSPARSE",)),
    Library("nccl", "nvidia-nccl-cu13", ("nccl",), ("NCCL",)),
    Library("nvtx", "nvidia-nvtx", ("nvtx3/", "nvToolsExt"), ("NVTX",)),
    Library("profiler", "nvidia-cuda-profiler-api", ("cuda_profiler_api.h",), ()),
    Library("pybind11", "pybind11", ("pybind11/",), ("PYBIND11", "PY_")),
    Library("python", "", ("Python.h", "numpy/", "nanobind/"), ("PY_", "NPY_", "NB_")),
    Library("mpi", "", ("mpi.h",), ("MPI", "OMPI")),
    Library("gl", "", ("GL/", "GLFW/", "EGL/", "GLES", "glad/"), ("GL", "EGL")),
    Library("opencv", "", ("opencv2/",), ("CV_",)),
)

# Most of torch's headers lead to its Tensor, which takes a minute to compile and is only for the
# host. In place of such a header, a source gets these, which have what device code can use.
_TORCH_FOR_DEVICES = (
    "c10/macros/Macros.h",
    "c10/util/Half.h",
    "c10/util/BFloat16.h",
    "c10/util/Float8_e4m3fn.h",
    "c10/util/Float8_e5m2.h",
    "c10/util/complex.h",
    "ATen/core/TensorAccessor.h",
)
_TORCH_HOST_CORE = ("c10/core/TensorImpl.h", "ATen/core/TensorBody.h", "Python.h", "cublas_v2.h")
# A known library's header includes these, so a source may rely on them without naming them.
_STANDARD_HEADERS = (
    *("algorithm", "cassert", "cfloat", "climits", "cmath", "cstdint", "cstdio", "limits"),
    *("type_traits", "cuda.h", "cuda_fp16.h", "cuda_bf16.h"),
)


def library_of(header: str) -> Library | None:
    return next((library for library in LIBRARIES if header.startswith(library.headers)), None)


def stand_in_includes(header: str) -> tuple[str, ...]:
    """Return the headers that a source gets in place of one that is missing or withheld."""
    library = library_of(header)
    if library is TORCH:
        return *_STANDARD_HEADERS, *_TORCH_FOR_DEVICES
    return _STANDARD_HEADERS if library else ()


def is_torch_host_core(header: str) -> bool:
    return header in _TORCH_HOST_CORE


def _installed(library: Library) -> list[str]:
    found = (os.path.join(site, folder) for site in sys.path if site for folder in library.folders)
    return [folder for folder in found if os.path.isdir(folder)]


def _include_folders(wheel: Distribution) -> list[str]:
    """Return the folders named `include` in an installed wheel."""
    folders = {
        os.path.normpath(
            Path(file.locate()).parents[len(file.parts) - file.parts.index("include") - 2]
        )
        for file in wheel.files or ()
        if "include" in file.parts[:-1]
    }
    return sorted(folders)


class Libraries:
    """Finds a header in the wheels that a recipe names, and else in that of its own library."""

    def __init__(self, named: Sequence[Word]) -> None:
        self._named = [folder for word in named for folder in self._folders(word)]
        self.find = cache(self._find)

    def _folders(self, word: Word) -> list[str]:
        from importlib import metadata  # It is slow to import, and most recipes name no library.

        known = next((each for each in LIBRARIES if each.name == word.text and each.wheel), None)
        wheel = known.wheel if known else word.text
        try:
            distribution = metadata.distribution(wheel)
        except (metadata.PackageNotFoundError, ValueError):
            hint = f"run `pip install {wheel}`"
            message = f"the library `{word.text}` is not installed"
            raise CannotRun(message, word.where, hint) from None
        if known and known.folders:
            return _installed(known)
        folders = _include_folders(distribution)
        if not folders:
            hint = "name the folder of its headers in `include` instead"
            raise CannotRun(f"the wheel `{wheel}` has no `include` folder", word.where, hint)
        return folders

    def _find(self, header: str) -> str | None:
        library = library_of(header)
        paths = (
            os.path.join(f, header)
            for f in (*self._named, *(_installed(library) if library else ()))
        )
        return next(filter(os.path.isfile, paths), None)


def missing_header_hint(headers: Sequence[str]) -> str:
    """Say where to get the headers that a failed compile went without."""
    lines = ["these headers were not found, and the kernel may need one of them:"]
    by_library: dict[Library | None, list[str]] = {}
    for header in headers:
        by_library.setdefault(library_of(header), []).append(header)
    for library, own in by_library.items():
        if library is None or not library.wheel:
            remedy = "add its folder to `include`"
        elif library is TORCH and _installed(library):
            remedy = "kbuild gives device code only the headers of torch that need no Tensor"
        elif library.folders:
            remedy = f"run `pip install {library.wheel}`"
        else:
            remedy = f'run `pip install {library.wheel}`, and add libraries = ["{library.name}"]'
        lines.append(f"{', '.join(own)}: {remedy}")
    return "\n  ".join(lines)
