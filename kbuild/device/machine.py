"""Where devices come from. A command is given a Machine, so a test can give it another."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from kbuild.base.errors import CannotRun
from kbuild.base.worker import Worker
from kbuild.build.toolchain.pycuda import PYCUDA_HINT
from kbuild.hardware.detect import driver_is_installed, gpu_present

if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayWorker
    from kbuild.device.protocol import Device


class DeviceProcess(Protocol):
    """A process that holds one device. It starts at the first call, and again after `close`."""

    def open_ahead(self) -> None:
        """Start opening the device, and return at once."""

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Return `function(device, *args, **kwargs)`."""

    def close(self) -> None: ...

    def kill(self) -> None:
        """End it from any thread, so that a call which is waiting fails."""


class Machine(Protocol):
    def has_gpu(self) -> bool: ...

    def process(self, kind: str, index: int) -> DeviceProcess:
        """Return the process for one device. `kind` is "cuda" or "cpu"."""


class LocalMachine:
    def has_gpu(self) -> bool:
        return gpu_present()

    def process(self, kind: str, index: int) -> DeviceProcess:
        if index == 0:  # it sees every GPU, so that it can count them, and uses the first
            return ChildProcess(kind, Worker())
        listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        own = listed[index].strip() if index < len(listed) else str(index)
        return ChildProcess(kind, Worker({"CUDA_VISIBLE_DEVICES": own}))


class ChildProcess:
    """A device in a child interpreter, on this machine or on a node of a Ray cluster."""

    def __init__(self, kind: str, worker: Worker | RayWorker) -> None:
        self._kind = kind
        self._worker = worker

    def open_ahead(self) -> None:
        self._worker.prepare(_try_to_open, self._kind)

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return self._worker.call(_call_with_device, self._kind, function, args, kwargs)

    def close(self) -> None:
        self._worker.close()

    def kill(self) -> None:
        self._worker.kill()


@cache
def _open_device(kind: str) -> Device:
    """Return this process's device."""
    if kind == "cpu":
        # Parsing PTX makes millions of objects that live on, and frequent collections find nothing.
        gc.set_threshold(20_000)
        from kbuild.device.cpu import CpuDevice

        return CpuDevice()
    if not driver_is_installed():
        problem = "this machine has no NVIDIA GPU"
        if gpu_present():
            problem = "the NVIDIA driver (libcuda.so.1) cannot be loaded"
        raise CannotRun(problem, hint="see `kbuild doctor`, or use --device cpu")
    try:
        from kbuild.device.cuda.device import CudaDevice
    except ImportError as error:
        message = f"the GPU needs pycuda, which cannot be imported: {error}"
        raise CannotRun(message, hint=PYCUDA_HINT) from None
    return CudaDevice()


def _call_with_device(kind: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(_open_device(kind), *args, **kwargs)


def _try_to_open(kind: str) -> None:
    with contextlib.suppress(Exception):  # a later call reports it
        _open_device(kind)
