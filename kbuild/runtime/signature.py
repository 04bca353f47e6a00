"""A recipe as its caller sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .card import Card
from .work import Work

GRADIENT = "grad_"  # in a backward, this and a buffer's name are the name of its gradient

Values = Mapping[str, Any]  # a call's dimensions and scalars, and each `BUFFER.alignment`
PlanFunction = Callable[[Values], Work]  # raises ArgumentError for values that the recipe refuses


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

    @property
    def is_buffer(self) -> bool:
        return self.role != "scalar"

    @property
    def is_output(self) -> bool:
        return self.role in ("out", "inout")


class Signature(NamedTuple):
    """One variant of a recipe."""

    name: str
    variants: Mapping[str, Any]
    arguments: tuple[Argument, ...]  # without the scalars that are dimensions
    dimensions: tuple[str, ...]
    planner_for: Callable[[Card | None], PlanFunction]  # None stands for the CPU device
    # Runs a call on the CPU device, given the address of each buffer in host memory.
    emulate: Callable[[Values, Mapping[str, int]], None] | None = None

    def argument(self, name: str) -> Argument:
        return next(argument for argument in self.arguments if argument.name == name)
