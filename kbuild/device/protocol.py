"""The protocol that every device follows."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kbuild.base.errors import CheckFailed
from kbuild.device.program import Program
from kbuild.hardware.target import Target

Array = np.ndarray[Any, Any]


class KernelFault(CheckFailed):
    """A kernel did something that no right kernel does."""


class DeviceLost(KernelFault):
    """A fault after which the device is of no more use to this process."""


class TimedOut(DeviceLost):
    """A kernel did not end."""


@dataclass(frozen=True)
class DeviceInfo:
    kind: str
    name: str
    target: Target | None  # None if the device can stand in for any
    visible: int = 1  # how many such devices the machine shows


class Session(Protocol):
    """A program's buffers on a device. `clean` scratch starts as zeros."""

    def write(self, name: str, array: Array) -> None:
        """Copy in an array of the buffer's dtype and shape, with any strides."""

    def read(self, name: str) -> Array: ...

    def poison(self, names: list[str], byte: int) -> None:
        """Fill these buffers, and whatever lies around all of them, with `byte`."""

    def run(self, time_limit: float) -> None:
        """Clear the `zero` buffers, and make every launch. Raises KernelFault."""


class Device(Protocol):
    info: DeviceInfo

    def open(self, program: Program) -> AbstractContextManager[Session]: ...


def as_bytes(array: Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """The row-major bytes of `array`, which must have this dtype and shape."""
    if array.dtype != dtype or array.shape != shape:
        raise ValueError(f"expected {dtype}{list(shape)}, got {array.dtype}{list(array.shape)}")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
