"""The exceptions that a call raises."""

from __future__ import annotations


class ArgumentError(TypeError, ValueError):
    """A call's arguments do not fit the recipe."""


class DeviceError(RuntimeError):
    """The GPU cannot be used, or its driver reported an error."""
