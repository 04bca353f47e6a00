"""Work is all that one call of a recipe puts on a stream.

The planner makes it, and the launcher or the emulator carries it out. It holds no address and no
scalar argument: each call patches those in. A new shape makes new work while the caller waits, so
these classes are not frozen, which would triple the time to construct them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from .dtypes import DType

ALIGNMENT = 256  # in bytes, of all that kbuild allocates. Plans treat any larger one as this.
POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128
# A launch's `overlap` is 0, or says which kernel may still be running when it starts.
OVERLAPS_CALL = 1  # an earlier launch of the same call
OVERLAPS_STREAM = 2  # that, or the caller's kernel ahead of the call

N = TypeVar("N")


@dataclass(slots=True)
class LaunchConfig(Generic[N]):
    """How a kernel is launched. N is `int`, except inside the planner, where it is a formula."""

    grid: tuple[N, N, N]
    block: tuple[N, N, N]
    cluster: tuple[N, N, N]
    smem: N  # bytes of dynamic shared memory
    carveout: N | None  # a percentage; None leaves it to the driver
    overlap: N  # 0, OVERLAPS_CALL or OVERLAPS_STREAM
    cooperative: N  # whether all its blocks must be resident at once


class Patch(NamedTuple):
    """A place in a parameter where each call puts a buffer's address or a scalar argument."""

    offset: int
    name: str


class ParameterLayout(NamedTuple):
    size: int
    patches: tuple[Patch, ...] = ()


@dataclass(slots=True, eq=False)  # hashed by identity, so that the launcher can look it up quickly
class KernelFunction:
    """The part of a launch that is the same for every shape."""

    name: str
    symbol: str
    registers: int
    static_smem: int
    barriers: int
    cluster_dims: tuple[int, int, int] | None  # from __cluster_dims__, if its source has that
    parameters: tuple[ParameterLayout, ...]


@dataclass(slots=True)
class TensorMap:
    """A view of a buffer for TMA. Its axes are in the recipe's order: the last is contiguous."""

    name: str
    buffer: str
    dtype: DType
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    element_strides: tuple[int, ...] | None = None  # None if the view is dense

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each axis, in bytes."""
        if self.element_strides:
            return tuple(stride * self.dtype.size for stride in self.element_strides)
        axes = range(len(self.shape))
        return tuple(math.prod(self.shape[axis + 1 :]) * self.dtype.size for axis in axes)


class BytesWithMaps(NamedTuple):
    """The bytes of a struct or an array, into which each call also encodes tensor maps."""

    data: bytes
    maps: tuple[tuple[int, TensorMap | None], ...]  # each with its offset; None leaves zeros


Argument = bytes | TensorMap | BytesWithMaps  # bytes are padded with zeros, and then patched


@dataclass(slots=True)
class Launch(LaunchConfig[int]):
    function: KernelFunction
    arguments: tuple[Argument, ...]


class SymbolWrite(NamedTuple):
    """What a `__constant__` or `__device__` variable is set to before the launches."""

    symbol: str
    buffer: str  # the buffer that is copied there; empty if `data` is written instead
    layout: ParameterLayout
    data: bytes | BytesWithMaps


class Table(NamedTuple):
    """An array or a struct in global memory, which each call writes before its launches.

    Its memory is scratch under its name. It has no bytes if no launch of this shape needs it.
    """

    name: str
    layout: ParameterLayout
    data: bytes | BytesWithMaps
    slices_of: str = ""  # a buffer; if there is one, the table has pointers into it, and no `data`
    step: int = 0  # the bytes from one such pointer to the next


@dataclass(slots=True)
class Work:
    image: bytes  # a cubin, or PTX
    shapes: Mapping[str, tuple[int, ...]]  # of each argument as a caller sees it, and the scratch
    nbytes: Mapping[str, int]  # of its elements, without any gaps; 0 for one that is not given
    zeroed: Sequence[str]  # the buffers that are cleared before each call
    clean: Sequence[str]  # the scratch that must start as zeros, and that each call leaves so
    symbols: Sequence[SymbolWrite]
    launches: Sequence[Launch]
    tables: Sequence[Table] = ()  # `nbytes` has these too

    def part(self, launches: slice) -> Work:
        """Return some of the launches. Only a slice with no start clears and sets anything.

        Every part writes the tables.
        """
        if launches.start is None:
            return replace(self, launches=self.launches[launches])
        return replace(self, zeroed=(), symbols=(), launches=self.launches[launches])

    def with_extra_pointers(self, names: Sequence[str]) -> Work:
        """Return this work with one more parameter for each launch: the pointer of that name."""
        launches = []
        for launch, name in zip(self.launches, names, strict=True):
            pointer = ParameterLayout(POINTER_BYTES, (Patch(0, name),))
            function = replace(launch.function, parameters=(*launch.function.parameters, pointer))
            launches.append(replace(launch, function=function, arguments=(*launch.arguments, b"")))
        return replace(self, launches=launches)


def pack_fields(size: int, fields: Iterable[tuple[int, DType, Any]]) -> bytes:
    """Return the bytes of a parameter, given each field's offset, dtype and value."""
    data = bytearray(size)
    for offset, dtype, value in fields:
        data[offset : offset + dtype.size] = dtype.encode(value)
    return bytes(data)


def apply_patches(layout: ParameterLayout, data: bytes, values: Mapping[str, bytes]) -> bytes:
    """Return a parameter's final bytes, given those of each address and scalar argument."""
    patched = bytearray(data.ljust(layout.size, b"\0"))
    for offset, name in layout.patches:
        patched[offset : offset + len(values[name])] = values[name]
    return bytes(patched)
