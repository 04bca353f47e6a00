"""Three compilers behind one interface, and all that turns a source into a cubin."""

from kbuild.toolchain.base import Compiler
from kbuild.toolchain.locate import Memo
from kbuild.toolchain.nvcc import Nvcc
from kbuild.toolchain.nvrtc import Nvrtc
from kbuild.toolchain.pycuda import PyCuda


def find_compiler(name: str, memo: Memo) -> Compiler:
    kinds: dict[str, type[Compiler]] = {"nvrtc": Nvrtc, "nvcc": Nvcc, "pycuda": PyCuda}
    return kinds[name].find(memo)
