"""nvcc, from a toolkit or from NVIDIA's wheel."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.base import Compiler, ToolResult, common_options, run_tool
from kbuild.build.toolchain.flags import FOLDER_VARIABLES, PROFILE_VARIABLES, Flags
from kbuild.build.toolchain.locate import DEFAULT_MAJOR, find_program, find_programs, install_hint
from kbuild.build.toolchain.memo import CompilerInfo, CompilerMemo
from kbuild.build.toolchain.source_tree import MAIN, SourceTree
from kbuild.build.toolchain.tools import release_in, tool_output, version_in
from kbuild.hardware.target import Arch


class Nvcc(Compiler):
    name = "nvcc"
    flag_variables: ClassVar[tuple[str, ...]] = (
        "NVCC_PREPEND_FLAGS",
        "NVCC_APPEND_FLAGS",
        "PTXAS_FLAGS",
        *FOLDER_VARIABLES,
    )
    implicit_headers = ("cuda_runtime.h",)

    @classmethod
    def find(cls, memo: CompilerMemo, major: int | None) -> Compiler:
        nvcc = _find_version(memo, major) if major else find_program("nvcc")
        if nvcc is None:
            raise CannotRun("nvcc was not found", hint=install_hint())
        wanted = os.environ.get("NVCC_CCBIN") or "gcc"
        host = shutil.which(os.path.join(wanted, "gcc") if os.path.isdir(wanted) else wanted)
        if host is None:
            hint = "install g++, or use --compiler nvrtc, which needs none"
            raise CannotRun(
                f"nvcc needs the host compiler `{wanted}`, which was not found", hint=hint
            )
        info = memo.recall(
            ["nvcc", nvcc, host, *_wrapper_settings(nvcc)], lambda: _describe(nvcc, Path(host))
        )
        folders = tuple(map(Path, info["folders"]))
        return cls(nvcc, Path(info["ptxas"]), info["versions"], tuple(info["arches"]), folders)

    def to_ptx(self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags) -> ToolResult:
        options = ["-ptx", *self.options(tree, arch, flags), MAIN, "-o", "front.ptx"]
        program = launchable(self.path, folder)
        return without_banner(run_tool(program, options, folder, "front.ptx", clean_environment()))

    def preprocess(
        self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags, more: Sequence[str] = ()
    ) -> ToolResult:
        """Return the text that the device's compiler would read."""
        options = ["-E", *self.options(tree, arch, flags), *more, MAIN, "-o", "front.ii"]
        program = launchable(self.path, folder)
        return run_tool(program, options, folder, "front.ii", clean_environment())

    def options(self, tree: SourceTree, arch: Arch, flags: Flags) -> list[str]:
        # nvcc has ptxas check the PTX, and drops it on an error. Asking ptxas for its version
        # skips that, so that the error comes when the PTX is assembled, and can be located.
        arch_option = f"-arch=compute_{arch.number}{arch.suffix}"
        # Beside torch, the runtime's headers are torch's, and may be of an earlier minor version
        # than nvcc. They serve device code, but CCCL's headers would stop at the difference.
        any_minor_version = "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK"
        return [arch_option, "-Xptxas=--version", any_minor_version, *common_options(tree, flags)]


def without_banner(result: ToolResult) -> ToolResult:
    """Return `result` without the lines of `ptxas --version`."""
    return replace(result, log=re.sub(r"ptxas: NVIDIA.*\n(?:.*\n){0,3}?Build .*\n", "", result.log))


def clean_environment() -> dict[str, str]:
    """Return the environment without the variables that would give nvcc flags outside the key."""
    hidden = (*Nvcc.flag_variables, *PROFILE_VARIABLES)
    return {name: value for name, value in os.environ.items() if name not in hidden}


def launchable(nvcc: Path, folder: Path) -> Path:
    """Return a path to `nvcc` that is safe in the shell, through which it starts its own helpers.

    A toolkit whose path has a space or the like is reached through a link in `folder`.
    """
    real = nvcc.resolve()
    is_safe = re.fullmatch(r"[\w./+-]*", str(real), re.ASCII)
    if is_safe or not (real.parent / "nvcc.profile").exists():
        return nvcc
    if not (folder / "toolkit").exists():
        (folder / "toolkit").symlink_to(real.parent.parent)
    return Path("toolkit", real.parent.name, real.name)


def _find_version(memo: CompilerMemo, major: int) -> Path:
    for nvcc in find_programs("nvcc", major):
        if _release(memo, nvcc) // 1000 == major:
            return nvcc
    hint = (
        f"set CUDA_HOME to a CUDA {major} toolkit, since NVIDIA's wheels for it have no nvcc;"
        ' or use NVRTC, with --compiler nvrtc or compiler = "nvrtc" in the recipe'
    )
    if major == DEFAULT_MAJOR:
        hint = install_hint()
    raise CannotRun(f"nvcc of CUDA {major} was not found", hint=hint)


def _release(memo: CompilerMemo, nvcc: Path) -> int:
    def query() -> tuple[CompilerInfo, list[Path]]:
        return {"version": version_in(tool_output([nvcc, "--version"]))}, [nvcc]

    return release_in(memo.recall(["release", nvcc, *_wrapper_settings(nvcc)], query)["version"])


def _wrapper_settings(nvcc: Path) -> list[str]:
    """If `nvcc` is a script, return the variables that it reads: they may pick the real one."""
    with nvcc.open("rb") as file:
        script = file.read(65536) if file.read(2) == b"#!" else b""
    names = sorted(set(re.findall(r"\$\{?(\w+)", script.decode("utf-8", "replace"))))
    return [f"{name}={os.environ.get(name)}" for name in names]


def _describe(nvcc: Path, host: Path) -> tuple[CompilerInfo, list[Path]]:
    """Compile an empty file verbosely, to learn nvcc's helpers, include folders and versions."""
    import tempfile  # not needed once the answer is remembered

    with tempfile.TemporaryDirectory(prefix="kbuild-") as name:
        folder = Path(name)
        (folder / "empty.cu").touch()
        program = launchable(nvcc, folder)
        result = run_tool(
            program, ["-v", "-ptx", "empty.cu"], folder, "empty.ptx", clean_environment()
        )
        if result.output is None:
            said = "\n".join(line for line in result.log.splitlines() if not line.startswith("#"))
            raise CannotRun(f"{nvcc} cannot compile an empty file:\n{said}", hint="nvcc needs g++")
        settings = dict(re.findall(r"^#\$ (\w+)=(.*?)\s*$", result.log, re.MULTILINE))
        here = (folder / settings["_HERE_"]).resolve()
        cicc = (folder / settings.get("CICC_PATH", here) / "cicc").resolve()
        listed = settings.get("INCLUDES", "") + settings.get("SYSTEM_INCLUDES", "")
        folders = [
            (folder / path).resolve()
            for path in re.findall(r'"(?:-I)?([^"-][^"]*)"(?:\s|$|(?="))', listed)
            if path.strip()
        ]
    ptxas = here / "ptxas" if (here / "ptxas").exists() else find_program("ptxas") or here / "ptxas"
    search = tool_output(
        ["env", *(f"-u{name}" for name in FOLDER_VARIABLES), host, "-E", "-v", "-xc++", os.devnull]
    )
    folders += [Path(line).resolve() for line in re.findall(r"^ (/\S+)$", search, re.MULTILINE)]
    info = {
        "ptxas": str(ptxas),
        "folders": [str(path) for path in folders if path.is_dir()],
        "arches": [
            int(n) for n in re.findall(r"compute_(\d+)", tool_output([nvcc, "--list-gpu-arch"]))
        ],
        "versions": {
            "nvcc": version_in(tool_output([nvcc, "--version"])),
            "nvvm": version_in(result.output.decode("utf-8", "replace")),
            "ptxas": version_in(tool_output([ptxas, "--version"])),
            "host": tool_output([host, "--version"]).partition("\n")[0],
        },
    }
    return info, [nvcc, here / "nvcc", here / "nvcc.profile", cicc, ptxas, host]
