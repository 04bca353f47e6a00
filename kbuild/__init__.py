"""Build, verify and benchmark CUDA kernel packages from TOML recipes."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["ArgumentError", "DeviceError", "KbuildError", "Kernel", "load"]

if TYPE_CHECKING:
    from kbuild.base.errors import KbuildError
    from kbuild.deliver.load import load
    from kbuild.runtime.kernel import Kernel
    from kbuild.runtime.work import ArgumentError, DeviceError


def __getattr__(name: str) -> Any:
    """The Python API is imported on first use, so that the command line starts without it."""
    if name not in __all__:
        raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
    return getattr(importlib.import_module("kbuild.deliver.load"), name)
