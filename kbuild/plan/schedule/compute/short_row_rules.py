"""The rules for rows so short that a few lanes of a warp take each, as in compute_short_rows.cuh.

Aligned rows stay in registers as vectors. Any others either stay there as pairs or single elements,
which these rules call `narrow`, or are `staged` in shared memory.
"""

from __future__ import annotations

from typing import NamedTuple

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import Kernel, Notes
from kbuild.runtime.arithmetic import prev_pow2

_HEADER = "compute_short_rows.cuh"
_ALIGNED_VECTORS = 2  # that a thread takes from each row
_NARROW_REGISTERS = 48  # for the inputs and the pointers of a thread's narrow rows
_STAGING_BYTES = 160  # of shared memory for each thread


class ShortKernel(NamedTuple):
    kernel: Kernel
    when: str
    smem: str = "0"


class _Tile(NamedTuple):
    """A thread makes up to `loads` of `width` elements from each of up to `rows` rows."""

    width: int
    loads: int
    rows: int

    def kernel(self, name: str) -> Kernel:
        call = f"run_short_rows<{self.width}, {self.loads}, {self.rows}>"
        return Kernel(name, call, "RowSchedule", "256, 3", _HEADER)


class ShortRowRules:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._holds = passes.count > 1
        most = 2 if self._holds or passes.finds_positions else 4
        rows = passes.vectors_within(_ALIGNED_VECTORS * most) // _ALIGNED_VECTORS
        self._aligned = _Tile(passes.width, _ALIGNED_VECTORS, max(1, rows))
        self._aligned_items = _ALIGNED_VECTORS * passes.width  # for each thread

        sizes = [passes.program.buffers[name].dtype.size for name in passes.own_buffers]
        self._staged_bytes = sum(sizes)  # for each element
        self._staged_items = min(32, _STAGING_BYTES // max(1, self._staged_bytes))
        self._narrow = {"short_single_rows": self._narrow_tile(1, loads=4, most_rows=4)}
        if passes.has_pairs:
            # An instruction takes its time even if no lane needs it, so there are two sizes.
            # With many buffers, the gain is not worth the time to compile a second kernel.
            if self._narrow_tile(2, loads=4, most_rows=4).rows == 4:
                self._narrow["short_two_pair_rows"] = _Tile(2, loads=2, rows=4)
            self._narrow["short_pair_rows"] = self._narrow_tile(2, loads=4, most_rows=2)
        elif passes.is_light_reduction and not passes.has_small_elements:
            self._narrow["short_word_rows"] = self._narrow_tile(1, loads=8, most_rows=2)
            self._staged_items = 0  # That kernel is always as quick.

    def _narrow_tile(self, width: int, loads: int, most_rows: int) -> _Tile:
        passes = self._passes
        pointers = 2 * len(passes.own_buffers)
        registers = loads * passes.registers_for_one(passes.held_inputs) + pointers
        rows = prev_pow2(max(1, _NARROW_REGISTERS // max(1, registers)))
        return _Tile(width, loads, min(rows, most_rows))

    def narrow_lets(self) -> dict[str, str]:
        """Return the lets that say whether rows that are not aligned suit narrow loads.

        Those take more instructions than vectors do, but no trip through shared memory.
        """
        passes = self._passes
        most_loads = max(tile.loads for tile in self._narrow.values())
        moves_words = "$narrow_width == 2" if passes.has_small_elements else "true"
        # A staged row would load a weight for each element, and a reduction has no stores to gain.
        words_are_quicker, few_elements = "$cols > 88", "2**20"
        if passes.merges_rows_slowly and passes.element_stores:
            few_elements = "(2**20 if $cols > 32 else 2**18)"  # A staged row needs fewer lanes.
        elif passes.merges_rows_slowly and self._staged_items:
            words_are_quicker, few_elements = "false", "2**18"
        elif passes.only_reduces_rows:
            words_are_quicker = "true"
        elif passes.shared_inputs:
            words_are_quicker = "($cols > 64 or 5 * $cols >= 3 * next_pow2($cols))"
            few_elements = "(5 * 2**20 if $narrow_width == 1 else 2**21)"
        return {
            "narrow_width": "2 if $aligned_pairs else 1" if passes.has_pairs else "1",
            "narrow_items": f"{most_loads} * $narrow_width",
            "wants_narrow": f"""
                not $aligned and $splits == 1 and 0 < $cols <= 32 * $narrow_items
                and ($cols <= 4 or $rows * $cols <= {few_elements}
                or {moves_words} and {words_are_quicker})""",
        }

    def lane_lets(self) -> dict[str, str]:
        """Return the lets that say whether rows are short, and how many lanes then share one."""
        passes, width = self._passes, self._passes.width
        longest_aligned = 4 * self._aligned_items
        # A small array is spread thinly, and a middling one makes several waves of blocks.
        aligned_items = str(self._aligned_items)
        if self._holds:
            aligned_items = f"({width} if $depth == 1 else {aligned_items})"
        fewest = 4 if self._holds else 6
        staged_items = f"min(max({fewest}, $rows * $cols // (448 * target.sms)), $staged_share)"
        # Neighbouring lanes must store neighbouring vectors, or a sector is written twice.
        # A search for a position is also quicker in two lanes.
        least = "1"
        if passes.element_stores or passes.finds_positions:
            least = f"2 if $aligned and $cols > {width} else 1"
        # Rows of three or seven vectors end within a sector, so one instruction stores each whole.
        if passes.element_stores and self._holds:
            least = f"$vectors if $aligned and $vectors in (3, 7) else {least}"
        # For the same reason, twice the lanes take pairs if that leaves few of them idle.
        narrow_items = "$narrow_items"
        if passes.element_stores and passes.has_pairs:
            fills_lanes = "$cols <= 64 and 4 * $cols >= 3 * next_pow2($cols)"
            narrow_items = f"(4 if {fills_lanes} else $narrow_items)"
        return {
            "is_short": f"""
                $wants_narrow or $splits == 1 and not $is_single and
                0 < $cols <= ({longest_aligned} if $aligned else {self._longest_staged()})""",
            "staged_share": f"""
                min({max(1, self._staged_items)}, 32 if $rows * $cols >= 3 * 2**19 else 16)""",
            "short_items": f"""
                {aligned_items} if $aligned else
                {narrow_items} if $wants_narrow else {staged_items}""",
            "short_lanes": f"min(32, next_pow2(max({least}, cdiv($cols, $short_items))))",
        }

    def _longest_staged(self) -> str:
        """The trip through shared memory costs the most for small elements and several passes."""
        if not self._staged_items:
            return "0"
        if self._holds and (self._passes.element_stores or not self._passes.merges_rows_slowly):
            return "88 if $rows * $cols >= 2**21 else 64"
        if self._passes.width <= 4:
            return "256"
        return "256 if $rows * $cols >= 2**22 else 128"

    def kernel_lets(self) -> dict[str, str]:
        """Return the lets that follow from `$lanes`, which a knob may have set."""
        passes = self._passes
        waves = "$rows * $lanes // (1024 * target.sms)"
        staged_waves = "cdiv($rows * $lanes, 1024 * target.sms)"
        most_staged = "4 if $rows * $lanes >= 2**21 else 2"
        # The first of the narrow kernels that can hold the row takes it.
        numbers, most_rows = "", ""
        for number, tile in enumerate(self._narrow.values(), 1):
            fits = f"$narrow_width == {tile.width} and $cols <= $lanes * {tile.width * tile.loads}"
            numbers += f"{number} if {fits} else "
            most_rows += f"{tile.rows} if $narrow_kernel == {number} else "
        one_row_threads = 600 if passes.shared_inputs or passes.only_reduces_rows else 1100
        return {
            "narrow_kernel": f"0 if not $wants_narrow or $lanes > 32 else {numbers}0",
            "short": f"""
                $narrow_kernel > 0 or $is_short and $lanes <= 32 and
                $cols <= $lanes * ({self._aligned_items} if $aligned else {self._staged_items})""",
            "staged": "$short and not $aligned and $narrow_kernel == 0",
            "narrow_rows": f"""
                min({most_rows}1, 1 if $rows * $lanes <= {one_row_threads} * target.sms else
                2 if $rows * $lanes <= 5000 * target.sms else 4)""",
            "rows_per_thread": f"""
                1 if not $short else $narrow_rows if $narrow_kernel > 0 else
                clamp({waves}, 1, {self._aligned.rows}) if $aligned else
                max(1, min({staged_waves}, {most_staged},
                $staged_share * $lanes // max(1, $cols)))""",
        }

    def kernels(self) -> list[ShortKernel]:
        kernels = [ShortKernel(self._aligned.kernel("short_rows"), "$short and $aligned")]
        for number, (name, tile) in enumerate(self._narrow.items(), 1):
            kernels.append(ShortKernel(tile.kernel(name), f"$narrow_kernel == {number}"))
        if self._staged_items:
            staged = Kernel("short_odd_rows", "run_staged_rows", "RowSchedule", "256, 4", _HEADER)
            elements = "round_up($block_rows * $rows_per_thread * $cols, 16)"
            smem = f"{elements} * {self._staged_bytes} + {16 * len(self._passes.own_buffers)}"
            kernels.append(ShortKernel(staged, "$staged", smem))
        return kernels

    def notes(self) -> Notes:
        return [
            (
                "$short",
                "rows of {$cols} are short, so {$lanes} lane(s) of a warp take {$rows_per_thread}"
                " at a time",
            ),
            ("$staged", "the rows are not aligned, so they pass through shared memory"),
            (
                "$narrow_kernel > 0",
                "the rows are not aligned, so each load takes {$narrow_width} element(s)",
            ),
        ]
