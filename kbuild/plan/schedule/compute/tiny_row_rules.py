"""The rules for rows of fewer than eight elements, as in compute_tiny_rows.cuh."""

from __future__ import annotations

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import (
    BULK_PREFETCH_MEMBERS,
    Choices,
    Kernel,
    Launch,
    Shortcut,
)

SUITS_TINY_ROWS = "0 < $cols < 8 and $rows < 2**31 and $has_small_strides"
_REGISTERS = 16  # A thread takes four rows if their inputs fit in these, and otherwise two.


def tiny_rows(passes: Passes, choices: Choices) -> Shortcut:
    is_tiny = "false" if choices.shapes_the_grid else f"{SUITS_TINY_ROWS} and not $aligned"
    return Shortcut(
        when="$is_tiny",
        threads="$tiny_threads",
        blocks="$tiny_blocks",
        lets={"is_tiny": is_tiny, **tiny_row_lets(passes)},
        notes=[("$is_tiny", "rows of {$cols} are so short that one thread takes each")],
        launches=[tiny_row_launch(passes, "tiny_rows")],
    )


def _elements_in_registers(passes: Passes) -> int:
    own_inputs = [name for name in passes.held_inputs if not passes.is_shared(name)]
    return _REGISTERS // max(1, passes.registers_for_one(own_inputs))


def tiny_row_lets(passes: Passes) -> dict[str, str]:
    most_rows = f"4 if 4 * $cols <= {_elements_in_registers(passes)} else 2"
    return {
        "tiny_threads": "256 if $rows > 256 * target.sms else 128",
        "tiny_rows_per_thread": f"clamp(cdiv($rows, 1024 * target.sms), 1, {most_rows})",
        "tiny_blocks": "cdiv($rows, $tiny_threads * $tiny_rows_per_thread)",
    }


def tiny_row_launch(passes: Passes, name: str) -> Launch:
    """It runs if the stage's let `is_tiny` holds."""
    call = f"run_tiny_rows<{_elements_in_registers(passes)}>"
    schedule = {"rows": "$rows", "cols": "$cols", "rows_per_thread": "$tiny_rows_per_thread"}
    return Launch(
        Kernel(name, call, "TinyRowSchedule", "256", "compute_tiny_rows.cuh"),
        when="$is_tiny",
        grid="$tiny_blocks",
        block=("$tiny_threads", "1"),
        schedule=schedule | BULK_PREFETCH_MEMBERS,
    )
