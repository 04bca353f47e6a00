"""Where a module's variables lie in the CPU device's address space. runtime/abi.hpp agrees."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.syntax import (
    TYPE_BITS,
    Function,
    Module,
    Name,
    Number,
    Variable,
)
from kbuild.runtime.rounding import round_up

REGION_SHIFT = 40
FUNCTION_REGION, FIRST_BUFFER_REGION = 3, 5
BUFFER_START = 1 << (REGION_SHIFT - 1)
_GAP = 1024  # the least unowned space around an array in shared memory


def buffer_address(index: int) -> int:
    return ((FIRST_BUFFER_REGION + index) << REGION_SHIFT) + BUFFER_START


def pack(variables: Iterable[Variable]) -> tuple[dict[str, int], int]:
    """The offset of each variable when they follow one another, and the size of them all."""
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable.name] = round_up(end, max(variable.alignment, 1))
        end = offsets[variable.name] + variable.size
    return offsets, end


def number_bits(number: Number, kind: str) -> int:
    """A literal as the bits of a `kind`."""
    value: int | float = number.value
    if number.float_bits and kind in ("f32", "f64") and number.float_bits != TYPE_BITS[kind]:
        code = "<f" if number.float_bits == 32 else "<d"
        (value,) = struct.unpack(code, int(value).to_bytes(number.float_bits // 8, "little"))
    elif number.float_bits or (kind not in ("f32", "f64") and isinstance(value, int)):
        return int(value) % (1 << max(TYPE_BITS[kind], 8))
    return int.from_bytes(struct.pack("<d" if TYPE_BITS[kind] == 64 else "<f", value), "little")


@dataclass(frozen=True)
class Layout:
    functions: Mapping[str, Function]
    variables: tuple[Variable, ...]  # global and constant ones, which are the first buffers
    addresses: Mapping[str, int]  # of those, and of the functions
    shared: Mapping[str, tuple[int, int]]  # each array's offset and size; dynamic ones have size 0

    @classmethod
    def of(cls, module: Module, kernels: Iterable[str]) -> Layout:
        names = reachable(module, kernels)
        functions = {name: module.functions[name] for name in names if name in module.functions}
        everything = [module.variables[name] for name in names if name in module.variables]
        variables = tuple(v for v in everything if v.space in ("global", "const"))
        addresses = {v.name: buffer_address(index) for index, v in enumerate(variables)}
        addresses |= {
            name: (FUNCTION_REGION << REGION_SHIFT) + i for i, name in enumerate(functions)
        }
        arrays = {v.name: v for v in everything if v.space == "shared"}
        for function in functions.values():
            arrays |= {
                f"{function.name}/{v.name}": v
                for v in function.variables.values()
                if v.space == "shared"
            }
        shared, end = {}, _GAP
        for name, array in sorted(arrays.items(), key=lambda item: not item[1].size):
            shared[name] = round_up(end, _GAP), array.size
            if array.size:
                end = shared[name][0] + array.size + max(_GAP, min(array.size, 16 * _GAP))
        return cls(functions, variables, addresses, shared)

    def initial_bytes(self, variable: Variable) -> bytes:
        width = max(1, TYPE_BITS[variable.type] // 8)
        values = (
            self.addresses.get(item.text, 0) + item.offset
            if isinstance(item, Name)
            else number_bits(item, variable.type)
            for item in variable.initial
        )
        data = b"".join((value % 256**width).to_bytes(width, "little") for value in values)
        return data.ljust(variable.size, b"\0")
