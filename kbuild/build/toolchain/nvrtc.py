"""NVRTC, which needs no host compiler, driver or GPU."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path
from typing import Any

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.base import Compiler, ToolResult, common_options
from kbuild.build.toolchain.flags import Flags
from kbuild.build.toolchain.locate import (
    INSTALL_HINT,
    CompilerInfo,
    CompilerMemo,
    cuda_roots,
    find_program,
    tool_output,
    version_in,
)
from kbuild.build.toolchain.source_tree import MAIN, SourceTree
from kbuild.hardware.target import Arch

_LIBRARY = "libnvrtc.so.13"


class Nvrtc(Compiler):
    name = "nvrtc"

    @classmethod
    def find(cls, memo: CompilerMemo) -> Compiler:
        roots = cuda_roots()
        places = [root / lib / _LIBRARY for root in roots for lib in ("lib64", "lib")]
        library = next((place for place in places if place.exists()), None) or _search_system()
        # Another package may have installed NVRTC alone, so the rest may be elsewhere.
        roots.insert(0, library.parent.parent)
        programs = (root / "bin/ptxas" for root in roots)
        ptxas = next(filter(Path.exists, programs), None) or find_program("ptxas")
        headers = (root / "include" for root in roots)
        include = next((folder for folder in headers if (folder / "crt").is_dir()), None)
        if ptxas is None or include is None:
            missing = "ptxas was" if ptxas is None else "the CUDA headers were"
            raise CannotRun(f"{missing} not found", hint=INSTALL_HINT)

        def query() -> tuple[CompilerInfo, list[Path]]:
            from kbuild.base.worker import Worker  # not needed once the answer is remembered

            with closing(Worker()) as worker:
                version, arches = worker.call(_describe, library)
            versions = {"nvrtc": version, "ptxas": version_in(tool_output([ptxas, "--version"]))}
            return {"versions": versions, "arches": arches}, [library, ptxas]

        info = memo.recall(["nvrtc", library, ptxas], query)
        folders = tuple(folder for folder in (include, include / "cccl") if folder.is_dir())
        return cls(library, ptxas, info["versions"], tuple(info["arches"]), folders)

    def to_ptx(self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags) -> ToolResult:
        options = [f"-arch=compute_{arch.number}{arch.suffix}", *common_options(tree, flags)]
        for index, system in enumerate(self.system_folders):
            if not (folder / f"system{index}").exists():
                (folder / f"system{index}").symlink_to(system)
            options.append(f"-Isystem{index}")
        # NVRTC's own cache would answer without regard to kbuild's key.
        options.append("--no-cache")
        # As in nvcc: generic lambdas in device code, and 128-bit integers.
        options += ["--device-as-default-execution-space", "--device-int128"]
        log, ptx = _compile(self.path, (folder / MAIN).read_bytes(), options)
        return ToolResult(("nvrtc", *options, MAIN), log, ptx)


def _search_system() -> Path:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return Path(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except RuntimeError:
        raise CannotRun(f"NVRTC ({_LIBRARY}) was not found", hint=INSTALL_HINT) from None


def _api(library: Path) -> Any:
    """Load NVRTC from `library`, and return its Python bindings."""
    import ctypes

    try:
        for builtins in library.parent.glob("libnvrtc-builtins.so.13*"):
            ctypes.CDLL(str(builtins))  # NVRTC opens it by name, and does not look beside itself
        ctypes.CDLL(str(library))  # cuda-bindings takes the copy that is already loaded
        from cuda.bindings import nvrtc
    except (OSError, ImportError) as error:
        raise CannotRun(f"cannot load NVRTC: {error}", hint=INSTALL_HINT) from None
    return nvrtc


def _compile(library: Path, source: bytes, options: list[str]) -> tuple[str, bytes | None]:
    nvrtc = _api(library)
    _, program = nvrtc.nvrtcCreateProgram(source, MAIN.encode(), 0, [], [])

    def fetch(size: Any, get: Any) -> bytes:
        buffer = b" " * size(program)[1]
        get(program, buffer)
        return bytes(buffer).rstrip(b"\0")

    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), list(map(os.fsencode, options))
        )
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(
            "utf-8", "replace"
        )
        if int(status):
            return log or status.name, None
        return log, fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _describe(library: Path) -> tuple[str, list[int]]:
    """Return NVRTC's version, and the architectures that it supports."""
    log, ptx = _compile(library, b"", ["--no-cache"])
    if ptx is None:
        raise CannotRun(f"{library} cannot compile an empty file: {log}", hint=INSTALL_HINT)
    return version_in(ptx.decode()), list(_api(library).nvrtcGetSupportedArchs()[1])
