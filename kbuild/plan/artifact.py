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
_TENSOR_MAP_BYTES = 128  # sizeof(CUtensorMap)
# Libraries' types that hold one number, or the two parts of a complex one, and the dtype of those.
LIBRARY_TYPES = {
    "c10::Half": "f16",
    "c10::BFloat16": "bf16",
    "c10::Float8_e4m3fn": "f8e4m3",
    "c10::Float8_e5m2": "f8e5m2",
    "cutlass::half_t": "f16",
    "cutlass::bfloat16_t": "bf16",
    "cutlass::tfloat32_t": "f32",
    "cutlass::float_e4m3_t": "f8e4m3",
    "cutlass::float_e5m2_t": "f8e5m2",
    "Eigen::half": "f16",
    "Eigen::bfloat16": "bf16",
    "__half_raw": "f16",
    "__nv_bfloat16_raw": "bf16",
    **{
        f"{library}::complex<{DTYPES[part].ctype}>": part
        for library in ("std", "cuda::std", "thrust", "c10", "cutlass")
        for part in ("f32", "f64")
    },
}
ADDRESS_TYPES = ("uintptr_t", "intptr_t", "CUdeviceptr")  # the integers that are meant for pointers


@record
class Parameter:
    is_pointer: bool
    # A dtype's name; "char", "void", "pointer" or "struct"; or a key of LIBRARY_TYPES.
    # A pointer whose target is known is that and a star, such as "f32*".
    element: str
    size: int  # of the parameter itself
    alignment: int  # of what a pointer points to
    declared: str = ""  # its text in the source, where that could be found

    @property
    def element_dtype(self) -> DType | None:
        """The type of each number in the value, or in what it points to."""
        name = "i8" if self.element == "char" else self.element
        return DTYPES.get(LIBRARY_TYPES.get(name, name))

    @property
    def dtype(self) -> DType | None:
        """The type of the value, or of the elements pointed to."""
        dtype = self.element_dtype
        return dtype if dtype and (self.is_pointer or dtype.size == self.size) else None

    @property
    def is_address(self) -> bool:
        """Whether it is declared as an integer that holds a pointer, such as a `uintptr_t`."""
        words = self.declared.replace("::", " ").split()
        return not self.is_pointer and any(each in words for each in ADDRESS_TYPES)

    @property
    def holds_pointers(self) -> bool:
        return self.element == "pointer" or self.element.endswith("*")

    @property
    def can_be_tensor_map(self) -> bool:
        """Whether it can be a CUtensorMap, or point to one."""
        if self.is_pointer:
            return self.element in ("struct", "void", "char", "u8")
        return self.element == "struct" and self.size == _TENSOR_MAP_BYTES

    def item(self, is_tensor_map: bool, struct_size: int) -> Parameter:
        """Return the type of one item, where this is an array or points to one.

        `struct_size` is 0 unless the items are the recipe's structs.
        """
        if is_tensor_map or struct_size:
            return Parameter(False, "struct", struct_size or _TENSOR_MAP_BYTES, 1)
        if self.holds_pointers:
            target = "void" if self.element == "pointer" else self.element[:-1]
            return Parameter(True, target, 8, 1)
        dtype = self.element_dtype
        assert dtype
        return Parameter(False, dtype.name, dtype.size, 1)

    def __str__(self) -> str:
        is_plain = self.dtype and self.element in DTYPES
        spelled = DTYPES[self.element].ctype if is_plain else self.element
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


def member_owner(owner: str, member: str) -> str:
    """Return the name of a member that holds a struct of its own, or points to one."""
    return f"{owner}/{member}"


@record
class MemberLayout:
    """The type and offset that the compiler gives a variable, or a member of a struct."""

    owner: str
    member: str  # empty for the variable itself
    type: Parameter
    offset: int
    symbol: str  # the variable's mangled name
    item_size: int = 0  # of the struct, if the owner points to structs or is an array of them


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

    def __hash__(self) -> int:
        """Every case looks its planner up by the artifact, which may have hundreds of layouts."""
        return hash(self.cubin_digest)

    @cached_property
    def ptx(self) -> str:
        return self.ptx_bytes.decode()

    @cached_property
    def _layouts_by_name(self) -> dict[tuple[str, str], MemberLayout]:
        return {(each.owner, each.member): each for each in self.layouts}

    def layout(self, owner: str, member: str = "") -> MemberLayout:
        return self._layouts_by_name[owner, member]

    def item_size(self, owner: str) -> int:
        """Return the size of each struct in an array or behind a pointer, and otherwise 0."""
        return max((each.item_size for each in self.layouts if each.owner == owner), default=0)
