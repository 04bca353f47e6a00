"""The syntax tree of a PTX module.

A name that is declared in a nested scope has a suffix such as "@2", which makes it unique.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from kbuild.plan.artifact import Place


@dataclass(frozen=True)
class Name:
    """A register, a variable, a label or a function."""

    text: str
    negated: bool = False  # as in `!%p`
    offset: int = 0  # as in `table + 4`


@dataclass(frozen=True)
class Number:
    value: int | float
    float_bits: int = 0  # 32 or 64 if `value` is the bit pattern of a float that wide


@dataclass(frozen=True)
class Address:
    """An operand in square brackets: `[base + offset]`, or `[tensor_map, {x, y}]`."""

    base: Name | None
    offset: int
    coordinates: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Group:
    kind: str  # "{" for a vector, "(" for a call's list, "|" for a pair of results
    items: tuple[Operand, ...]


Operand = Name | Number | Address | Group


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers and types, as in "ld.global.f32"
    operands: tuple[Operand, ...] | None  # None if the parser does not know their form
    guard: Name | None  # the predicate of `@%p`
    place: Place

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def modifiers(self) -> list[str]:
        """The parts of the opcode that follow its name, with its types."""
        return self.opcode.split(".")[1:]


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    size: int  # in bytes; 0 for dynamic shared memory
    alignment: int
    initial: tuple[Name | Number, ...] = ()


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list[Variable] = field(default_factory=list)
    parameters: list[Variable] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    registers: dict[str, str] = field(default_factory=dict)  # the type of each register in use
    body: list[Instruction | Label] | None = None  # None if it is only declared

    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.body or () if isinstance(statement, Instruction)]


@dataclass
class PtxModule:
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)


TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    "b128": 128,
    "f16": 16,
    "bf16": 16,
    "f32": 32,
    "f64": 64,
    "tf32": 32,
    "pred": 1,
    "f16x2": 32,
    "bf16x2": 32,
    "s16x2": 32,
    "u16x2": 32,
    "e4m3x2": 16,
    "e5m2x2": 16,
}


def names_in(operand: Operand) -> list[str]:
    if isinstance(operand, Name):
        return [operand.text]
    if isinstance(operand, Group):
        return names_in_all(operand.items)
    if isinstance(operand, Address):
        names = [operand.base.text] if operand.base else []
        return names + names_in_all(operand.coordinates)
    return []


def names_in_all(operands: Iterable[Operand]) -> list[str]:
    return [name for operand in operands for name in names_in(operand)]
