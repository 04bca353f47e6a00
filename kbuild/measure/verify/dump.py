"""Save the arrays of one launch, for `verify --dump`."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kbuild.base.files import replace_file
from kbuild.device.protocol import Array


def save_arrays(path: Path, groups: Mapping[str, Mapping[str, Array]]) -> None:
    """Write an .npz file whose keys are a group and a buffer, such as "got.y"."""
    arrays: dict[str, Any] = {
        f"{group}.{name}": _portable(array)
        for group, members in groups.items()
        for name, array in members.items()
    }
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    replace_file(path, packed.getvalue())


def _portable(array: Array) -> Array:
    """`np.load` knows neither bf16 nor fp8, and f32 holds both exactly."""
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
