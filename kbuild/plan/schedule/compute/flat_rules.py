"""The rules for a stage with no reduction, as in compute_flat.cuh.

What those kernels cannot take, such as an array of over 2^31 vectors, goes to row_rules.py's looped
one. The lowering also gives `$starts_aligned`, which says whether each buffer's start is aligned.
"""

from __future__ import annotations

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import PREFETCH_MEMBERS, Kernel, Launch, Notes

MOST_FLAT_THREADS = 512
_VECTORS = 2  # that a thread takes
_ELEMENTS = 4  # that it takes if they move singly


class FlatRules:
    def __init__(self, passes: Passes) -> None:
        self._width = passes.width
        self._vectors = passes.vectors_within(_VECTORS)

    def lets(self) -> dict[str, str]:
        return {
            "crosses": "not $aligned and $dense and $starts_aligned",
            "row_units": "max(1, $vectors if $aligned else $cols)",
            "units": "$rows * $row_units",
            "wants_flat": """
                0 < $cols < (2**30 if $aligned or $crosses else 256) and $units < 2**31
                and $has_small_strides""",
            "short": "$wants_flat and $splits == 1 and $lanes == 1",  # Knobs may say otherwise.
            "units_per_thread": f"""
                {self._width} if $crosses else
                clamp(cdiv($units, 1024 * target.sms), 1,
                {self._vectors} if $aligned else {_ELEMENTS})""",
            # A GPU starts about one block in a nanosecond, so each must have enough to do.
            "threads": "256 if $wants_flat and ($crosses or $units_per_thread == 1) else 128",
            # Where vectors cross the rows' ends, one more block takes the last few elements.
            "flat_blocks": f"""
                cdiv($units, $units_per_thread * $block_rows)
                + (1 if $crosses and $units % {self._width} > 0 else 0)""",
        }

    def launches(self) -> list[Launch]:
        names = ("units", "row_units", "units_per_thread")
        schedule = {name: f"${name}" for name in names} | PREFETCH_MEMBERS
        schedule["multiplier"] = "2**31 * next_pow2(min($row_units, 2**30)) // $row_units + 1"
        kernels = [
            ("flat_vectors", f"run_flat<{self._width}, {self._vectors}>", "$aligned"),
            ("crossing_vectors", f"run_crossing<{self._width}>", "$crosses"),
            ("flat_elements", f"run_flat<1, {_ELEMENTS}>", "not ($aligned or $crosses)"),
        ]
        return [
            Launch(
                Kernel(name, call, "FlatSchedule", str(MOST_FLAT_THREADS), "compute_flat.cuh"),
                when=f"$short and {when}",
                grid="$blocks",
                block=("$block_rows", "1"),
                schedule=schedule,
            )
            for name, call, when in kernels
        ]

    def notes(self) -> Notes:
        return [
            ("$short", "nothing is reduced, so the threads go on from one row to the next"),
            ("$short and $crosses", "the rows are not aligned, so vectors cross their ends"),
            (
                "$short and not ($aligned or $crosses)",
                "the rows are not aligned, so their elements move singly",
            ),
        ]
