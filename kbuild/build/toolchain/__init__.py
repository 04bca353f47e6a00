"""Three compilers behind one interface, and everything that turns a source into a cubin."""

from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.memo import CompilerMemo


def find_compiler(name: str, memo: CompilerMemo, major: int | None = None) -> Compiler:
    """Find "nvrtc", "nvcc" or "pycuda". Only the one that is asked for is imported."""
    if name == "nvrtc":
        from kbuild.build.toolchain.nvrtc import Nvrtc

        return Nvrtc.find(memo, major)
    if name == "nvcc":
        from kbuild.build.toolchain.nvcc import Nvcc

        return Nvcc.find(memo, major)
    assert name == "pycuda"
    from kbuild.build.toolchain.pycuda import PyCuda

    return PyCuda.find(memo, major)
