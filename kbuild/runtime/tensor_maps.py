"""Have the driver encode tensor maps."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from ctypes import c_void_p

from . import driver
from .rounding import round_up
from .work import TENSOR_MAP_BYTES, TensorMap

_SWIZZLE_MODES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE = 0
_L2_PROMOTION_256B = 3
_OUT_OF_BOUNDS_READS_ZERO = 0
_MOST_AXES = 5
_MOST_KEPT = 4096

# A tensor map less its address: the dtype's code and size, the shape, the box and the swizzle.
MapKey = tuple[int, int, tuple[int, ...], tuple[int, ...], int]


def key_of(view: TensorMap) -> MapKey:
    return view.dtype.tma_code, view.dtype.size, view.shape, view.box, view.swizzle


class _Arguments(threading.local):
    """Each thread's memory for the driver's arguments. Making it anew would slow each call."""

    def __init__(self) -> None:
        self._room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        aligned = round_up(ctypes.addressof(self._room), TENSOR_MAP_BYTES)
        self.result = (ctypes.c_char * TENSOR_MAP_BYTES).from_address(aligned)
        self.arrays = (
            (ctypes.c_uint64 * _MOST_AXES)(),  # the sizes
            (ctypes.c_uint64 * _MOST_AXES)(),  # the strides in bytes, of all axes but the first
            (ctypes.c_uint32 * _MOST_AXES)(),  # the box
            (ctypes.c_uint32 * _MOST_AXES)(*[1] * _MOST_AXES),  # the step between elements
        )


_arguments = _Arguments()


@functools.lru_cache(maxsize=_MOST_KEPT)  # a model's weights come again at every new shape
def encode(key: MapKey, address: int) -> bytes:
    """Return the CUtensorMap for the buffer at `address`."""
    code, stride, shape, box, swizzle = key
    rank = len(shape)
    result = _arguments.result
    sizes, strides, sides, steps = _arguments.arrays
    for axis in range(rank):  # the driver lists the contiguous axis first
        sizes[axis] = size = shape[-1 - axis]
        sides[axis] = box[-1 - axis]
        strides[axis] = stride = stride * size
    status = driver.library().cuTensorMapEncodeTiled(
        result,
        code,
        rank,
        c_void_p(address),
        sizes,
        strides,
        sides,
        steps,
        _NO_INTERLEAVE,
        _SWIZZLE_MODES[swizzle],
        _L2_PROMOTION_256B,
        _OUT_OF_BOUNDS_READS_ZERO,
    )
    if status:
        raise driver.failure("cuTensorMapEncodeTiled", status)
    return result.raw


write_into = struct.Struct(f"{TENSOR_MAP_BYTES}s").pack_into
