"""The rules for columns that stay in a few threads' registers, as in compute_short_columns.cuh.

The stage sees its buffers transposed, so `$rows` counts the columns, and `$cols` is their length.
`$inner` is how many of those columns lie side by side.
"""

from __future__ import annotations

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import (
    BULK_PREFETCH_MEMBERS,
    LATE_START_NOTE,
    NEXT_START_MEMBERS,
    Choices,
    Kernel,
    Launch,
    Rules,
    bulk_prefetch_lets,
    is_crowded,
)
from kbuild.plan.schedule.compute.tiny_row_rules import (
    SUITS_TINY_ROWS,
    tiny_row_launch,
    tiny_row_lets,
)
from kbuild.runtime.arithmetic import prev_pow2

_HEADER = "compute_short_columns.cuh"
_REGISTERS = 32  # for a thread's inputs
_MOST_THREADS = 512
_MOST_SHARERS = _MOST_THREADS // 32


def short_columns(passes: Passes, choices: Choices) -> Rules:
    """Its let `fits` says whether the stage runs, and `sharers` how many threads hold a column."""
    fours = prev_pow2(max(1, _REGISTERS // (4 * passes.registers_for_one(passes.held_inputs) or 4)))
    fits = f"""
        $is_tiny or 0 < $cols and $sharers <= {_MOST_SHARERS} and $rows < 2**31
        and $has_small_strides and $smem <= 48 * 1024 and ($inner >= 16 or $inner == $rows)
        and not ({_suits_general_kernels(passes)})"""
    # Rows of 64 threads store whole cache lines more often.
    threads = f"{_MOST_THREADS} if $sharers > 4 else 256" if passes.element_stores else "256"
    inputs = len(passes.held_inputs)
    thread_bytes = len(passes.row_reducers) * passes.partial_bytes
    crowded = is_crowded(passes, "$rows", "$lanes * $sharers")
    lets = {
        "is_tiny": SUITS_TINY_ROWS,
        **tiny_row_lets(passes),
        "fewest_sharers": f"1 if $cols < {4 * fours + 4} else cdiv($cols, {4 * fours})",
        # A small array is spread thinly, as long as all its threads fit on the GPU at once. The
        # smallest also leave room for the next kernel's, which would else crowd onto a few SMs.
        "filling_sharers": f"""
            prev_pow2(max(1, 512 * target.sms // max(1, $rows)))
            if $rows * $cols * {inputs} <= 12_000 * target.sms else 1024 * target.sms // $rows""",
        "wanted_sharers": f"""
            max($fewest_sharers, min(cdiv($cols, 8), $filling_sharers, {_MOST_SHARERS}))""",
        "part_length": """
            $cols if $wanted_sharers == 1 else round_up(cdiv($cols, $wanted_sharers), 4)""",
        "sharers": "max(1, cdiv($cols, max(1, $part_length)))",
        "fits": "false" if choices.lets else fits,
        "threads": threads,
        "lanes": "prev_pow2(max(32, $threads // $sharers))",
        "smem": f"0 if $sharers == 1 else $lanes * $sharers * {thread_bytes}",
        "blocks": "$tiny_blocks if $is_tiny else cdiv($rows, $lanes)",
        "starts_next_late": f"not $is_tiny and {crowded}",
        **bulk_prefetch_lets(passes, "$rows"),
    }
    call = f"run_short_columns<{fours}>"
    schedule = {"columns": "$rows", "length": "$cols", "part_length": "$part_length"}
    launch = Launch(
        Kernel("short_columns", call, "ShortColumnSchedule", str(_MOST_THREADS), _HEADER),
        when="not $is_tiny",
        grid="$blocks",
        block=("$lanes", "$sharers"),
        schedule=schedule | BULK_PREFETCH_MEMBERS | NEXT_START_MEMBERS,
        smem="$smem",
    )
    launches = [tiny_row_launch(passes, "tiny_columns"), launch]
    note = "columns of {$cols} are short, so each stays in the registers of {$sharers} thread(s)"
    notes = [("true", note), LATE_START_NOTE]
    return Rules(lets, [], notes, launches, partials=["0"], arrivals="0")


def _suits_general_kernels(passes: Passes) -> str:
    """With one pass, those may be quicker down the longer columns of a large array."""
    if passes.count > 1:
        return "false"
    reasons = ["$inner % 8 == 0"]  # They then load vectors.
    if passes.is_light and not passes.element_stores and passes.partial_bytes < 12:
        # These take them one wave. A thread there loads a row's weight once for several columns.
        is_long, least = ("true", 180) if passes.shared_inputs else ("$cols > 288", 64)
        fills_the_gpu = f"$inner >= 512 and {least} * target.sms < $rows <= 1024 * target.sms"
        reasons.append(f"{is_long} and {fills_the_gpu}")
        if not passes.has_small_elements:
            reasons.append("$inner >= 512 and $rows * $cols >= 2**24")
    return f"$cols >= 128 and $rows * $cols >= 2**22 and ({' or '.join(reasons)})"
