"""A device in a worker process, so that a fault or a hang costs one case."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar

from kbuild.device.base import Device, DeviceInfo, DeviceLost
from kbuild.device.detect import driver, gpu_present
from kbuild.errors import CannotRun
from kbuild.toolchain.pycuda import PYCUDA_HINT
from kbuild.worker import Worker

P = ParamSpec("P")
R = TypeVar("R")


@cache
def open_device(kind: str) -> Device:
    """This process's device."""
    if kind == "cpu":
        from kbuild.device.cpu import CpuDevice

        return CpuDevice()
    if driver() is None:
        problem = (
            "the NVIDIA driver (libcuda.so.1) cannot be loaded"
            if gpu_present()
            else "this machine has no NVIDIA GPU"
        )
        raise CannotRun(problem, hint="see `kbuild doctor`, or use --device cpu")
    try:
        from kbuild.device.cuda import CudaDevice
    except ImportError as error:
        raise CannotRun(
            f"the GPU needs pycuda, which cannot be imported: {error}", hint=PYCUDA_HINT
        ) from None
    return CudaDevice()


def _with_device(kind: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(open_device(kind), *args, **kwargs)


def _try_to_open(kind: str) -> None:
    with contextlib.suppress(Exception):  # a later call reports it
        open_device(kind)


def _info(device: Device) -> DeviceInfo:
    return device.info


class Remote:
    def __init__(self, choice: str) -> None:
        """`choice` is auto, cuda or cpu. Nothing starts until the first call."""
        self.kind = choice if choice != "auto" else "cuda" if gpu_present() else "cpu"
        self.name = ""  # known after `info`
        self._worker = Worker()

    def open_ahead(self) -> None:
        """Let the device open while the caller does something else."""
        self._worker.prepare(_try_to_open, self.kind)

    def info(self) -> DeviceInfo:
        info = self.call(_info)
        self.name = info.name
        return info

    def call(
        self, function: Callable[Concatenate[Any, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(device, ...)` in the worker."""
        try:
            result: R = self._worker.call(_with_device, self.kind, function, args, kwargs)
            return result
        except DeviceLost:
            if self.kind == "cuda":  # the driver does not recover within a process
                self.close()
            raise

    def close(self) -> None:
        self._worker.close()
