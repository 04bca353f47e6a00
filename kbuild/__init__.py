"""Build, verify and benchmark CUDA kernel packages from TOML recipes."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["ArgumentError", "DeviceError", "KbuildError", "Kernel", "load"]

if TYPE_CHECKING:
    from kbuild.base.errors import KbuildError
    from kbuild.deliver.load import load
    from kbuild.runtime.errors import ArgumentError, DeviceError
    from kbuild.runtime.kernel import Kernel

_DEFINED_IN = {
    "ArgumentError": "kbuild.runtime.errors",
    "DeviceError": "kbuild.runtime.errors",
    "KbuildError": "kbuild.base.errors",
    "Kernel": "kbuild.runtime.kernel",
    "load": "kbuild.deliver.load",
}


def __getattr__(name: str) -> Any:
    """The Python API is imported on first use, so that the command line starts without it."""
    if name not in _DEFINED_IN:
        raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINED_IN[name]), name)
