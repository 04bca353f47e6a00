"""The CUDA driver through ctypes, which needs nothing installed and is quick to call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from .card import Card
from .driver_version import too_old
from .errors import DeviceError
from .work import KernelFunction

# The numbers below are those of cuda.h.
LIMIT_ATTRIBUTES = {
    "sms": 16,
    "threads_per_sm": 39,
    "blocks_per_sm": 106,
    "shared_per_sm": 81,
    "shared_per_block": 97,
    "l2_bytes": 38,
    "threads_per_block": 1,
    "registers_per_sm": 82,
    "warp_size": 10,
}
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_CLUSTER_LAUNCH = 120
_LAUNCH_COOPERATIVE = 2
_LAUNCH_CLUSTER_DIMENSION = 4
_LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_LAUNCH_PREFERRED_CARVEOUT = 14
_FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8
FUNCTION_PREFERRED_CARVEOUT = 9
LAUNCH_CARVEOUT_SINCE = 12050  # before this CUDA version, only a function has a carveout
CAPTURE_MODE_RELAXED = 2
_EVENT_DISABLE_TIMING = 2

# CUlaunchConfig: grid, block and shared memory; the stream; the attributes, and their number.
LAUNCH_CONFIG_FORMAT = "7I4xQQI4x"
LAUNCH_CONFIG_STREAM_OFFSET = 32
_LAUNCH_ATTRIBUTE = struct.Struct("<Q3I52x")  # CUlaunchAttribute: an id, and a union of 64 bytes

SHARED_BYTES_WITHOUT_OPT_IN = 48 << 10
_PORTABLE_CLUSTER_SIZE = 8


class DriverError(DeviceError):
    """A function of the driver returned an error."""

    code_name = ""  # such as CUDA_ERROR_ILLEGAL_ADDRESS
    description = ""


@functools.cache
def library() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("the NVIDIA driver (libcuda.so.1) cannot be loaded") from None
    if status := cuda.cuInit(0):
        raise DeviceError(f"the NVIDIA driver cannot start: error {status}")
    return cuda


def failure(function: str, status: int) -> DriverError:
    def text(getter: Any) -> str:
        answer = ctypes.c_char_p()
        getter(status, byref(answer))
        return (answer.value or b"").decode()

    description = text(library().cuGetErrorString)
    error = DriverError(f"{function} failed: {description} (error {status})")
    error.code_name = text(library().cuGetErrorName)
    error.description = description
    return error


def call(function: str, *args: object) -> None:
    if status := getattr(library(), function)(*args):
        raise failure(function, status)


def ask(ctype: Any, function: str, *args: object) -> int:
    """Call a function of the driver, and return what it writes through its first parameter."""
    answer = ctype()
    call(function, byref(answer), *args)
    return int(answer.value or 0)


def version() -> int:
    """Return the latest CUDA version that the driver supports, such as 12080."""
    return ask(c_int, "cuDriverGetVersion")


def require_version(needed: int, user: str) -> None:
    """Refuse a driver that does not support CUDA version `needed`."""
    if version() < needed:
        raise DeviceError(too_old(user, needed, version()))


def describe(ordinal: int) -> Card:
    device = ask(c_int, "cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)

    def attribute(number: int) -> int:
        return ask(c_int, "cuDeviceGetAttribute", number, device)

    limits = {key: attribute(number) for key, number in LIMIT_ATTRIBUTES.items()}
    limits["max_cluster"] = _PORTABLE_CLUSTER_SIZE if attribute(_CLUSTER_LAUNCH) else 1
    arch = 10 * attribute(_COMPUTE_CAPABILITY_MAJOR) + attribute(_COMPUTE_CAPABILITY_MINOR)
    return Card(name.value.decode(), arch, limits)


_ATTRIBUTE_ARRAYS: list[object] = []  # keeps alive what `launch_attributes` has handed out


@functools.cache
def launch_attributes(
    cluster: tuple[int, int, int] | None, cooperative: bool, overlap: bool, carveout: int | None
) -> tuple[int, int]:
    """Return the address and the length of a CUlaunchAttribute array that lasts for ever."""
    attributes = []
    if cluster is not None and cluster != (1, 1, 1):
        attributes.append(_LAUNCH_ATTRIBUTE.pack(_LAUNCH_CLUSTER_DIMENSION, *cluster))
    if cooperative:
        attributes.append(_LAUNCH_ATTRIBUTE.pack(_LAUNCH_COOPERATIVE, 1, 0, 0))
    if overlap:
        attributes.append(
            _LAUNCH_ATTRIBUTE.pack(_LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)
        )
    if carveout is not None:
        attributes.append(_LAUNCH_ATTRIBUTE.pack(_LAUNCH_PREFERRED_CARVEOUT, carveout, 0, 0))
    array = ctypes.create_string_buffer(b"".join(attributes))
    _ATTRIBUTE_ARRAYS.append(array)
    return ctypes.addressof(array), len(attributes)


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate and load while it, or any other thread, is capturing a graph."""
    mode = c_int(CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


class Gpu:
    """One card, in the primary context that torch, CuPy, JAX and pycuda share."""

    def __init__(self, ordinal: int) -> None:
        self.card = describe(ordinal)
        self.driver_version = version()
        self.context = ask(c_void_p, "cuDevicePrimaryCtxRetain", ask(c_int, "cuDeviceGet", ordinal))
        self._modules: dict[bytes, Module] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current. Even a thread that is capturing a graph may then load."""
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        try:
            with relaxed_capture():
                yield
        finally:
            ask(c_void_p, "cuCtxPopCurrent_v2")

    def module(self, image: bytes) -> Module:
        """Return the copy of `image` that every call in this process shares."""
        return self._modules.get(image) or self._modules.setdefault(image, Module(self, image))


class Module:
    """A cubin or PTX, loaded on one card."""

    def __init__(self, gpu: Gpu, image: bytes) -> None:
        self.gpu = gpu
        # Calls that set the module's variables take turns. The event marks the end of the last.
        self.turn = threading.Lock()
        with gpu.current():
            self._handle = c_void_p(ask(c_void_p, "cuModuleLoadData", image))
            self.idle_event = c_void_p(ask(c_void_p, "cuEventCreate", _EVENT_DISABLE_TIMING))
        self._functions: dict[str, int] = {}
        self._variables: dict[str, int] = {}
        self._opted_in: set[str] = set()

    def function(self, symbol: str) -> int:
        if symbol not in self._functions:
            with self.gpu.current():
                handle = ask(c_void_p, "cuModuleGetFunction", self._handle, symbol.encode())
            self._functions[symbol] = handle
        return self._functions[symbol]

    def opt_in_to_shared_memory(self, function: KernelFunction) -> None:
        """Let a kernel use all the shared memory that the card allows a block."""
        if function.symbol not in self._opted_in:
            handle = c_void_p(self.function(function.symbol))
            most = self.gpu.card.limits["shared_per_block"] - function.static_smem
            with self.gpu.current():
                call("cuFuncSetAttribute", handle, _FUNCTION_MAX_DYNAMIC_SHARED_BYTES, most)
            self._opted_in.add(function.symbol)

    def variable(self, symbol: str) -> int:
        if symbol not in self._variables:
            with self.gpu.current():
                address = ask(c_uint64, "cuModuleGetGlobal_v2", None, self._handle, symbol.encode())
            self._variables[symbol] = address
        return self._variables[symbol]

    def unload(self) -> None:
        call("cuEventDestroy_v2", self.idle_event)
        call("cuModuleUnload", self._handle)


_GPUS: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    return _GPUS.get(ordinal) or _GPUS.setdefault(ordinal, Gpu(ordinal))


def current_ordinal() -> int:
    """Return the device of this thread's context, or 0 if it has none."""
    return ask(c_int, "cuCtxGetDevice") if ask(c_void_p, "cuCtxGetCurrent") else 0


def fill(address: int, nbytes: int, byte: int, stream: c_void_p) -> None:
    call("cuMemsetD8Async", c_uint64(address), byte, c_size_t(nbytes), stream)


def copy(destination: int, source: int, nbytes: int, stream: c_void_p) -> None:
    call("cuMemcpyDtoDAsync_v2", c_uint64(destination), c_uint64(source), c_size_t(nbytes), stream)


def write(address: int, data: bytes, stream: c_void_p) -> None:
    """Write bytes with memsets. In a graph, a copy would read the host's memory at each replay."""
    width = 1 if (address | len(data)) % 4 else 4
    for offset in range(0, len(data), width):
        word = c_uint(int.from_bytes(data[offset : offset + width], "little"))
        call(f"cuMemsetD{8 * width}Async", c_uint64(address + offset), word, c_size_t(1), stream)
