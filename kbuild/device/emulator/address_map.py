"""Where a module's functions and variables lie in the CPU device's address space.

machine/abi.hpp describes the regions of that space, and has the same numbers.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kbuild.build.ptx.call_graph import reachable
from kbuild.build.ptx.syntax import TYPE_BITS, Function, Name, Number, PtxModule, Variable
from kbuild.runtime.rounding import round_up

_REGION_SHIFT = 40
_FUNCTION_REGION = 3
_FIRST_BUFFER_REGION = 5
FUNCTION_BASE = _FUNCTION_REGION << _REGION_SHIFT
BUFFER_START = 1 << (_REGION_SHIFT - 1)  # A buffer starts in the middle of its region.
# Shared arrays have unused space between them, so that an access outside one does not hit another.
_MIN_GAP = 1024
_MAX_GAP = 16 * _MIN_GAP


def buffer_address(index: int) -> int:
    return ((_FIRST_BUFFER_REGION + index) << _REGION_SHIFT) + BUFFER_START


def lay_out(variables: Iterable[Variable]) -> tuple[dict[str, int], int]:
    """Place variables one after another. Return each one's offset, and their total size."""
    offsets = {}
    end = 0
    for variable in variables:
        offsets[variable.name] = round_up(end, max(variable.alignment, 1))
        end = offsets[variable.name] + variable.size
    return offsets, end


def literal_bits(number: Number, ptx_type: str) -> int:
    """Return the bits of a literal that is used as a value of `ptx_type`."""
    width = TYPE_BITS[ptx_type]
    wants_float = ptx_type in ("f32", "f64")
    value = number.value
    if number.float_bits:
        if not wants_float or number.float_bits == width:
            return int(value) % (1 << max(width, 8))
        data = int(value).to_bytes(number.float_bits // 8, "little")
        (value,) = struct.unpack("<f" if number.float_bits == 32 else "<d", data)
    elif isinstance(value, int) and not wants_float:
        return value % (1 << max(width, 8))
    return int.from_bytes(struct.pack("<d" if width == 64 else "<f", value), "little")


class SharedArray(NamedTuple):
    offset: int  # within a block's shared memory
    size: int  # 0 for a dynamic array


@dataclass(frozen=True)
class AddressMap:
    """The functions and variables that some kernels can reach, and their addresses."""

    functions: Mapping[str, Function]
    variables: tuple[Variable, ...]  # The global and constant ones, which are the first buffers.
    addresses: Mapping[str, int]  # The generic address of each of those, and of each function.
    shared: Mapping[str, SharedArray]  # An array declared in a function is named "function/array".

    @classmethod
    def of(cls, module: PtxModule, kernels: Iterable[str]) -> AddressMap:
        names = reachable(module, kernels)
        functions = {name: module.functions[name] for name in names if name in module.functions}
        used = [module.variables[name] for name in names if name in module.variables]
        variables = tuple(variable for variable in used if variable.space in ("global", "const"))
        addresses = {variable.name: buffer_address(i) for i, variable in enumerate(variables)}
        addresses |= {name: FUNCTION_BASE + i for i, name in enumerate(functions)}

        sizes = {variable.name: variable.size for variable in used if variable.space == "shared"}
        for function in functions.values():
            for variable in function.variables.values():
                if variable.space == "shared":
                    sizes[f"{function.name}/{variable.name}"] = variable.size
        return cls(functions, variables, addresses, _place_shared_arrays(sizes))

    def initial_bytes(self, variable: Variable) -> bytes:
        width = max(1, TYPE_BITS[variable.type] // 8)
        data = bytearray()
        for item in variable.initial:
            if isinstance(item, Name):
                value = self.addresses.get(item.text, 0) + item.offset
            else:
                value = literal_bits(item, variable.type)
            data += (value % 256**width).to_bytes(width, "little")
        return bytes(data).ljust(variable.size, b"\0")


def _place_shared_arrays(sizes: Mapping[str, int]) -> dict[str, SharedArray]:
    """Put the static arrays first. All dynamic ones start at one address after them."""
    arrays = {}
    end = _MIN_GAP
    for name, size in sizes.items():
        if size:
            arrays[name] = SharedArray(round_up(end, _MIN_GAP), size)
            end = arrays[name].offset + size + max(_MIN_GAP, min(size, _MAX_GAP))
    for name, size in sizes.items():
        if not size:
            arrays[name] = SharedArray(round_up(end, _MIN_GAP), 0)
    return arrays
