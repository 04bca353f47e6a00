"""A device in a worker process, so that a fault or a hang costs one case."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from kbuild.base.errors import CannotRun, KbuildError
from kbuild.base.worker import Worker, WorkerLost
from kbuild.build.toolchain.pycuda import PYCUDA_HINT
from kbuild.device.protocol import Device, DeviceInfo, DeviceLost
from kbuild.hardware.detect import driver_is_installed, gpu_present

if TYPE_CHECKING:
    from kbuild.base.ray_cluster import RayWorker

P = ParamSpec("P")
R = TypeVar("R")


@cache
def open_device(kind: str) -> Device:
    """This process's device."""
    if kind == "cpu":
        from kbuild.device.cpu import CpuDevice

        return CpuDevice()
    if not driver_is_installed():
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


class DeviceWorker:
    def __init__(self, choice: str, worker: Worker | RayWorker | None = None) -> None:
        """`choice` is auto, cuda or cpu. Nothing starts until the first call."""
        self.kind = choice if choice != "auto" else "cuda" if gpu_present() else "cpu"
        self.worker = worker or Worker()
        self._info: DeviceInfo | None = None
        self._is_retired = False

    @property
    def name(self) -> str:
        """Known after `info`."""
        return self._info.name if self._info else ""

    def open_ahead(self) -> None:
        """Let the device open while the caller does something else."""
        self.worker.prepare(_try_to_open, self.kind)

    def info(self) -> DeviceInfo:
        self._info = self._info or self.call(_info)
        return self._info

    def recover(self) -> bool:
        """After its worker was lost, whether a new one has a device of the same model."""
        with contextlib.suppress(KbuildError, WorkerLost):
            if self.call(_info).target == self.info().target:
                return True
        self.retire()
        return False

    def call(
        self, function: Callable[Concatenate[Any, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(device, ...)` in the worker."""
        if self._is_retired:
            raise WorkerLost("the device is closed")
        try:
            result: R = self.worker.call(_with_device, self.kind, function, args, kwargs)
            return result
        except DeviceLost:
            if self.kind == "cuda":  # the driver does not recover within a process
                self.close()
            raise

    def close(self) -> None:
        """A later call starts afresh."""
        self.worker.close()

    def retire(self) -> None:
        self._is_retired = True
        self.worker.kill()
        self.close()
