"""The values of host code other than numbers: tensors, pointers, structs and types."""

from __future__ import annotations

from dataclasses import dataclass, field

from tree_sitter import Node

from kbuild.build.toolchain.cpp import CppVariable
from kbuild.deliver.adopt.terms import TERMS, Symbol, Term, apply, product, value_of


@dataclass(eq=False)
class Tensor:
    """A tensor, or any other memory that a pointer may point to."""

    name: str
    shape: list[Term] | None = None  # if the host allocates it
    like: Tensor | None = None  # another whose shape it has
    filling: str = ""  # "zeros", "empty", or nothing if the caller fills it
    initial: float | None = None  # if the host fills it with another constant than 0
    nbytes: Term | None = None  # if `cudaMalloc` allocates it
    is_divided: bool = False  # whether the host takes pointers to parts of it, as of a workspace
    axes: dict[int, Term] = field(default_factory=dict)  # the sizes that the host has asked for
    strides: dict[int, Symbol] = field(default_factory=dict)
    count: Symbol | None = None

    def size(self, axis: int) -> Term:
        if self.like:
            return self.like.size(axis)
        if self.shape and -len(self.shape) <= axis < len(self.shape):
            return self.shape[axis]
        label = f"size{axis}" if axis >= 0 else "cols" if axis == -1 else "rows"
        return self.axes.setdefault(axis, Symbol(f"{self.name}_{label}"))

    def numel(self) -> Term:
        if self.like:
            return self.like.numel()
        if self.shape is not None:
            return product(self.shape)
        self.count = self.count or Symbol(f"{self.name}_numel")
        return self.count

    def stride(self, axis: int) -> Term:
        if self.like:
            return self.like.stride(axis)
        if self.shape:
            return product(self.shape[axis % len(self.shape) + 1 :])
        if axis == -1:
            return 1
        return self.strides.setdefault(
            axis, Symbol(f"{self.name}_stride{abs(axis)}", is_stride=True)
        )

    def share_shape(self, other: Tensor) -> None:
        """Give two tensors one shape, unless the host has already asked for the sizes of both."""
        for one, source in ((self, other), (other, self)):
            is_untouched = not (one.like or one.shape or one.axes or one.count)
            if is_untouched and source._origin() is not one:
                one.like = source
                return

    def _origin(self) -> Tensor:
        return self.like._origin() if self.like else self

    def set_rank(self, rank: int) -> None:
        if self.like:
            self.like.set_rank(rank)
        elif self.shape is None:
            known = {axis % rank: size for axis, size in self.axes.items()}
            self.shape = [known.get(axis) or self.size(axis) for axis in range(rank)]
            if self.count and self.count.definition is None:
                self.count.definition = product(self.shape)

    def likely_shape(self) -> list[Term] | None:
        """Return its shape as far as the host's questions show it, and tie its count to that."""
        if self.like:
            return self.like.likely_shape()
        if self.shape is not None:
            return self.shape
        if not self.axes:
            return [self.count] if self.count else None
        shape = [self.size(axis) for axis in range(max(self.axes) + 1)]
        trailing = [self.size(axis) for axis in range(min(self.axes), 0)]
        if not shape:
            shape = [Symbol(f"{self.name}_rows")]
        elif self.count and len(shape) == 1 and not trailing:
            shape.append(Symbol(f"{self.name}_cols"))
        if self.count is None:
            return shape + trailing
        self.shape = shape + trailing
        if self.count.definition is None:
            self.count.definition = product(self.shape)
        return self.shape


@dataclass(frozen=True)
class Pointer:
    target: Tensor | None  # None for a null pointer
    element: Type | None = None
    accessor: str = ""  # the type of torch's that holds it, with `{}` for the element's


@dataclass(frozen=True)
class Sizes:
    """What `x.sizes()` gives."""

    tensor: Tensor


@dataclass(eq=False)
class Record:
    """A struct, or a dim3. A member that was never set is not known."""

    members: dict[str, HostValue] = field(default_factory=dict)
    type: Type | None = None


@dataclass(eq=False)
class Type:
    """A C++ type, or the several that a dispatch macro or a template may choose among."""

    choices: list[CppVariable]  # none if nothing says which
    size: Symbol = field(default_factory=lambda: Symbol("element_size", 4))

    def sizeof(self) -> Term | None:
        if len(self.choices) != 1:
            return self.size
        (only,) = self.choices
        if only.is_pointer:
            return 8
        return apply("*", only.dtype.size, only.lanes) if only.dtype else None


@dataclass(frozen=True)
class FunctionName:
    """A device function that is named as a template argument, such as `silu<T>`."""

    name: str  # with its namespaces
    template_args: list[HostValue]


@dataclass(frozen=True)
class Lambda:
    node: Node


HostValue = (
    Term
    | Tensor
    | Pointer
    | Sizes
    | Record
    | Type
    | FunctionName
    | Lambda
    | list["HostValue"]
    | None
)


def is_constant(value: HostValue) -> bool:
    return isinstance(value, TERMS) and isinstance(value_of(value), int)
