"""Three compilers behind one interface, and all that turns a source into a cubin."""

from kbuild.build.toolchain.base import Compiler
from kbuild.build.toolchain.locate import CompilerMemo
from kbuild.build.toolchain.nvcc import Nvcc
from kbuild.build.toolchain.nvrtc import Nvrtc
from kbuild.build.toolchain.pycuda import PyCuda


def find_compiler(name: str, memo: CompilerMemo) -> Compiler:
    kinds: dict[str, type[Compiler]] = {"nvrtc": Nvrtc, "nvcc": Nvcc, "pycuda": PyCuda}
    return kinds[name].find(memo)
