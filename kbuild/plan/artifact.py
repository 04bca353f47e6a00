"""The output of a compile: PTX, a cubin, and each kernel's signature and resources."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from kbuild.base.record import record
from kbuild.runtime.dtypes import DTYPES, DType

if TYPE_CHECKING:
    from kbuild.runtime.work import KernelFunction, ParameterLayout

Place = tuple[tuple[str, int], ...]  # a file and line, then each call site that inlined it
RESOURCES = ("registers", "spill_bytes", "stack_bytes", "shared_bytes")


@record
class Parameter:
    is_pointer: bool
    element: str  # a dtype's name; or "char", "void", "pointer" or "struct"
    size: int  # of the parameter itself
    alignment: int  # of what a pointer points to
    declared: str = ""  # its text in the source, where that could be found

    @property
    def dtype(self) -> DType | None:
        """The type of the value, or of the elements pointed to."""
        dtype = DTYPES.get("i8" if self.element == "char" else self.element)
        return dtype if dtype and (self.is_pointer or dtype.size == self.size) else None

    @property
    def can_be_tensor_map(self) -> bool:
        return self.element == "struct" and self.size == 128  # sizeof(CUtensorMap)

    def __str__(self) -> str:
        spelled = self.dtype.ctype if self.dtype and self.element != "char" else self.element
        if self.is_pointer:
            spelled += "*"
        if self.declared and (not self.dtype or spelled.rstrip("*") in self.declared):
            return f"`{self.declared}`"
        return f"`{self.declared}` ({spelled})" if self.declared else f"`{spelled}`"


@record
class CompiledKernel:
    name: str
    symbol: str
    parameters: tuple[Parameter, ...]
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    max_threads: int  # from __launch_bounds__; 0 if it has none
    cluster: tuple[int, ...]  # from __cluster_dims__; empty if it has none
    barriers: int = 0

    def function(self, parameters: tuple[ParameterLayout, ...] = ()) -> KernelFunction:
        """Return what a launch needs to know of this kernel."""
        from kbuild.runtime.work import KernelFunction  # a cached `compile` does without it

        cluster = (self.cluster[0], self.cluster[1], self.cluster[2]) if self.cluster else None
        return KernelFunction(
            self.name,
            self.symbol,
            self.registers,
            self.shared_bytes,
            self.barriers,
            cluster,
            parameters,
        )


@record
class MemberLayout:
    """The type and offset that the compiler gives a variable, or a member of a struct."""

    owner: str
    member: str  # empty for the variable itself
    type: Parameter
    offset: int
    symbol: str  # the variable's mangled name


@record
class Artifact:
    source: bytes
    ptx_bytes: bytes
    cubin: bytes
    cubin_digest: str  # its SHA-256
    kernels: tuple[CompiledKernel, ...]  # in the order of the configuration's kernels
    commands: tuple[tuple[str, ...], ...]
    log: str  # the compilers' warnings
    layouts: tuple[MemberLayout, ...] = ()

    @cached_property
    def ptx(self) -> str:
        return self.ptx_bytes.decode()

    def layout(self, owner: str, member: str = "") -> MemberLayout:
        return next(each for each in self.layouts if (each.owner, each.member) == (owner, member))
