"""Find out whether this machine has an NVIDIA GPU, without pycuda.

The driver's bindings are imported only when they are needed, since most compiles never ask.
"""

from __future__ import annotations

import contextlib
from functools import cache
from pathlib import Path

from kbuild.hardware.target import Arch

_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"


def driver_is_installed() -> bool:
    """Return whether the driver's library loads, even if it then fails to start."""
    from kbuild.runtime import driver
    from kbuild.runtime.errors import DeviceError

    try:
        driver.library()
    except DeviceError as error:
        return not isinstance(error.__context__, OSError)
    return True


@cache
def local_arch() -> Arch | None:
    """Return the architecture of the first GPU, if the driver can reach one."""
    from kbuild.runtime import driver
    from kbuild.runtime.errors import DeviceError

    try:
        return Arch(driver.describe(0).arch)
    except (DeviceError, AttributeError):  # A stub of the library may lack functions.
        return None


def gpu_present() -> bool:
    """Return whether there is a card, usable or not."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
            if is_nvidia and (device / "class").read_text().startswith(_DISPLAY_PCI_CLASS):
                return True
    return local_arch() is not None
