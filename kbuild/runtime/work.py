"""What a recipe takes, and what one call of it puts on a stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.runtime.dtypes import DTYPES

ALIGNMENT = 256  # of what is allocated. No more than this is told apart.
FORMATS = {name: dtype.struct_code or "d" for name, dtype in DTYPES.items()}
Values = Mapping[str, Any]  # dimensions, scalars, and each `BUFFER.alignment`


class ArgumentError(TypeError, ValueError):
    """A call's arguments do not fit the recipe."""


class DeviceError(RuntimeError):
    """The GPU cannot be used, or its driver reported an error."""


class Card(NamedTuple):
    name: str
    arch: int
    limits: Mapping[str, int]  # the `target.*` values, without that prefix


class Size(NamedTuple):
    """`factor * dimension + offset`. A constant has no dimension."""

    dimension: str
    factor: int
    offset: int


class Argument(NamedTuple):
    name: str
    dtype: str
    role: str  # "in", "out" or "inout"; "scalar"; or "planned" for a scalar that plans depend on
    sizes: tuple[Size | None, ...] | None  # None for a scalar, or for a size of no such form


class Blob(NamedTuple):
    """A parameter's bytes, and where each call puts a buffer's address or a scalar."""

    data: bytes
    patches: tuple[tuple[int, str], ...] = ()


class TensorMap(NamedTuple):
    buffer: str
    dtype: str
    shape: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int


class Launch(NamedTuple):
    symbol: str
    static_smem: int
    parameters: tuple[Blob | TensorMap, ...]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]  # all ones if the kernel has its own
    smem: int
    carveout: int  # -1 leaves it to the driver
    overlap: bool
    cooperative: bool


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    clear: str  # "zero", "clean" or ""


class Work(NamedTuple):
    image: bytes  # a cubin, or PTX
    buffers: Mapping[str, Buffer]  # the arguments', then the scratch
    symbols: tuple[tuple[str, str | Blob], ...]  # each variable, and a buffer's name or its bytes
    launches: tuple[Launch, ...]


class Signature(NamedTuple):
    """One variant of a recipe."""

    name: str
    variants: Mapping[str, Any]
    arguments: tuple[Argument, ...]  # without the scalars that are dimensions
    dimensions: tuple[str, ...]
    plan: Callable[[Values, Card | None], Work]  # raises ArgumentError
    # Runs on the CPU device, given the address of each argument in host memory.
    interpret: Callable[[Values, Mapping[str, int]], None] | None = None


def blob(size: int, fields: Sequence[tuple[int, str, Any]]) -> Blob:
    """From each field's offset, dtype and number. A name in place of the number is a patch."""
    data = bytearray(size)
    for offset, dtype, value in fields:
        if not isinstance(value, str):
            data[offset : offset + DTYPES[dtype].size] = DTYPES[dtype].encode(value)
    return Blob(bytes(data), tuple((at, v) for at, _, v in fields if isinstance(v, str)))
