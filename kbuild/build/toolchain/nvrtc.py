"""NVRTC, which needs no host compiler, driver or GPU."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.base import Compiler, ToolResult, common_options
from kbuild.build.toolchain.flags import Flags
from kbuild.build.toolchain.locate import DEFAULT_MAJOR, find_toolkits, install_hint
from kbuild.build.toolchain.memo import CompilerInfo, CompilerMemo
from kbuild.build.toolchain.source_tree import MAIN, SourceTree
from kbuild.build.toolchain.tools import release_in, tool_output, version_in
from kbuild.hardware.target import Arch


class Nvrtc(Compiler):
    name = "nvrtc"

    @classmethod
    def find(cls, memo: CompilerMemo, major: int | None) -> Compiler:
        major = major or DEFAULT_MAJOR
        library, ptxas, folders = _find_parts(major)
        info = memo.recall(["nvrtc", library, ptxas], lambda: _describe(library, ptxas))
        versions = info["versions"]
        if release_in(versions["ptxas"]) < release_in(versions["nvrtc"]):
            raise CannotRun(
                f"{ptxas} ({versions['ptxas'].partition(';')[0]}) is too old for the PTX of"
                f" {library} ({versions['nvrtc'].partition(';')[0]})",
                hint=install_hint(major),
            )
        return cls(library, ptxas, versions, tuple(info["arches"]), folders)

    def to_ptx(self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags) -> ToolResult:
        from kbuild.build.toolchain.nvrtc_library import cache_options, compile_to_ptx

        options = [f"-arch=compute_{arch.number}{arch.suffix}", *common_options(tree, flags)]
        for index, system in enumerate(self.system_folders):
            if not (folder / f"system{index}").exists():
                (folder / f"system{index}").symlink_to(system)
            options.append(f"-Isystem{index}")
        options += cache_options(self.cuda_version)
        # As in nvcc: generic lambdas in device code, and 128-bit integers.
        options += ["--device-as-default-execution-space", "--device-int128"]
        log, ptx = compile_to_ptx(self.path, (folder / MAIN).read_bytes(), options)
        return ToolResult(("nvrtc", *options, MAIN), log, ptx)


def _find_parts(major: int) -> tuple[Path, Path, tuple[Path, ...]]:
    """Return NVRTC, ptxas and the folders of headers, all of this major version of CUDA.

    Another package may have installed NVRTC alone, so the rest may come from another toolkit.
    """
    toolkits = find_toolkits(major)
    toolkits.sort(key=lambda toolkit: toolkit.nvrtc is None)
    library = toolkits[0].nvrtc if toolkits else None
    if library is None:
        raise CannotRun(f"NVRTC of CUDA {major} was not found", hint=install_hint(major))
    ptxas = next((toolkit.ptxas for toolkit in toolkits if toolkit.ptxas), None)
    if ptxas is None:
        raise CannotRun(f"ptxas of CUDA {major} was not found", hint=install_hint(major))
    folders = next((toolkit.include for toolkit in toolkits if toolkit.include), None)
    if folders is None:
        raise CannotRun(f"the headers of CUDA {major} were not found", hint=install_hint(major))
    return library, ptxas, folders


def _describe(library: Path, ptxas: Path) -> tuple[CompilerInfo, list[Path]]:
    # Neither of these is needed once the answer is remembered.
    from kbuild.base.worker import Worker
    from kbuild.build.toolchain.nvrtc_library import describe

    with closing(Worker()) as worker:
        version, arches = worker.call(describe, library)
    versions = {"nvrtc": version, "ptxas": version_in(tool_output([ptxas, "--version"]))}
    return {"versions": versions, "arches": arches}, [library, ptxas]
