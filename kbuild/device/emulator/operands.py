"""One instruction's view of its modifiers and operands, as C++."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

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
from kbuild.device.emulator.layout import Layout, number_bits

SHARED = ("shared", "shared::cta", "shared::cluster")
_HINTS = ("weak", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "noftz")
_PLACES = ("ntid", "ctaid", "nctaid", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
_QUERIES = (
    "cluster_ctarank",
    "cluster_nctarank",
    "is_explicit_cluster",
    "warpid",
    "nwarpid",
    "smid",
    "nsmid",
    "dynamic_smem_size",
)
_CLOCK = "kb_special(t, Special::clock)"
_SPECIAL = {
    **{f"%tid.{axis}": f"t.tid[{i}]" for i, axis in enumerate("xyz")},
    **{
        f"%{name}.{axis}": f"t.place[u32(Special::{name})][{i}]"
        for name in _PLACES
        for i, axis in enumerate("xyz")
    },
    **{f"%{name}": f"kb_special(t, Special::{name})" for name in _QUERIES},
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _CLOCK),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), f"({_CLOCK} >> 32)"),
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


def boolean(value: object) -> str:
    return "true" if value else "false"


def storage(kind: str) -> str:
    """The C++ type that holds the bits of a PTX type."""
    if kind not in TYPE_BITS:
        raise Unsupported
    return {1: "bool", 128: "unsigned __int128"}.get(TYPE_BITS[kind], f"u{TYPE_BITS[kind]}")


def value_type(kind: str) -> str:
    """Like `storage`, but signed where PTX is, so that C++ extends the value as PTX does."""
    return kind if re.fullmatch(r"s\d+", kind) else storage(kind)


@dataclass
class Symbols:
    """What the names in one function stand for."""

    function: Function
    layout: Layout
    registers: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)  # the labels above the current instruction
    guesses: set[str] = field(default_factory=set)  # see memory.first_guesses
    has_fence: bool = False
    slots: dict[str, str] = field(default_factory=dict)  # a pointer to each parameter's bytes
    offsets: dict[str, str] = field(default_factory=dict)  # the address of each local or parameter
    targets: dict[str, Sequence[Operand]] = field(default_factory=dict)  # of `brx.idx`

    def address_of(self, name: str) -> str:
        """A symbol's address within its own state space."""
        shared = self.layout.shared.get(f"{self.function.name}/{name}") or self.layout.shared.get(
            name
        )
        if shared:
            return f"(t.window + {shared[0]})"
        if name in self.offsets:
            return self.offsets[name]
        if name not in self.layout.addresses:
            raise Unsupported
        return f"{self.layout.addresses[name]:#x}ull"

    def space_of(self, name: str) -> str:
        if f"{self.function.name}/{name}" in self.layout.shared or name in self.layout.shared:
            return "shared"
        return "local" if name in self.offsets else ""


class Op:
    """An instruction being translated. Each modifier must be taken, or it is unsupported."""

    def __init__(self, instruction: Instruction, symbols: Symbols, site: int) -> None:
        if instruction.operands is None:
            raise Unsupported
        self.name, *words = instruction.opcode.split(".")
        self.types = [word for word in words if word in TYPE_BITS]
        self.modifiers = [word for word in words if word not in TYPE_BITS]
        self.operands = instruction.operands
        self.symbols = symbols
        self.site = site
        self.written: tuple[str, int] | None = None  # the space and size of what it stores

    @property
    def type(self) -> str:
        if len(self.types) != 1:
            raise Unsupported
        return self.types[0]

    def take(self, *choices: str) -> str:
        """Remove and return the first modifier among `choices`, if there is one."""
        found = next((word for word in self.modifiers if word in choices), "")
        if found:
            self.modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        if not (found := self.take(*choices)):
            raise Unsupported
        return found

    def drop_hints(self) -> None:
        """What only steers the caches has no effect here."""
        if "L2::cache_hint" in self.modifiers:
            self.operands = self.operands[:-1]
        self.modifiers = [
            word
            for word in self.modifiers
            if word not in _HINTS and not word.startswith(("L1::", "L2::"))
        ]

    def flags(self, allowed: Collection[str]) -> str:
        """Take these modifiers, as the constants of integer.hpp."""
        found = [word for word in self.modifiers if word in allowed]
        self.modifiers = [word for word in self.modifiers if word not in allowed]
        return " | ".join(f"m_{word}" for word in found) or "0"

    def exactly(self, *counts: int) -> Sequence[Operand]:
        if len(self.operands) not in counts:
            raise Unsupported
        return self.operands

    def read(self, operand: Operand, kind: str) -> str:
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.read(operand.items[0], kind)
        if isinstance(operand, Number):
            return (
                f"{value_type(kind)}({number_bits(operand, kind):#x}ull)" if kind != "b128" else "0"
            )
        if not isinstance(operand, Name):
            raise Unsupported
        text = self.symbols.registers.get(operand.text) or _SPECIAL.get(operand.text)
        text = text or self.symbols.address_of(operand.text)
        if operand.offset:
            text = f"{text} + {operand.offset % 2**64:#x}ull"
        return f"{'!' * operand.negated}({value_type(kind)})({text})"

    def write(self, operand: Operand, value: str) -> str:
        if isinstance(operand, Group) and len(operand.items) == 1:
            return self.write(operand.items[0], value)
        if operand == Name("_"):
            return f"(void)({value});"
        if not isinstance(operand, Name) or operand.text not in self.symbols.registers:
            raise Unsupported
        return f"{self.symbols.registers[operand.text]} = {value};"

    def write_pair(self, operand: Operand, first: str, second: str) -> str:
        """For a result that is `d` or `d|p`."""
        if isinstance(operand, Group) and operand.kind == "|":
            return self.write(operand.items[0], first) + self.write(operand.items[1], second)
        return self.write(operand, first)

    def vector(self, operand: Operand, count: int) -> Sequence[Operand]:
        items = operand.items if isinstance(operand, Group) and operand.kind == "{" else (operand,)
        if len(items) != count:
            raise Unsupported
        return items

    def address(self, operand: Operand, space: str) -> str:
        """The generic address of `[base + offset]` in a state space."""
        if not isinstance(operand, Address) or operand.coordinates:
            raise Unsupported
        base = self.read(operand.base, "u64") if operand.base else "0"
        if operand.base and not space:
            space = self.symbols.space_of(operand.base.text)
        return generic(f"{base} + {operand.offset % 2**64:#x}ull", space)


def generic(address: str, space: str) -> str:
    if space.startswith(("shared", "local")):
        return f"({space.partition(':')[0]}_base + u32({address}))"
    return f"({address})"
