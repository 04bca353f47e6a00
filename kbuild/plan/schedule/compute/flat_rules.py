"""The rules for a stage with no reduction, as in compute_flat.cuh.

What those kernels cannot take, such as an array of over 2^31 vectors, goes to row_rules.py's looped
one. The lowering also gives `$starts_aligned`, which says whether each buffer's start is aligned.
"""

from __future__ import annotations

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import PREFETCH_MEMBERS, Choices, Kernel, Launch, Shortcut

_MOST_THREADS = 512
_VECTORS = 2  # that a thread takes
_ELEMENTS = 4  # that it takes if they move singly
_NOTES = [
    ("$is_flat", "nothing is reduced, so the threads go on from one row to the next"),
    ("$is_flat and $crosses", "the rows are not aligned, so vectors cross their ends"),
    (
        "$is_flat and not ($aligned or $crosses)",
        "the rows are not aligned, so their elements move singly",
    ),
]


def flat(passes: Passes, choices: Choices) -> Shortcut:
    width, vectors = passes.width, passes.vectors_within(_VECTORS)
    is_flat = """
        0 < $cols < (2**30 if $aligned or $crosses else 256) and $units < 2**31
        and $has_small_strides"""
    # A GPU starts about one block in a nanosecond, so each must have enough to do.
    threads = "256 if $crosses or $units_per_thread == 1 else 128"
    if "threads" in choices.lets:
        threads = f"min($threads, {_MOST_THREADS})"
    lets = {
        "crosses": "not $aligned and $dense and $starts_aligned",
        "row_units": "max(1, $vectors if $aligned else $cols)",
        "units": "$rows * $row_units",
        "is_flat": "false" if choices.shapes_the_grid else is_flat,
        "units_per_thread": f"""
            {width} if $crosses else
            clamp(cdiv($units, 1024 * target.sms), 1, {vectors} if $aligned else {_ELEMENTS})""",
        "flat_threads": threads,
        # Where vectors cross the rows' ends, one more block takes the last few elements.
        "flat_blocks": f"""
            cdiv($units, $units_per_thread * $flat_threads)
            + (1 if $crosses and $units % {width} > 0 else 0)""",
    }
    launches = [
        _launch("flat_vectors", f"run_flat<{width}, {vectors}>", "$aligned"),
        _launch("crossing_vectors", f"run_crossing<{width}>", "$crosses"),
        _launch("flat_elements", f"run_flat<1, {_ELEMENTS}>", "not ($aligned or $crosses)"),
    ]
    return Shortcut("$is_flat", "$flat_threads", "$flat_blocks", lets, _NOTES, launches)


def _launch(name: str, call: str, when: str) -> Launch:
    schedule = {let: f"${let}" for let in ("units", "row_units", "units_per_thread")}
    schedule |= PREFETCH_MEMBERS
    schedule["multiplier"] = "2**31 * next_pow2(min($row_units, 2**30)) // $row_units + 1"
    return Launch(
        Kernel(name, call, "FlatSchedule", str(_MOST_THREADS), "compute_flat.cuh"),
        when=f"$is_flat and {when}",
        grid="$flat_blocks",
        block=("$flat_threads", "1"),
        schedule=schedule,
    )
