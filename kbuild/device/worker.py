"""A device in a process of its own, so that a fault or a hang costs only one case."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from kbuild.base.errors import KbuildError
from kbuild.base.worker import WorkerLost
from kbuild.device.machine import DeviceProcess, LocalMachine, Machine
from kbuild.device.protocol import Device, DeviceInfo, DeviceLost

D = TypeVar("D", bound=Device)
P = ParamSpec("P")
R = TypeVar("R")


def _info(device: Device) -> DeviceInfo:
    return device.info


class DeviceWorker:
    def __init__(self, kind: str, process: DeviceProcess, is_on_cluster: bool = False) -> None:
        self.kind = kind
        self.is_on_cluster = is_on_cluster
        self._process = process
        self._info: DeviceInfo | None = None
        self._is_retired = False

    @classmethod
    def first(cls, choice: str, machine: Machine | None = None) -> DeviceWorker:
        """Return a machine's first device. `choice` is auto, cuda or cpu. Nothing starts yet."""
        machine = machine or LocalMachine()
        kind = choice
        if choice == "auto":
            kind = "cuda" if machine.has_gpu() else "cpu"
        return cls(kind, machine.process(kind, 0))

    @property
    def name(self) -> str:
        """The device's name, once `info` has been called."""
        return self._info.name if self._info else ""

    def open_ahead(self) -> None:
        """Let the device open while the caller does something else."""
        self._process.open_ahead()

    def info(self) -> DeviceInfo:
        self._info = self._info or self.call(_info)
        return self._info

    def recover(self) -> bool:
        """After the process was lost, return whether a new one has a device of the same model."""
        with contextlib.suppress(KbuildError, WorkerLost):
            if self.call(_info).target == self.info().target:
                return True
        self.retire()
        return False

    def call(
        self, function: Callable[Concatenate[D, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `function(device, ...)` in the device's process.

        A "cuda" device is a TimingDevice, and a "cpu" device is a CountingDevice.
        """
        if self._is_retired:
            raise WorkerLost("the device is closed")
        try:
            result: R = self._process.call(function, args, kwargs)
            return result
        except DeviceLost:
            if self.kind == "cuda":  # the driver does not recover within a process
                self.close()
            raise

    def close(self) -> None:
        """End the process. A later call starts another."""
        self._process.close()

    def retire(self) -> None:
        """End the process for good."""
        self._is_retired = True
        self._process.kill()
        self.close()
