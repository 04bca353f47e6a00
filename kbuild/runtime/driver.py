"""The CUDA driver through ctypes, which needs nothing installed and is quick to call."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from kbuild.runtime.dtypes import DTYPES
from kbuild.runtime.work import Card, DeviceError, Launch, TensorMap

TENSOR_MAP_BYTES = 128
_LIMITS = {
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
_MAJOR, _MINOR, _HAS_CLUSTERS = 75, 76, 120
_COOPERATIVE, _CLUSTER, _OVERLAP, _CARVEOUT = 2, 4, 6, 14
_MOST_DYNAMIC_SHARED, _RELAXED_CAPTURE, _NO_TIMING, _L2_PROMOTION_256B = 8, 2, 2, 3
_MAP_TYPES = ("u8", "u16", "u32", "i32", "u64", "i64", "f16", "f32", "f64", "bf16")


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("count", c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DeviceError("the NVIDIA driver (libcuda.so.1) cannot be loaded") from None
    if status := cuda.cuInit(0):
        raise DeviceError(f"the NVIDIA driver cannot start: error {status}")
    return cuda


def failure(name: str, status: int) -> DeviceError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, byref(text))
    return DeviceError(f"{name} failed: {(text.value or b'').decode()} (error {status})")


def call(name: str, *args: object) -> None:
    if status := getattr(library(), name)(*args):
        raise failure(name, status)


def ask(kind: Any, name: str, *args: object, last: bool = False) -> int:
    """What a function of the driver writes through its first, or `last`, argument."""
    answer = kind()
    call(name, *((*args, byref(answer)) if last else (byref(answer), *args)))
    return int(answer.value or 0)


def describe(ordinal: int) -> Card:
    device, name = ask(c_int, "cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)

    def attribute(number: int) -> int:
        return ask(c_int, "cuDeviceGetAttribute", number, device)

    limits = {key: attribute(number) for key, number in _LIMITS.items()}
    limits["max_cluster"] = 8 if attribute(_HAS_CLUSTERS) else 1
    return Card(name.value.decode(), 10 * attribute(_MAJOR) + attribute(_MINOR), limits)


def launch_config(launch: Launch, is_first: bool) -> LaunchConfig:
    wanted = {
        _CLUSTER: launch.cluster * (launch.cluster != (1, 1, 1)),
        _COOPERATIVE: (1,) * launch.cooperative,
        _OVERLAP: (1,) * (launch.overlap and not is_first),  # never with the caller's own work
        _CARVEOUT: (launch.carveout,) * (launch.carveout >= 0),
    }
    given = [_Attribute(key, value) for key, value in wanted.items() if value]
    attributes = (_Attribute * len(given))(*given)
    return LaunchConfig((*launch.grid, *launch.block, launch.smem), None, attributes, len(given))


def map_type(dtype: str) -> int:
    """The type matters only to copies that reduce, so integers that have none borrow one."""
    return _MAP_TYPES.index(dtype if dtype in _MAP_TYPES else f"u{8 * DTYPES[dtype].size}")


def encode_tensor_map(view: TensorMap, address: int) -> bytes:
    size, rank, kind = DTYPES[view.dtype].size, len(view.shape), map_type(view.dtype)
    sizes = view.shape[::-1]
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_BYTES
    call(
        "cuTensorMapEncodeTiled",
        *(c_void_p(start), kind, rank, c_void_p(address), (c_uint64 * rank)(*sizes)),
        (c_uint64 * rank)(*(size * math.prod(sizes[: axis + 1]) for axis in range(rank))),
        *((c_uint * rank)(*view.box[::-1]), (c_uint * rank)(*[1] * rank), 0),
        *((0, 32, 64, 128).index(view.swizzle), _L2_PROMOTION_256B, 0),
    )
    return ctypes.string_at(start, TENSOR_MAP_BYTES)


class Module:
    def __init__(self, image: bytes, card: Card) -> None:
        self._handle, self._card = c_void_p(ask(c_void_p, "cuModuleLoadData", image)), card
        # Calls that set the module's variables take turns, and this is when the last one ends.
        self.lock, self.idle = (
            threading.Lock(),
            c_void_p(ask(c_void_p, "cuEventCreate", _NO_TIMING)),
        )

    def function(self, launch: Launch) -> c_void_p:
        found = c_void_p(ask(c_void_p, "cuModuleGetFunction", self._handle, launch.symbol.encode()))
        if launch.smem + launch.static_smem > 48 << 10:
            most = self._card.limits["shared_per_block"] - launch.static_smem
            call("cuFuncSetAttribute", found, _MOST_DYNAMIC_SHARED, most)
        return found

    def variable(self, symbol: str) -> int:
        return ask(c_uint64, "cuModuleGetGlobal_v2", None, self._handle, symbol.encode())


class Gpu:
    """One card, in the primary context that torch, CuPy and JAX share."""

    def __init__(self, ordinal: int) -> None:
        self.card = describe(ordinal)
        self.context = ask(c_void_p, "cuDevicePrimaryCtxRetain", ask(c_int, "cuDeviceGet", ordinal))
        self._modules: dict[bytes, Module] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Within this, even a thread that is capturing a graph may load and allocate."""
        mode = c_int(_RELAXED_CAPTURE)
        call("cuCtxPushCurrent_v2", c_void_p(self.context))
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            call("cuThreadExchangeStreamCaptureMode", byref(mode))
            ask(c_void_p, "cuCtxPopCurrent_v2")

    def module(self, image: bytes) -> Module:
        found = self._modules.get(image)
        return found or self._modules.setdefault(image, Module(image, self.card))


_GPUS: dict[int, Gpu] = {}


def gpu(ordinal: int) -> Gpu:
    return _GPUS.get(ordinal) or _GPUS.setdefault(ordinal, Gpu(ordinal))


def current_ordinal() -> int:
    return ask(c_int, "cuCtxGetDevice") if ask(c_void_p, "cuCtxGetCurrent") else 0


def clear(address: int, nbytes: int, stream: c_void_p) -> None:
    call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(nbytes), stream)


def write(address: int, data: bytes, stream: c_void_p) -> None:
    """As fills, since in a graph a copy would read the host's memory at each replay."""
    width = 1 if (address | len(data)) % 4 else 4
    for offset in range(0, len(data), width):
        word = c_uint(int.from_bytes(data[offset : offset + width], "little"))
        call(f"cuMemsetD{8 * width}Async", c_uint64(address + offset), word, c_size_t(1), stream)
