"""Other libraries' arrays: where they lie, their streams, and making more of them.

No library is imported here. If its array is in hand, it is already loaded.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from kbuild.runtime.dtypes import DType
from kbuild.runtime.work import ArgumentError

Shape = tuple[int, ...]

_DLPACK_CUDA = (2, 13)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_LEGACY_STREAM = 1


class View(NamedTuple):
    library: Library
    address: int
    shape: Shape
    dtype: str  # as NumPy spells it
    is_contiguous: bool
    device: int | None  # None for the host
    keeper: object = None  # what keeps the address valid


class Library:
    """Any that exports DLPack. Its streams are unknown, so a call waits for its own end."""

    # For a shortcut, as Python of the array `{0}`: its address, and all else that a plan rests on.
    address = traits = ""

    def view(self, array: Any, stream: int) -> View:
        kind, ordinal = array.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            raise ArgumentError("it is not on a CUDA device")
        capsule = array.__dlpack__(stream=stream or _LEGACY_STREAM)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape = tuple(tensor.shape[: tensor.ndim])
        is_contiguous, step = True, 1
        for axis in reversed(range(tensor.ndim)) if tensor.strides and all(shape) else ():
            is_contiguous &= shape[axis] == 1 or tensor.strides[axis] == step
            step *= shape[axis]
        dtype = f"{_DLPACK_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
        dtype = ("bool" if tensor.code == 6 else dtype) + f"x{tensor.lanes}" * (tensor.lanes != 1)
        address = (tensor.data or 0) + tensor.byte_offset
        return View(self, address, shape, dtype, is_contiguous, int(ordinal), capsule)

    def maker(self, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        """What allocates an array beside `like`."""
        if not hasattr(like, "__array_namespace__"):
            raise ArgumentError(f"a {type(like).__name__} cannot be allocated here: pass it")
        space = like.__array_namespace__()
        return partial(
            space.empty, shape, dtype=getattr(space, dtype.long_name), device=like.device
        )

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """A test, quicker than reading their traits, that arrays are surely like these."""
        return None

    def stream(self, device: int) -> Callable[[], int]:
        """What gives the current stream."""
        return int

    def using(self, stream: Any, device: int) -> contextlib.AbstractContextManager[Any]:
        """Within this, what is allocated belongs to `stream`."""
        return contextlib.nullcontext()


class Torch(Library):
    address = "{0}.data_ptr()"
    traits = "{0}.shape, {0}.dtype, {0}.is_contiguous(), {0}.get_device()"

    def view(self, array: Any, stream: int) -> View:
        if array.device.type not in ("cuda", "cpu"):
            raise ArgumentError(f"it is on {array.device}")
        dtype, device = str(array.dtype).removeprefix("torch."), array.device.index
        device = device if array.is_cuda else None
        return View(
            self, array.data_ptr(), tuple(array.shape), dtype, array.is_contiguous(), device
        )

    def maker(self, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        kind = getattr(torch, dtype.long_name)
        return partial(torch.empty, *shape or [()], dtype=kind, device=like.device)

    def matcher(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """torch.compile's own, of dtype, device, sizes and strides. Any torch may lack it."""
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
            fixed = guards(*arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            return fixed.check if fixed.check(*arrays) is True else None
        return None

    def stream(self, device: int) -> Callable[[], int]:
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
    address = "{0}.data.ptr"
    traits = "{0}.shape, {0}.strides, {0}.dtype, {0}.data.device_id"

    def view(self, array: Any, stream: int) -> View:
        facts = array.shape, str(array.dtype), array.flags.c_contiguous, array.device.id
        return View(self, array.data.ptr, *facts)

    def maker(self, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        cupy, ordinal, kind = sys.modules["cupy"], like.device.id, dtype.numpy

        def make() -> Any:
            with cupy.cuda.Device(ordinal):
                return cupy.empty(shape, kind)

        return make

    def stream(self, device: int) -> Callable[[], int]:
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

    def maker(self, like: Any, shape: Shape, dtype: DType) -> Callable[[], Any]:
        import numpy

        return partial(numpy.empty, shape, dtype.numpy)


NUMPY, _DLPACK = NumPy(), Library()
_KNOWN = (("torch", "Tensor", Torch()), ("cupy", "ndarray", CuPy()), ("numpy", "ndarray", NUMPY))


def library_of(array: object) -> Library | None:
    for module, name, library in _KNOWN:
        if isinstance(array, getattr(sys.modules.get(module), name, ())):
            return library
    return _DLPACK if hasattr(array, "__dlpack__") else None


def handle_of(stream: Any) -> int:
    """Of a torch, CuPy or other stream, or of a number."""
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


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
