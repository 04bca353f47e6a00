"""Make a failing case small."""

from __future__ import annotations

import time
from collections.abc import Callable

from kbuild.measure.verify.trials import Trial
from kbuild.runtime.rounding import round_up

_MOST_SECONDS = 20
_NEARBY_SIZES = 64  # how many consecutive sizes are tried to find one that `require` allows


def shrink(failed: Trial, run: Callable[[Trial], Trial]) -> Trial | None:
    """Bisect each dimension in turn, and return a smaller trial that fails too, if any."""
    smallest = failed
    deadline = time.monotonic() + _MOST_SECONDS
    for name in failed.recipe.dimensions:
        low = 1  # the sizes below this are taken to pass
        while low < (high := _size(smallest, name)) and time.monotonic() < deadline:
            # Most faults show on a tiny shape, so grow from the bottom before bisecting.
            size = min(2 * low - 1, (low + high) // 2)
            candidate = _first_allowed(smallest, name, size, high)
            if candidate is None:
                low = size + 1
            elif (tried := run(candidate)).is_wrong:
                smallest = tried
            else:
                low = _size(candidate, name) + 1
    return None if smallest is failed else smallest


def _size(trial: Trial, dimension: str) -> int:
    assert trial.program
    return int(trial.program.plan.values[dimension])


def _first_allowed(trial: Trial, dimension: str, least: int, limit: int) -> Trial | None:
    """Return `trial`, not yet run, at a size from `least` to below `limit` that can be planned."""
    aligned = [round_up(least, 2**bits) for bits in range(least.bit_length() + 8)]
    for size in sorted({*range(least, least + _NEARBY_SIZES), *aligned}):
        if size >= limit:
            break
        candidate = trial.vary({**(trial.case or {}), dimension: size})
        if candidate.program:
            return candidate
    return None
