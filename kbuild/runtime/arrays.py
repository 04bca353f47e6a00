"""The arrays of torch, CuPy, NumPy and DLPack: their memory, their streams, and allocating more.

A caller who passes a library's array has already imported it, so it is taken from `sys.modules`.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .dtypes import DTYPES, DType
from .errors import ArgumentError

Shape = tuple[int, ...]

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged
_DLPACK_DTYPES = {(dtype.dlpack_code, 8 * dtype.size): dtype.long_name for dtype in DTYPES.values()}
_DLPACK_COMPLEX = 5
_LEGACY_STREAM = 1


class View(NamedTuple):
    library: Library
    address: int
    shape: Shape
    dtype: str  # as NumPy spells it
    is_contiguous: bool
    device: int | None  # None for the host
    owner: object = None  # the object that keeps the address valid


class Library:
    """Any library that exports DLPack. Its streams are unknown, so a call waits for its own end."""

    has_streams = False
    # A shortcut reads an array `{0}` with these pieces of Python source. The traits are all that a
    # call's checks rest on, except for the shape and the address.
    address_source = ""
    traits_source = ""

    def view(self, array: Any, stream: int) -> View:
        kind, ordinal = array.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            raise ArgumentError("it is not on a CUDA device")
        capsule = array.__dlpack__(stream=stream or _LEGACY_STREAM)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape = tuple(tensor.shape[: tensor.ndim])
        address = (tensor.data or 0) + tensor.byte_offset
        is_contiguous = tensor.is_contiguous()
        return View(self, address, shape, tensor.dtype(), is_contiguous, int(ordinal), capsule)

    def allocator(self, like: Any, dtype: DType, rank: int) -> Callable[..., Any]:
        """Return a function that takes an array's sizes, and allocates it beside `like`."""
        if not hasattr(like, "__array_namespace__"):
            raise ArgumentError(f"a {type(like).__name__} cannot be allocated here: pass it")
        space = like.__array_namespace__()
        kind = getattr(space, dtype.long_name)
        device = like.device
        return lambda *shape: space.empty(shape, dtype=kind, device=device)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Return a quick test that other arrays have the shapes and traits of these, if any."""
        return None

    def current_stream_getter(self, device: int) -> Callable[[], int]:
        """Return a function that gives the handle of the library's current stream."""
        return lambda: 0

    def using(self, stream: Any, device: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which new arrays belong to `stream`."""
        return contextlib.nullcontext()


class Torch(Library):
    has_streams = True
    address_source = "{0}.data_ptr()"
    traits_source = "{0}.dtype, {0}.is_contiguous(), {0}.get_device()"

    def view(self, array: Any, stream: int) -> View:
        if array.device.type not in ("cuda", "cpu"):
            raise ArgumentError(f"it is on {array.device}")
        dtype = str(array.dtype).removeprefix("torch.")
        device = array.device.index if array.is_cuda else None
        return View(
            self, array.data_ptr(), tuple(array.shape), dtype, array.is_contiguous(), device
        )

    def allocator(self, like: Any, dtype: DType, rank: int) -> Callable[..., Any]:
        torch = sys.modules["torch"]
        kind = getattr(torch, dtype.long_name)
        empty = partial(torch.empty, dtype=kind, device=like.device)
        return empty if rank else partial(empty, ())

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Use the guards of torch.compile. They are private, so any version may lack them."""
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
            fixed = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            return fixed.check if fixed.check(*arrays) is True else None
        return None

    def current_stream_getter(self, device: int) -> Callable[[], int]:
        torch = sys.modules["torch"]
        raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # ten times as quick
        return partial(raw or (lambda index: torch.cuda.current_stream(index).cuda_stream), device)

    def using(self, stream: Any, device: int) -> Any:
        cuda = sys.modules["torch"].cuda
        if not isinstance(stream, cuda.Stream):
            handle = handle_of(stream)
            stream = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
        return cuda.stream(stream)


class CuPy(Library):
    has_streams = True
    address_source = "{0}.data.ptr"
    traits_source = "{0}.dtype, {0}.flags.c_contiguous, {0}.data.device_id"

    def view(self, array: Any, stream: int) -> View:
        is_contiguous = array.flags.c_contiguous
        dtype = str(array.dtype)
        return View(self, array.data.ptr, array.shape, dtype, is_contiguous, array.device.id)

    def allocator(self, like: Any, dtype: DType, rank: int) -> Callable[..., Any]:
        cupy = sys.modules["cupy"]
        ordinal = like.device.id
        kind = dtype.numpy

        def allocate(*shape: int) -> Any:
            with cupy.cuda.Device(ordinal):
                return cupy.empty(shape, kind)

        return allocate

    def current_stream_getter(self, device: int) -> Callable[[], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: int(current(device).ptr)

    def using(self, stream: Any, device: int) -> Any:
        cuda = sys.modules["cupy"].cuda
        return stream if hasattr(stream, "ptr") else cuda.ExternalStream(handle_of(stream), device)


class NumPy(Library):
    """Its arrays are copied in any case, so any strides will do."""

    def view(self, array: Any, stream: int) -> View:
        dense = array if array.flags.c_contiguous and array.flags.aligned else array.copy("C")
        return View(self, dense.ctypes.data, array.shape, str(array.dtype), True, None, dense)

    def allocator(self, like: Any, dtype: DType, rank: int) -> Callable[..., Any]:
        import numpy

        return lambda *shape: numpy.empty(shape, dtype.numpy)


NUMPY = NumPy()
_DLPACK = Library()
_KNOWN = (("torch", "Tensor", Torch()), ("cupy", "ndarray", CuPy()), ("numpy", "ndarray", NUMPY))


def library_of(array: object) -> Library | None:
    for module, name, library in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return library
    return _DLPACK if hasattr(array, "__dlpack__") else None


def handle_of(stream: Any) -> int:
    """Return the CUstream of a torch, CuPy or other stream. A number is taken as one."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    names = ("cuda_stream", "ptr", "handle")
    handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if type(handle) is not int or handle < 0:
        raise ArgumentError(f"`stream` must be a CUDA stream or its handle, not {stream!r}")
    return handle


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    def dtype(self) -> str:
        name = _DLPACK_DTYPES.get((self.code, self.bits))
        if name is None:
            name = f"{'complex' if self.code == _DLPACK_COMPLEX else 'unknown'}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def is_contiguous(self) -> bool:
        shape = self.shape[: self.ndim]
        if not self.strides or 0 in shape:
            return True
        dense_stride = 1
        for axis in reversed(range(self.ndim)):
            if shape[axis] != 1 and self.strides[axis] != dense_stride:
                return False
            dense_stride *= shape[axis]
        return True


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
