"""A recipe as its caller sees it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .card import Card
from .dtypes import COMPLEX_DTYPES, DTYPES, DType
from .work import Work

if TYPE_CHECKING:
    from .kernel import Kernel

GRADIENT = "grad_"  # A backward calls the gradient of `x` `grad_x`.

# A call's dimensions and scalars, each `BUFFER.alignment` and `BUFFER.given`, and its strides.
Values = Mapping[str, Any]
PlanFunction = Callable[[Values], Work]  # raises ArgumentError for values that the recipe refuses
# A number, the name of a dimension or a scalar, or an operation's name and then its operands.
SizeFormula = int | str | tuple[Any, ...]


class Size(NamedTuple):
    """The length of an axis, as `factor * dimension + offset`. A constant has no dimension."""

    dimension: str
    factor: int
    offset: int


class Argument(NamedTuple):
    name: str
    dtype: str
    role: str  # "in", "out" or "inout" for a buffer, and "scalar" for a scalar
    sizes: tuple[Size | None, ...] = ()  # None for an axis whose length is no such formula
    affects_plan: bool = False  # whether another value of this scalar needs another plan
    default: int | float | None = None  # a scalar's
    is_optional: bool = False
    leading: str = ""  # the dimension that stands for any number of leading axes, if one does
    strided_axes: tuple[int, ...] = ()  # the declared axes whose strides the recipe reads
    formulas: tuple[SizeFormula, ...] | None = None  # an `out` buffer's shape, if it is that simple
    is_complex: bool = False  # `dtype` is then that of each part

    @property
    def array_dtype(self) -> DType:
        """The type of the elements of the caller's array."""
        return (COMPLEX_DTYPES if self.is_complex else DTYPES)[self.dtype]

    @property
    def is_buffer(self) -> bool:
        return self.role != "scalar"

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")

    @property
    def is_required(self) -> bool:
        return self.role != "out" and not self.is_optional and self.default is None


class Signature(NamedTuple):
    """One variant of a recipe."""

    name: str
    variants: Mapping[str, Any]
    arguments: tuple[Argument, ...]  # without the scalars that are dimensions
    dimensions: tuple[str, ...]
    planner_for: Callable[[Card | None], PlanFunction]  # None stands for the CPU device
    # Runs a call on the CPU device, given the address of each buffer in host memory.
    emulate: Callable[[Values, Mapping[str, int]], None] | None = None
    backward: Callable[[], Kernel] | None = None  # gives the backward's matching variant

    def argument(self, name: str) -> Argument:
        return next(argument for argument in self.arguments if argument.name == name)

    @property
    def dimensions_to_pass(self) -> list[str]:
        return dimensions_to_pass(self.dimensions, self.arguments)


def dimensions_to_pass(dimensions: Iterable[str], arguments: Iterable[Argument]) -> list[str]:
    """Return the dimensions that a call's required inputs do not give."""
    required = (argument for argument in arguments if argument.is_required)
    inferred = {size.dimension for argument in required for size in argument.sizes if size}
    return [name for name in dimensions if name not in inferred]
