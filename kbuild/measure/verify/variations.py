"""Cases that kbuild adds for a recipe's strides, optional buffers and defaults."""

from __future__ import annotations

import math

from kbuild.plan.config import Config
from kbuild.recipe.expr import Value
from kbuild.recipe.model import Arg

_SMALL = 1 / 16  # a default below this, such as an epsilon, has too little effect to be seen
_VISIBLE = 0.1875


def other_values(scalar: Arg, config: Config) -> list[Value]:
    """Return values to try in place of a scalar's default, the safest first.

    They are near the default or between it and 0, so that a probability stays one.
    """
    default = scalar.default
    dtype = config.dtype(scalar)
    if default is None or scalar.name in config.recipe.dimensions:
        return []
    if dtype.kind == "bool":
        return [not default]
    if dtype.kind != "float":
        return [default - 1, default + 1] if default > 1 else [default + 1, default - 1]
    if not math.isfinite(default):
        return [math.copysign(0.75, default)]
    near: list[Value] = [0.75 * default, 1.5 * default] if default else []
    return [math.copysign(_VISIBLE, default), *near] if abs(default) < _SMALL else near
