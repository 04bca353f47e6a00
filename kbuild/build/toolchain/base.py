"""The compiler interface. A compiler makes PTX; ptxas assembles it in the same way for all."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from kbuild.base.errors import CannotRun
from kbuild.base.record import record
from kbuild.build.toolchain.flags import Flags
from kbuild.build.toolchain.memo import CompilerMemo
from kbuild.build.toolchain.source_tree import SourceTree
from kbuild.build.toolchain.tools import release_in, run_program
from kbuild.hardware.target import Arch


@record
class ToolResult:
    """The outcome of one command. Paths in `command` are relative to the build folder."""

    command: tuple[str, ...]
    log: str
    output: bytes | None  # the file that it wrote, or None if it failed


@record
class Compiler(ABC):
    name: ClassVar[str]
    flag_variables: ClassVar[tuple[str, ...]] = ()  # environment variables that add flags
    implicit_headers: ClassVar[tuple[str, ...]] = ()  # included in every source, unasked

    path: Path
    ptxas: Path
    versions: Mapping[str, str]  # of every tool that shapes the result
    arches: tuple[int, ...]
    system_folders: tuple[Path, ...]

    @property
    def cuda_version(self) -> int:
        """The release of the tool that writes the PTX, as a number such as 12080 for CUDA 12.8."""
        return release_in(self.versions.get("nvvm") or self.versions["nvrtc"])

    @classmethod
    @abstractmethod
    def find(cls, memo: CompilerMemo, major: int | None) -> Compiler:
        """Find the installed compiler, of this major version of CUDA if one is asked for.

        It is started only if `memo` does not know it.
        """

    @abstractmethod
    def to_ptx(self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags) -> ToolResult:
        """Compile `tree`, which is laid out in `folder`, the working folder."""

    def assemble(self, folder: Path, ptx: str, arch: Arch, flags: Flags) -> ToolResult:
        (folder / "kernel.ptx").write_text(ptx, "utf-8")
        options = ["-v", f"-arch={arch}", *flags.for_ptxas(), "kernel.ptx", "-o", "kernel.cubin"]
        return run_tool(self.ptxas, options, folder, "kernel.cubin")


def common_options(tree: SourceTree, flags: Flags) -> list[str]:
    """Return the options that nvcc and NVRTC spell alike."""
    folders = [f"-I{folder}" for folder in tree.include]
    return [*flags.for_front_end(), *folders]


def run_tool(
    program: Path,
    options: Sequence[str],
    folder: Path,
    output_file: str,
    environment: Mapping[str, str] | None = None,
) -> ToolResult:
    environment = {**(environment or os.environ), "TMPDIR": "."}
    code, log = run_program([program, *options], environment, folder)
    if code < 0 or "No space left on device" in log:
        reason = log.strip() or f"it was ended by signal {-code}"
        raise CannotRun(f"{program.name} could not finish: {reason}")
    output = None
    if code == 0 and (folder / output_file).is_file():
        output = (folder / output_file).read_bytes()
    return ToolResult((program.name, *options), log, output)
