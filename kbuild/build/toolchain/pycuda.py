"""pycuda's compiler: nvcc as `SourceModule` drives it, with pycuda's headers and flags."""

from __future__ import annotations

import importlib.util
import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import CannotRun
from kbuild.build.toolchain.base import Compiler, ToolResult
from kbuild.build.toolchain.flags import Flags
from kbuild.build.toolchain.memo import CompilerMemo
from kbuild.build.toolchain.nvcc import Nvcc, clean_environment, launchable, without_banner
from kbuild.build.toolchain.source_tree import MAIN, SourceTree
from kbuild.hardware.target import Arch

PYCUDA_HINT = "run `kbuild doctor --install-pycuda`"


class PyCuda(Nvcc):
    name = "pycuda"
    flag_variables = (*Nvcc.flag_variables, "PYCUDA_DEFAULT_NVCC_FLAGS")

    @classmethod
    def find(cls, memo: CompilerMemo, major: int | None) -> Compiler:
        spec = importlib.util.find_spec("pycuda")
        if spec is None or spec.origin is None:
            raise CannotRun(
                "pycuda is not installed", hint=f"{PYCUDA_HINT}, or use --compiler nvcc"
            )
        import pycuda  # unlike its submodules, this needs no driver

        nvcc = super().find(memo, major)
        return replace(
            nvcc,
            versions={**nvcc.versions, "pycuda": pycuda.VERSION_TEXT},
            system_folders=(Path(spec.origin).parent / "cuda", *nvcc.system_folders),
        )

    def to_ptx(self, folder: Path, tree: SourceTree, arch: Arch, flags: Flags) -> ToolResult:
        try:
            from pycuda.compiler import compile_plain
            from pycuda.driver import CompileError
        except ImportError as error:
            hint = "it needs the NVIDIA driver even to compile; --compiler nvcc does not"
            raise CannotRun(f"pycuda cannot be imported: {error}", hint=hint) from None

        # pycuda works in a temporary folder of its own, which is made one level below ours.
        if not (folder / "pycuda").exists():
            (folder / "pycuda").symlink_to(self.system_folders[0])
        above = replace(tree, include=tuple(f"../{name}" for name in (*tree.include, "pycuda")))
        options = self.options(above, arch, flags)
        nvcc = os.path.join("..", launchable(self.path, folder))
        environment = clean_environment()
        os.environ.clear()  # this is a compile worker, and pycuda takes no environment
        os.environ.update(environment, TMPDIR=".", LC_ALL="C")
        previous, tempfile.tempdir = tempfile.tempdir, str(folder)
        command = ("nvcc", "--ptx", *options, "kernel.cu")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                ptx = compile_plain(f'#include "../{MAIN}"\n', options, False, nvcc, False, "ptx")
        except CompileError as error:
            return ToolResult(command, f"{error.stdout or ''}{error.stderr or ''}", None)
        finally:
            tempfile.tempdir = previous
            os.environ.clear()
            os.environ.update(environment)
        log = "".join(str(warning.message).partition(":\n")[2] for warning in caught)
        return without_banner(ToolResult(command, log, ptx))
