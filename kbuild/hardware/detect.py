"""Whether this machine has an NVIDIA GPU, found without pycuda."""

from __future__ import annotations

import contextlib
import ctypes
from functools import cache
from pathlib import Path

from kbuild.hardware.target import Arch

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


@cache
def local_arch() -> Arch | None:
    """The architecture of the first GPU, if the driver can reach one."""
    cuda = driver()
    major, minor = ctypes.c_int(), ctypes.c_int()
    if cuda is None or not hasattr(cuda, "cuInit") or cuda.cuInit(0):
        return None
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, 0)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, 0)
    return Arch(10 * major.value + minor.value) if major.value else None


def gpu_present() -> bool:
    """Whether there is a card, usable or not."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            is_nvidia = (device / "vendor").read_text().strip() == "0x10de"
            if is_nvidia and (device / "class").read_text().startswith("0x03"):
                return True
    return local_arch() is not None
