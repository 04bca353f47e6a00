"""What a handler works with: one instruction's modifiers, and its operands as C++ expressions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from kbuild.build.ptx.syntax import (
    TYPE_BITS,
    Address,
    Function,
    Group,
    Instruction,
    Name,
    Number,
    Operand,
)
from kbuild.device.emulator.address_map import AddressMap, SharedArray, literal_bits

SHARED_SPACES = ("shared", "shared::cta", "shared::cluster")
_NO_EFFECT = ("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz")
_GEOMETRY = (
    "ntid",
    "ctaid",
    "nctaid",
    "clusterid",
    "nclusterid",
    "cluster_ctaid",
    "cluster_nctaid",
)
_SCALAR_SPECIALS = (
    "cluster_ctarank",
    "cluster_nctarank",
    "is_explicit_cluster",
    "warpid",
    "nwarpid",
    "smid",
    "nsmid",
    "dynamic_smem_size",
)
_SINK = Name("_")
_CLOCK = "kb_special(t, Special::clock)"
_SPECIAL_REGISTERS = {
    **{f"%tid.{axis}": f"t.tid[{i}]" for i, axis in enumerate("xyz")},
    **{
        f"%{name}.{axis}": f"t.geometry[u32(Special::{name})][{i}]"
        for name in _GEOMETRY
        for i, axis in enumerate("xyz")
    },
    **{f"%{name}": f"kb_special(t, Special::{name})" for name in _SCALAR_SPECIALS},
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _CLOCK),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), f"({_CLOCK} >> 32)"),
    # Cooperative groups find the grid's barrier through these two.
    "%envreg1": "(kb_special(t, Special::workspace) >> 32)",
    "%envreg2": "kb_special(t, Special::workspace)",
    "%laneid": "t.laneid",
    "%lanemask_eq": "(1u << t.laneid)",
    "%lanemask_lt": "low_mask(t.laneid)",
    "%lanemask_le": "low_mask(t.laneid + 1)",
    "%lanemask_gt": "~low_mask(t.laneid + 1)",
    "%lanemask_ge": "~low_mask(t.laneid)",
}


class Unsupported(Exception):
    """The CPU device lacks this instruction, or this form of it."""


def cpp_bool(value: object) -> str:
    return "true" if value else "false"


@cache
def bits_type(ptx_type: str) -> str:
    """Return the unsigned C++ type that holds the bits of a PTX type."""
    if ptx_type not in TYPE_BITS:
        raise Unsupported
    return "bool" if ptx_type == "pred" else f"u{TYPE_BITS[ptx_type]}"


@cache
def value_type(ptx_type: str) -> str:
    """Return `bits_type`, or for a signed integer its own type, so that C++ extends its sign."""
    return ptx_type if re.fullmatch(r"s\d+", ptx_type) else bits_type(ptx_type)


def generic_address(address: str, space: str) -> str:
    """Convert an address in a state space to a generic one."""
    if space.startswith("shared"):
        return f"(shared_base + u32({address}))"
    if space.startswith("local"):
        return f"(local_base + u32({address}))"
    return f"({address})"


@dataclass
class FunctionScope:
    """Maps the names in one PTX function to C++."""

    function: Function
    address_map: AddressMap
    registers: dict[str, str] = field(default_factory=dict)
    variable_count: int = 0  # Several registers may have one C++ variable.
    labels: dict[str, str] = field(default_factory=dict)
    labels_above: set[str] = field(default_factory=set)  # Those before the current instruction.
    branch_tables: dict[str, Sequence[Operand]] = field(default_factory=dict)  # For `brx.idx`.
    slots: dict[str, str] = field(default_factory=dict)  # A host pointer to each parameter's bytes.
    addresses: dict[str, str] = field(default_factory=dict)  # Those of locals and parameters.
    cas_expectations: set[str] = field(default_factory=set)  # See find_cas_expectations.
    has_fence: bool = False

    def _shared_array(self, name: str) -> SharedArray | None:
        arrays = self.address_map.shared
        return arrays.get(f"{self.function.name}/{name}") or arrays.get(name)

    def address_of(self, name: str) -> str:
        """Return a symbol's address within its own state space."""
        if array := self._shared_array(name):
            return f"(t.shared_window + {array.offset})"
        if name in self.addresses:
            return self.addresses[name]
        if name not in self.address_map.addresses:
            raise Unsupported
        return f"{self.address_map.addresses[name]:#x}ull"

    def space_of(self, name: str) -> str:
        """Return a symbol's state space, or "" if its address is generic already."""
        if self._shared_array(name):
            return "shared"
        return "local" if name in self.addresses else ""


class MemoryWrite(NamedTuple):
    space: str  # "" for a generic address
    size: int


class Op:
    """An instruction that is being translated.

    Its handler takes the modifiers that it understands. If any is left, the form is unsupported.
    """

    def __init__(self, instruction: Instruction, scope: FunctionScope, site: int) -> None:
        if instruction.operands is None:
            raise Unsupported
        self.name, words = instruction.name, instruction.modifiers
        self.types = [word for word in words if word in TYPE_BITS]
        self.modifiers = [word for word in words if word not in TYPE_BITS]
        self.operands = instruction.operands
        self.scope = scope
        self.memory_write: MemoryWrite | None = None  # A handler that writes memory sets this.
        self.uses_site = False
        # The registers that the handler has asked for: as values, within addresses, and as results.
        self.sources: list[str] = []
        self.bases: list[str] = []
        self.results: list[str] = []
        self._site = site

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise Unsupported
        return self.types[0]

    def call(self, function: str, *arguments: object) -> str:
        """Return a call that passes the thread and this instruction's site before `arguments`."""
        self.uses_site = True
        return f"{function}({', '.join(map(str, ('t', self._site, *arguments)))})"

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier that is among `choices`, or return ""."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return ""

    def need(self, *choices: str) -> str:
        """Do as `take` does, for a modifier that the instruction must have."""
        if not (found := self.take(*choices)):
            raise Unsupported
        return found

    def take_vector_length(self, choices: Sequence[str] = ("v2", "v4", "v8")) -> int:
        modifier = self.take(*choices)
        return int(modifier[1:]) if modifier else 1

    def take_flags(self, allowed: Collection[str]) -> str:
        """Take these modifiers, and return them as flags of machine/modifiers.hpp."""
        if not self.modifiers:
            return "0"
        found = [word for word in self.modifiers if word in allowed]
        self.modifiers = [word for word in self.modifiers if word not in allowed]
        return " | ".join(f"m_{word}" for word in found) or "0"

    def drop_cache_hints(self) -> None:
        """Remove what only steers the caches or restates a default, which has no effect here."""
        if "L2::cache_hint" in self.modifiers:
            self.operands = self.operands[:-1]  # The last operand is the cache policy.
        self.modifiers = [
            word
            for word in self.modifiers
            if word not in _NO_EFFECT and not word.startswith(("L1::", "L2::"))
        ]

    def expect_operands(self, *counts: int) -> Sequence[Operand]:
        """Return the operands, whose number must be one of `counts`."""
        if len(self.operands) not in counts:
            raise Unsupported
        return self.operands

    def only_operand(self) -> Operand:
        return self.expect_operands(1)[0]

    def vector(self, operand: Operand, length: int) -> Sequence[Operand]:
        """Return the elements of `{a, b, ...}`. Any other operand is a vector of one."""
        items = operand.items if isinstance(operand, Group) and operand.kind == "{" else (operand,)
        if len(items) != length:
            raise Unsupported
        return items

    def read(self, operand: Operand, ptx_type: str) -> str:
        """Return an expression for an operand's value."""
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.read(operand.items[0], ptx_type)
        if isinstance(operand, Number):
            if ptx_type == "b128":
                return "0"
            return f"{value_type(ptx_type)}({literal_bits(operand, ptx_type):#x}ull)"
        if not isinstance(operand, Name):
            raise Unsupported
        if operand.text in self.scope.registers:
            self.sources.append(operand.text)
        text = (
            self.scope.registers.get(operand.text)
            or _SPECIAL_REGISTERS.get(operand.text)
            or self.scope.address_of(operand.text)
        )
        if operand.offset:
            text = f"{text} + {operand.offset % 2**64:#x}ull"
        value = f"({value_type(ptx_type)})({text})"
        return f"!{value}" if operand.negated else value

    def read_list(self, operands: Iterable[Operand], ptx_type: str) -> str:
        """Return a C++ initialiser list of the operands' values."""
        return "{" + ", ".join(self.read(operand, ptx_type) for operand in operands) + "}"

    def write(self, operand: Operand, value: str) -> str:
        """Return a statement that sets a register to `value`."""
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.write(operand.items[0], value)
        if operand == _SINK:
            return f"(void)({value});"
        if not isinstance(operand, Name) or operand.text not in self.scope.registers:
            raise Unsupported
        self.results.append(operand.text)
        return f"{self.scope.registers[operand.text]} = {value};"

    def write_each(self, operands: Iterable[Operand], array: str) -> str:
        """Return statements that set the registers to the elements of a C++ array."""
        return "".join(self.write(operand, f"{array}[{i}]") for i, operand in enumerate(operands))

    def write_pair(self, operand: Operand, first: str, second: str) -> str:
        """Write a result of the form `d|p`, where the second part is optional."""
        if isinstance(operand, Group) and operand.kind == "|":
            return self.write(operand.items[0], first) + self.write(operand.items[1], second)
        return self.write(operand, first)

    def address(self, operand: Operand, space: str) -> str:
        """Return the generic address of `[base + offset]` in a state space."""
        if not isinstance(operand, Address) or operand.coordinates:
            raise Unsupported
        base = self.read(operand.base, "u64") if operand.base else "0"
        if operand.base and operand.base.text in self.scope.registers:
            self.bases.append(self.sources.pop())
        if operand.base and not space:
            space = self.scope.space_of(operand.base.text)
        return generic_address(f"{base} + {operand.offset % 2**64:#x}ull", space)
