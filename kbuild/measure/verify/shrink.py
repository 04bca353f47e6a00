"""Make a failing case small."""

from __future__ import annotations

import time
from collections.abc import Callable

from kbuild.measure.verify.trials import Trial
from kbuild.runtime.rounding import round_up

_MOST_SECONDS = 20
_NUDGES = 64  # sizes tried above a candidate, for one that `require` allows


def shrink(failed: Trial, run: Callable[[Trial], Trial]) -> Trial | None:
    """A smaller trial that fails too, if one is found. Each dimension is bisected in turn."""
    best, deadline = failed, time.monotonic() + _MOST_SECONDS
    for name in failed.recipe.dimensions:
        low = 1  # the sizes below this are taken to pass
        while (
            best.program
            and low < (high := int(best.program.plan.values[name]))
            and time.monotonic() < deadline
        ):
            # Most faults show on a tiny shape, so grow from the bottom before bisecting.
            size = min(2 * low - 1, (low + high) // 2)
            rounded = [round_up(size, 2**bits) for bits in range(size.bit_length() + 8)]
            sizes = sorted(n for n in {*range(size, size + _NUDGES), *rounded} if n < high)
            candidates = (failed.vary({**best.program.plan.case, name: n}) for n in sizes)
            tried = next((run(trial) for trial in candidates if trial.program), None)
            if tried and tried.is_wrong:
                best = tried
            else:
                low = 1 + (
                    int(tried.program.plan.values[name]) if tried and tried.program else size
                )
    return None if best is failed else best
