"""In a command, any error from the driver means that the device is lost."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kbuild.device.protocol import DeviceLost, LostToMisalignedAccess
from kbuild.runtime.driver import DriverError


@contextlib.contextmanager
def as_device_lost() -> Iterator[None]:
    """This is a context manager, and a decorator too."""
    try:
        yield
    except DriverError as error:
        message = f"the driver reported {error.code_name}: {error.description}"
        if error.code_name == "CUDA_ERROR_MISALIGNED_ADDRESS":
            raise LostToMisalignedAccess(message) from None
        raise DeviceLost(message) from None
