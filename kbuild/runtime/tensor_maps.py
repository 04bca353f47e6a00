"""Have the driver encode tensor maps."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from ctypes import c_void_p
from typing import Any

from . import driver
from .rounding import round_up
from .work import TENSOR_MAP_BYTES

_SWIZZLE_MODES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTION_128B = 2
_OUT_OF_BOUNDS_READS_ZERO = 0
_MOST_AXES = 5
_MOST_KEPT = 1024

# The driver takes four arrays: the sizes, the strides in bytes, the box, and the steps between
# elements. Each has room for the most axes here, so the arrays start at the same offsets always.
_ARRAY_OFFSETS = (0, 8 * _MOST_AXES, 16 * _MOST_AXES, 20 * _MOST_AXES)
_ARRAYS = {
    rank: struct.Struct("<" + f"{rank}Q{8 * spare}x" * 2 + f"{rank}I")
    for rank in range(1, _MOST_AXES + 1)
    for spare in [_MOST_AXES - rank]
}

# A tensor map less its address: the dtype's code and size, the swizzle, the strides in elements or
# None, each size of the shape, and each of the box. One flat tuple is the quickest to hash.
MapKey = tuple[Any, ...]


class _Arguments(threading.local):
    """Each thread's memory for the driver's arguments. Making it anew would slow each call."""

    def __init__(self) -> None:
        self._room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        aligned = round_up(ctypes.addressof(self._room), TENSOR_MAP_BYTES)
        self.result = (ctypes.c_char * TENSOR_MAP_BYTES).from_address(aligned)
        steps = struct.pack("<I", 1) * _MOST_AXES  # these never change
        self.arrays = ctypes.create_string_buffer(bytes(_ARRAY_OFFSETS[3]) + steps)
        start = ctypes.addressof(self.arrays)
        pointers = (c_void_p.from_param(start + offset) for offset in _ARRAY_OFFSETS)
        self.all: tuple[Any, ...] = (self.result, self.arrays, *pointers)  # one lookup, not six


_arguments = _Arguments()


@functools.lru_cache(maxsize=_MOST_KEPT)  # a model's weights come again at every new shape
def encode(key: MapKey, address: int) -> bytes:
    """Return the CUtensorMap for the buffer at `address`."""
    code, stride, swizzle, element_strides = key[:4]
    rank = len(key) // 2 - 2
    # The driver lists the contiguous axis first, and takes no stride for that one.
    sizes = key[3 + rank : 3 : -1]
    box = key[: 3 + rank : -1]
    if element_strides:
        strides = [stride * each for each in element_strides[-2::-1]]
    else:
        strides = []
        for size in sizes[:-1]:
            stride *= size
            strides.append(stride)
    result, arrays, sizes_at, strides_at, box_at, steps_at = _arguments.all
    _ARRAYS[rank].pack_into(arrays, 0, *sizes, *strides, 0, *box)
    status = driver.library().cuTensorMapEncodeTiled(
        result,
        code,
        rank,
        c_void_p.from_param(address),
        sizes_at,
        strides_at,
        box_at,
        steps_at,
        _NO_INTERLEAVE,
        _SWIZZLE_MODES[swizzle],
        _L2_PROMOTION_128B,
        _OUT_OF_BOUNDS_READS_ZERO,
    )
    if status:
        raise driver.failure("cuTensorMapEncodeTiled", status)
    encoded: bytes = result.raw
    return encoded


write_into = struct.Struct(f"{TENSOR_MAP_BYTES}s").pack_into
