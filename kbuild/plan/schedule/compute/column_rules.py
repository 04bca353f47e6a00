"""The rules for a stage that reduces down columns. Its kernels are those of compute_columns.cuh."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import (
    LATE_START_NOTE,
    NEXT_START_MEMBERS,
    PREFETCH_MEMBERS,
    Choices,
    Kernel,
    Launch,
    Limit,
    Rules,
    is_crowded,
    is_power_of_two,
    overridden,
    prefetch_lets,
    split_lets,
    split_limits,
    split_notes,
)
from kbuild.runtime.arithmetic import prev_pow2

_HEADER = "compute_columns.cuh"
_LOADED_REGISTERS = 32  # for the inputs that a thread loads singly at one time
_REGISTERS = 64  # for the inputs and the partial results of a thread that also reduces its row


class _Tile(NamedTuple):
    """A thread loads `vectors` of `width` elements from each of `rows` rows at a time."""

    width: int
    vectors: int
    rows: int
    resident: int  # how many blocks of 512 threads an SM holds
    sm_threads: int  # how many it takes to keep the memory busy
    prefetches: bool = False

    def kernel(self, name: str) -> Kernel:
        tile = f"{self.width}, {self.vectors}, {self.rows}, {self.prefetches}".lower()
        call = f"run_columns<kb::ColumnTile<{tile}>>"
        return Kernel(name, call, "ColumnSchedule", f"512, {self.resident}", _HEADER)


def _tiles(passes: Passes, choices: Choices, is_light: bool, arch: int) -> list[_Tile]:
    """Return the tiles for a vector of columns, for several single ones, and for one.

    Few threads keep columns on an SM, so each has as many loads in flight as its registers allow.
    """
    scalars = passes.registers_for_one(passes.scalar_inputs)
    elements = passes.registers_for_one(passes.held_inputs)
    registers = passes.held_registers + scalars + passes.width * passes.column_bytes // 4
    spread = min(4, passes.width)

    def single_rows(columns: int, most: int) -> int:
        if choices.unroll:
            return max(1, 2 * choices.unroll // columns)
        fitting = _LOADED_REGISTERS // max(1, columns * elements + scalars)
        return min(most, prev_pow2(max(1, fitting)))

    def resident(has_few_results: bool) -> int:
        """From sm_100 on, this code needs more than 64 registers."""
        return 2 if has_few_results and is_light and arch < 100 and not choices.unroll else 1

    most_rows = 8 if is_light and registers <= 12 else 4
    rows = choices.unroll or max(2, passes.vectors_within(most_rows))
    is_shallow = rows * passes.held_registers <= 16 and registers <= 20
    singles_resident = resident(passes.column_bytes <= 16)
    wide_threads = 512 if is_light and elements == 1 and not scalars else 1024
    return [
        _Tile(passes.width, 1, rows, resident(registers <= 20), 1024 if is_shallow else 512),
        _Tile(1, spread, single_rows(spread, 8), singles_resident, wide_threads),
        _Tile(1, 1, single_rows(1, 16), singles_resident, 512 * singles_resident),
    ]


def down_columns(passes: Passes, choices: Choices, arch: int) -> Rules:
    is_light = passes.is_light and not passes.element_stores
    aligned, wide, single = _tiles(passes, choices, is_light, arch)
    spread = wide.vectors
    lets = {
        **_kernel_lets(passes, choices, is_light, spread),
        "deepest": f"""
            {aligned.rows} if $in_vectors else {wide.rows} if $wants_wide else {single.rows}""",
        **_block_lets(is_light, _merges_slowly(passes)),
        "is_wide": "$wants_wide and $lanes % 32 == 0",  # It spaces the columns a warp apart.
        "tiles": "cdiv($cols if $wants_wide and not $is_wide else $units, max(1, $lanes))",
        "merged_together": f"{passes.width} if $in_vectors else {spread} if $is_wide else 1",
        "block_rows": "prev_pow2(max(1, min($threads, 512) // max(1, $lanes)))",
        "sharers": "min($block_rows, $wanted_sharers)",
        "batches": "cdiv($length, $sharers * $deepest)",
        "goal": f"""
            target.sms * (512 if $cols <= 256 and $elements <= 2**20 else
            {aligned.sm_threads} if $in_vectors else
            {wide.sm_threads} if $is_wide else {single.sm_threads}) // max(1, $threads)""",
        # One wave of between one and two blocks for each SM would end unevenly.
        "filling_splits": "$goal // max(1, $group_blocks * $tiles)",
        "wave_splits": "cdiv(6 * target.sms, max(1, $group_blocks * $tiles))",
        "wanted_splits": """
            1 if $batches <= (4 if $is_middling else 2) or $has_tile_for_each_sm
            or $group_blocks * $tiles >= target.sms * (1 if $batches <= 12 else 2) else
            clamp($wave_splits if $filling_splits < 2 and $batches > 12 else $filling_splits,
            1, $batches)""",
    }
    if is_light and not (_merges_slowly(passes) or choices.lets or choices.unroll):
        lets = _with_one_wave(passes, lets)
    if choices.has_fixed_order:
        lets["wanted_sharers"] = "next_pow2(max(1, cdiv($length, 4 * max(1, $splits))))"
        lets["threads"] = "256"
        lets["lanes"] = "max(8, min($threads, 512) // $wanted_sharers)"
    kernels = {
        "$in_vectors": aligned.kernel("aligned_columns"),
        "$is_wide": wide.kernel("wide_odd_columns"),
        "not $in_vectors and not $is_wide": single.kernel("odd_columns"),
    }
    rules = _rules(passes, choices, lets, kernels)
    message = "down columns, `lanes` must be from 1 to 512, and is {$lanes}"
    rules.limits.append(Limit("lanes", "1 <= $lanes <= 512", message))
    return rules


def _merges_slowly(passes: Passes) -> bool:
    """Return whether a merge costs as much as several rows do, as a variance's does."""
    return passes.is_light and passes.column_bytes >= 12


def _kernel_lets(passes: Passes, choices: Choices, is_light: bool, spread: int) -> dict[str, str]:
    """Return the lets that say what a thread takes from a row, which is its `unit`.

    That is a vector of columns, or `spread` single ones if there are many, or else one.
    """
    is_short = f"$length <= {2 * passes.width} or $length <= 48 and $elements <= 2**19"
    if _merges_slowly(passes):
        is_short += " or $elements <= 2**21"
    # Single words already take a cache line for each warp, and a variance is bound by arithmetic.
    if (is_light and passes.width <= 4) or _merges_slowly(passes):
        has_many = "$cols >= 2**16 and $length <= 16 or $cols > 64 and $elements >= 3 * 2**22"
    else:
        has_many = f"""
            $cols >= (2**16 if $length <= 16 else 2**14) or $cols > 64
            and $elements >= ({2**21 if is_light else 2**20} if $cols >= 512 else 2**23)"""
    suits_wide = "true" if is_light else "not $is_short or $length <= 2"
    # Given a split or lanes, even a small array moves in vectors.
    few_elements = 0 if choices.shapes_the_grid else 2**19 if passes.element_stores else 2**20
    return {
        "elements": "$groups * $length * $cols",
        # Short columns have many results, which neighbouring threads should store side by side.
        "is_short": "false" if passes.element_stores else is_short,
        # Single columns also spread a small array over more SMs.
        "in_vectors": f"$aligned and not $is_short and $elements > {few_elements}",
        "has_many_columns": has_many,
        "wants_wide": f"not $in_vectors and $has_many_columns and ({suits_wide})",
        "units": f"""
            max(1, $vectors if $in_vectors else cdiv($cols, {spread}) if $wants_wide else $cols)""",
    }


def _block_lets(is_light: bool, merges_slowly: bool) -> dict[str, str]:
    """Return the lets that shape a block: its `lanes` across a tile, and its `threads`."""
    middling_threads = "(512 if $cols <= 32 * target.sms else 256)" if is_light else "256"
    share = "(8 if $wants_wide else 12)"  # the most rows that a thread takes
    suits_one_batch = "$in_vectors and not $is_small and 16 < $length <= 256"
    if merges_slowly:
        share, suits_one_batch = "(16 if $in_vectors or $wants_wide else 40)", "false"
    return {
        # A small array is spread thinly, so that no thread waits for several loads in turn.
        "most_sharers": "next_pow2(max(1, cdiv($length, 4 if $in_vectors else 8)))",
        "is_small": "$groups * $units * $most_sharers <= 256 * target.sms",
        # In a somewhat larger one, a thread still loads all its rows in one batch.
        "batch_sharers": "next_pow2(max(1, cdiv($length, $deepest)))",
        "is_one_batch": f"""
            {suits_one_batch} and $batch_sharers <= (64 if $elements <= 2**21 else 16)""",
        "wanted_sharers": f"""
            $most_sharers if $is_small else $batch_sharers if $is_one_batch else
            next_pow2(max(1, cdiv($length, {share})))""",
        # In a few megabytes, a block ends a narrow tile's whole length sooner than a split would.
        "narrow_units": "min(next_pow2(cdiv($units, 40)), 2 if $in_vectors else 8)",
        "is_narrow": """
            not $wants_wide and $wanted_sharers >= 64
            and $batch_sharers <= (256 if $in_vectors else 128)
            and $batch_sharers * $narrow_units <= 512
            and $groups * $units <= target.sms * $narrow_units""",
        # The same holds for single columns that are too many for narrow tiles.
        "is_middling": """
            not ($in_vectors or $wants_wide or $is_small)
            and 32 < $length <= 1024 and $cols >= 512 and $elements <= 3 * 2**19""",
        # Tiles of a cache line need no split if there are just enough of them to fill the GPU.
        "has_tile_for_each_sm": """
            $in_vectors and 512 <= $length <= 2**14
            and 7 * target.sms <= $groups * $units <= 8 * target.sms""",
        # In a large array, one tile takes a row that would leave a second one part empty.
        "has_one_tile": """
            $elements >= 2**18 and not ($wants_wide or $is_narrow)
            and $units < (min(2 * $tile_units, 32) if $in_vectors else 64)""",
        # Larger blocks leave fewer partial results to merge. If there is no split, smaller ones
        # leave room for the next kernel's.
        "threads": f"""
            max($batch_sharers * $narrow_units, 256) if $is_narrow else
            {middling_threads} if $is_middling else
            256 if $is_one_batch else 512 if $has_tile_for_each_sm else
            128 if $wanted_sharers <= (32 if $is_small else 2 if $wants_wide else 4) else
            (128 if 64 <= $groups * $units // target.sms < 128 else 256) if $in_vectors else
            512 if $length >= 2**13 and $length * $vectors >= 3 * 2**17
            or $cols < 64 and $length * $cols >= 3 * 2**18 else 256""",
        # Narrow tiles are many, so long columns need less of a split. Wide ones suit the memory.
        "least_units": """
            $narrow_units if $is_narrow else 8 if $has_tile_for_each_sm else
            (4 if $is_small else 32 if $length >= 2048 and $length * $vectors > 2**18 else 8)
            if $in_vectors else
            32 if $wants_wide else 8 if $is_small else
            16 if $is_middling or $cols <= 256 else 32""",
        "most_units": """
            (64 if $length <= 128 else 32) if $in_vectors else 32 if $wants_wide else
            128 if 48 < $length <= 96 and $cols >= 2**15 else
            64 if $length <= 32 or $length > 96 and $cols >= 2**14 else 32""",
        "tile_units": """
            max(1, min($threads, 512) // $batch_sharers) if $is_one_batch and not $is_narrow else
            max(clamp(prev_pow2(max(1, $groups * $units // target.sms)), $least_units, $most_units),
            min($threads, 512) // $wanted_sharers)""",
        "lanes": "$units if $has_one_tile else min(next_pow2($units), $tile_units)",
    }


def _with_one_wave(passes: Passes, lets: dict[str, str]) -> dict[str, str]:
    """Add the case in which there are enough single columns to fill the GPU, with no split."""
    # Wide tiles make fewer blocks, so they are only for many columns, or to save loading a scalar.
    is_plain = len(passes.held_inputs) == 1 and not passes.scalar_inputs
    fewest, most_single = (28, 256) if is_plain else (180, 180)  # for each SM
    own = {
        "sm_columns": "max(1, cdiv($groups * $cols, target.sms))",
        "is_one_wave": f"""
            not $in_vectors and 128 <= $length <= 3072 and 2**22 <= $elements <= 3 * 2**25
            and $cols >= 512 and $sm_columns >= {fewest}""",
        "wave_sharers": "max(4, min(16, (4096 if $wants_wide else 1024) // $sm_columns))",
    }
    one_wave = {
        "wants_wide": f"$sm_columns > {most_single}",
        "wanted_sharers": "prev_pow2($wave_sharers)",
        "threads": "max(256, 32 * $wanted_sharers)",
        "lanes": "$threads // $wanted_sharers",
        "wanted_splits": "1",
    }
    return own | overridden(lets, "$is_one_wave", one_wave)


def along_rows_and_down_columns(passes: Passes, choices: Choices) -> Rules:
    """Its let `fits` says whether a block can hold the row, which the stage needs."""
    vectors = passes.vectors_within(4, _REGISTERS, passes.width * passes.column_bytes // 4)
    element_registers = passes.registers_for_one(passes.held_inputs) + passes.column_bytes // 4
    singles = min(8, prev_pow2(max(1, _LOADED_REGISTERS // element_registers)))
    # Single elements cost so many instructions that they beat a second read only in a single pass
    # over an array that L2 cannot hold.
    has_odd_kernel = passes.count == 1
    suits_singles = "$cols >= 64 and $groups * $length * $cols >= 3 * 2**21"
    # With few rows, two stages spread over more SMs, and the second finds its inputs in L2.
    least_rows = "0" if choices.lets else "9 * target.sms // 2"
    # A block's threads wait for one another in each row, so those with few loads also prefetch.
    prefetches = vectors * passes.held_registers < 32
    tile = _Tile(passes.width, vectors, rows=1, resident=1, sm_threads=512, prefetches=prefetches)
    odd_tile = _Tile(1, singles, rows=1, resident=2, sm_threads=1024, prefetches=True)
    sm_threads = f"{tile.sm_threads} if $aligned else {odd_tile.sm_threads}"
    lets = {
        "units": "$vectors if $aligned else $cols",
        "depth": f"{vectors} if $aligned else {singles}",
        "needed": "max(cdiv($units, $depth), min($units, 8), 1)",
        "lanes": "next_pow2($needed) if $needed <= 32 else round_up($needed, 32)",
        "fits": f"""
            ($aligned or {suits_singles if has_odd_kernel else "false"})
            and $groups * $length >= {least_rows} and 1 < $units <= $lanes * $depth
            and ($lanes % 32 == 0 and $lanes <= 512 or {is_power_of_two("$lanes", 32)})""",
        "in_vectors": "$aligned",
        "tiles": "1",
        "merged_together": f"{passes.width} if $aligned else 1",
        "threads": "256",
        "sharers": """
            max(cdiv(32, $lanes), min(prev_pow2(max(1, min($threads, 512) // $lanes)),
            next_pow2(max(1, cdiv($groups * $length, target.sms)))))""",
        "block_rows": "$sharers",
        "resident": f"target.sms * max(1, ({sm_threads}) // ($lanes * $sharers))",
        "wanted_splits": "max(1, min(cdiv($length, $sharers), $resident // max(1, $groups)))",
    }
    kernels = {"$aligned": tile.kernel("rows_and_columns")}
    if has_odd_kernel:
        kernels["not $aligned"] = odd_tile.kernel("odd_rows_and_columns")
    rules = _rules(passes, choices, lets, kernels)
    note = "a block holds a row, so its reductions and those down the columns share one read"
    return rules._replace(notes=[("true", note), *rules.notes])


def _rules(
    passes: Passes, choices: Choices, own_lets: dict[str, str], kernels: Mapping[str, Kernel]
) -> Rules:
    crowded = is_crowded(passes, "$groups * $length", "$lanes * $block_rows")
    # The merging kernel starts while this one ends, so its blocks must fit beside these.
    leaving_room = "prev_pow2(max(1, 512 * target.sms // max(1, $groups * $cols)))"
    lets = {
        "vectors": f"cdiv($cols, {passes.width})",
        # A GPU holds fewer blocks when they are in clusters.
        "prefers_cluster": """
            $groups * $length * $vectors <= 2**19
            and $group_blocks * $tiles * $wanted_splits * $threads <= 320 * target.sms""",
        **own_lets,
        "group_blocks": "cdiv($groups * $sharers, $block_rows)",
        **split_lets(choices),
        "blocks": "$group_blocks * $tiles * $splits",
        **prefetch_lets(passes, "$groups * $length"),
        "starts_next_late": f"$finish != 'second-kernel' and {crowded}",
        "most_mergers": "64" if choices.has_fixed_order else leaving_room,
        "merge_lanes": """
            32 if $splits <= 32 or $most_mergers <= 16 else
            16 if $splits <= 256 or $most_mergers <= 32 else 8""",
        "mergers": "min(next_pow2(cdiv($splits, 4)), 512 // $merge_lanes, $most_mergers)",
        "merge_rows": "max($mergers, 128 // $merge_lanes)",
    }
    notes = [
        (
            "true",
            "each of {$tiles} tile(s) of columns gets {$splits} block(s), in which {$sharers}"
            " row(s) of {$lanes} threads take turns",
        ),
        ("not $aligned", "the rows are not aligned, so their elements move singly"),
        (
            "$aligned and not $in_vectors",
            "the columns are short or the array is small, so elements move singly",
        ),
        *split_notes(
            choices, "{$group_blocks * $tiles} block(s) cannot keep {target.sms} SMs busy"
        ),
        LATE_START_NOTE,
    ]
    limits = split_limits(choices, "$blocks")
    partials = [*(["$groups"] if passes.domain.groups else []), "$partial_count", "$cols"]
    arrivals = "$group_blocks * $tiles if $finish == 'last-block' else 0"
    return Rules(lets, limits, notes, _launches(passes, kernels), partials, arrivals)


def _launches(passes: Passes, kernels: Mapping[str, Kernel]) -> list[Launch]:
    names = ("groups", "length", "cols", "tiles", "splits", "sharers", "merge")
    schedule = {name: f"${name}" for name in names}
    smem = f"$lanes * $block_rows * $merged_together * {passes.column_bytes}"
    launches = [
        Launch(
            kernel,
            when,
            grid="$blocks",
            block=("$lanes", "$block_rows"),
            schedule=schedule | PREFETCH_MEMBERS | NEXT_START_MEMBERS,
            cluster="$splits if $finish == 'cluster' else 1",
            smem=f"{smem} if $sharers > 1 or $finish == 'cluster' else 0",
        )
        for when, kernel in kernels.items()
    ]
    merge = Launch(
        Kernel("merge_columns", "merge_columns", "ColumnSchedule", "1024, 1", _HEADER),
        when="$finish == 'second-kernel'",
        grid="cdiv($groups * $mergers, $merge_rows) * cdiv($cols, $merge_lanes)",
        block=("$merge_lanes", "$merge_rows"),
        schedule=schedule | {"tiles": "cdiv($cols, $merge_lanes)", "sharers": "$mergers"},
        smem=f"$merge_lanes * $merge_rows * {passes.column_bytes}",
    )
    return [*launches, merge]
