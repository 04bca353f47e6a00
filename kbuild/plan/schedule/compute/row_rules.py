"""The rules for a stage that works along rows.

Its kernels are those of compute_rows.cuh and compute_short_rows.cuh.
"""

from __future__ import annotations

from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import (
    Choices,
    Kernel,
    Launch,
    Limit,
    Notes,
    Rules,
    early_blocks,
    is_power_of_two,
    split_lets,
    split_limits,
    split_notes,
)

_SHORT_VECTORS = 2  # that a thread takes from each short row that is aligned
_SINGLE_ITEMS = 4  # that a thread takes from a row of a small array that is not aligned
_LEAN_VECTORS = 4  # A thread that holds no more than these needs few registers.
_STAGING_BYTES = 160  # of shared memory for each thread, for short rows that are not


def along_rows(passes: Passes, choices: Choices) -> Rules:
    return _RowRules(passes, choices).rules()


class _RowRules:
    def __init__(self, passes: Passes, choices: Choices) -> None:
        self._passes = passes
        self._choices = choices
        self._width = passes.width
        # With several passes, a thread keeps its share of the row in registers. It then takes a
        # large share, so that a block can be small.
        self._holds = passes.count > 1
        most = 8 if self._holds or (passes.only_reduces_rows and passes.is_light) else 4
        self._vectors = choices.unroll or passes.vectors_within(most)
        # The kernel for rows that are not aligned needs registers for its edges and narrow loads.
        self._odd_vectors = choices.unroll or passes.vectors_within(4, registers=16)
        self._aligned_items = _SHORT_VECTORS * self._width  # for each thread of a short row
        self._has_single_kernel = self._width > 1 and not choices.has_fixed_order
        self._has_short_kernels = bool(passes.domain.rows) and not choices.has_fixed_order
        # In rows of two, the loops of several passes would cost more than their work.
        self._has_pair_kernel = self._has_short_kernels and self._holds

        # This is the most short rows that a thread takes if they are aligned.
        most = 2 if self._holds or passes.finds_positions else 4
        self._aligned_rows = max(1, passes.vectors_within(_SHORT_VECTORS * most) // _SHORT_VECTORS)
        sizes = [passes.program.buffers[name].dtype.size for name in passes.own_buffers]
        self._staged_bytes = sum(sizes)  # for each element
        self._staged_items = min(32, _STAGING_BYTES // max(1, self._staged_bytes))

    def rules(self) -> Rules:
        passes = self._passes
        lets = {
            "vectors": f"cdiv($cols, {self._width})",
            **self._wanted_splits(),
            **split_lets(self._choices, may_use_last_block=not self._holds),
            "part_vectors": "$vectors if $splits == 1 else round_up(cdiv($vectors, $splits), 8)",
            "chunk": f"$part_vectors * {self._width}",
            **self._lanes(),
            "threads": "128",
            "block_rows": """
                1 if $splits > 1 else
                max(1, (min($threads, 256) if $short else $threads) // max(1, $lanes))""",
            "rows_per_thread": self._rows_per_thread(),
            "in_pairs": "$short and not $aligned and $cols == 2 and $lanes == 1"
            if self._has_pair_kernel
            else "false",
            "early_blocks": early_blocks(passes, "$rows"),
        }
        if not passes.merges:
            lets["finish"] = "'none'"
        if self._holds:
            lets["held"] = f"""
                not ($short or $singly) and $partial_count == 0
                and $part_vectors <= $lanes * {self._vectors}
                and ($aligned or $lanes >= {2 * self._width})"""
        reducers = len(passes.row_reducers)
        partials = [*([str(reducers)] if reducers > 1 else []), "$rows", "$partial_count"]
        arrivals = "$rows if $finish == 'last-block' else 0"
        return Rules(lets, self._limits(), self._notes(), self._launches(), partials, arrivals)

    def _wanted_splits(self) -> dict[str, str]:
        vectors = self._vectors
        if not self._passes.merges:
            wanted = f"max(1, cdiv($vectors, 128 * min($depth, {vectors})))"
            return {"wanted_splits": wanted, "prefers_cluster": "false"}
        # Several waves of small blocks end more evenly, but very few rows would be slow to merge.
        has_waves = "false" if self._holds else "$rows >= 8 and $rows * $vectors >= 2**22"
        lets = {
            "covers_gpu": """
                10 * $rows >= 8 * target.sms and ($vectors < 2**17 or $rows >= 8 * target.sms)""",
            "has_waves": has_waves,
            "goal": """
                target.sms * ((16 if $aligned else 32) if $has_waves else
                8 if $rows * $vectors > 2**24 else 4)""",
            "spread": """
                max(1, cdiv($cols, 2**30),
                1 if $covers_gpu else min(cdiv($vectors, 1024), $goal // max(1, $rows)))""",
        }
        if not self._holds:
            # With little to compute, a quarter of the SMs end sooner than all would with a merge.
            longest_whole = "2048"
            if self._passes.is_light:
                longest_whole = "(28_000 if 4 * $rows >= target.sms else 2048)"
            return lets | {
                # A cluster saves a launch, but a GPU holds fewer blocks when they are in clusters.
                "prefers_cluster": """
                    $max_cluster > 1 and $rows * $vectors <= 700_000
                    and ($vectors <= 3072 * $max_cluster
                    or 3 * $rows * $max_cluster >= target.sms)""",
                "wanted_splits": f"""
                    1 if $vectors <= {longest_whole} else
                    min($spread, $max_cluster) if $prefers_cluster else $spread""",
            }
        return lets | {
            "holding_splits": f"""
                1 if $covers_gpu and $vectors <= {512 * vectors} else
                next_pow2(max(1, cdiv($vectors, {256 * vectors})))""",
            "idle_splits": """
                1 if $vectors <= 1024 else
                min(next_pow2(cdiv($vectors, 512)),
                prev_pow2(max(1, target.sms // max(1, $rows))))""",
            "prefers_cluster": f"$vectors <= {1024 * vectors} * $max_cluster",
            "wanted_splits": """
                min(max($holding_splits, $idle_splits), $max_cluster) if $prefers_cluster
                else $spread""",
        }

    def _depth_lets(self) -> dict[str, str]:
        """Return the lets that decide how many vectors a thread takes, which is its `depth`.

        A thread's fixed cost is that of several vectors, but a small array is spread thinly, so
        that all the SMs have a part in it.
        """
        vectors = self._vectors
        if self._choices.has_fixed_order:
            return {"depth": str(vectors)}
        spread = "cdiv($rows * $vectors, 768 * target.sms)"
        if not self._passes.merges:
            return {"depth": f"clamp({spread}, 1, {vectors} if $aligned else {self._odd_vectors})"}
        if self._holds:
            is_large = "$rows * $vectors >= 2**22"
            shallowest = "1"
            deepest = f"{vectors} if $is_large or $splits > 1 else {min(vectors, _LEAN_VECTORS)}"
        else:
            is_large = "$rows * $vectors > 3 * 2**20"
            shallowest = "4 if $splits > 1 else 2"
            deepest = "8 if $aligned or not $is_large else 12 if $splits > 1 else 16"
        return {
            "is_large": is_large,
            # With `room` lanes for each row, the next kernel's blocks fit beside these and start
            # early. If only some did, the others would crowd onto the first SMs to finish.
            "sm_rows": "max(1, cdiv($rows, target.sms))",
            "share": f"""
                1024 if 2 * $rows <= target.sms else
                max(1, {768 if self._holds else 512} // $sm_rows)""",
            "room": "prev_pow2($share) if $share < 32 else $share // 32 * 32",
            "depth": f"""
                clamp({spread} if $is_large or $splits > 1 else cdiv($vectors, $room),
                {shallowest}, {deepest})""",
        }

    def _lanes(self) -> dict[str, str]:
        """Return the lets that decide how many threads of a block share a row."""
        vectors = self._vectors
        # One warp needs no barrier, but it would wait for a weight's vectors one after another.
        in_one_warp = "32"
        if self._passes.merges and self._passes.held_inputs == self._passes.vector_inputs:
            odd_vectors = vectors if self._holds else self._odd_vectors
            in_one_warp = f"32 * (min(5, {vectors}) if $aligned else min(4, {odd_vectors}))"
        return {
            **self._depth_lets(),
            **self._single_lets(),
            **self._short_lets(),
            "needed": f"""
                $single_lanes if $is_single else
                cdiv($part_vectors, $depth) if $part_vectors > {in_one_warp}
                else min(32, cdiv($part_vectors, $depth))""",
            "wanted_lanes": f"""
                $short_lanes if $is_short and not $is_single else
                next_pow2(max($needed, {self._least_lanes()})) if $needed <= 32 else
                round_up($needed if $is_single else min($needed, {self._most_lanes()}), 32)""",
            "lanes": "$wanted_lanes",
            "singly": f"$is_single and $cols <= $lanes * {_SINGLE_ITEMS}",
            "short": f"""
                $is_short and not $singly and $lanes <= 32 and
                $cols <= $lanes * ({self._aligned_items} if $aligned else {self._staged_items})""",
        }

    def _least_lanes(self) -> str:
        if self._choices.has_fixed_order:
            return "32 if $splits > 1 else 1"
        # Eight lanes load a whole cache line. Four would also store many sectors in halves if a
        # row has an odd number of vectors.
        needs_eight = "$vectors > 20"
        if self._passes.element_stores:
            needs_eight += " or $vectors > 8 and $vectors % 2 == 1"
        # Holding a row that is not aligned takes a lane for each element of its ends, which in a
        # large array pays only if those have enough to do.
        edge_lanes = 2 * self._width
        fills_edge_lanes = f"$vectors >= {edge_lanes + 4}" if self._holds else "false"
        is_deep = f"$depth >= {4 if self._passes.merges else 2}"
        return f"""
            1 if $is_single else 32 if $splits > 1 else (8 if {needs_eight} else 4) if $aligned
            else 4 if {is_deep} and not {fills_edge_lanes} else {edge_lanes}"""

    def _most_lanes(self) -> str:
        if self._choices.has_fixed_order:
            return "512"
        if self._holds:
            fits = f"$partial_count == 0 and $part_vectors <= {1024 * self._vectors}"
            alone = "1024 if $rows * $splits <= target.sms else 512"
            return f"max(512, cdiv($part_vectors, {self._vectors})) if {fits} else {alone}"
        filling = "prev_pow2(max(1, 1024 * target.sms // max(1, $rows * $splits)))"
        least = "256 if $splits > 1 and $has_waves else 128" if self._passes.merges else "128"
        most = f"clamp({filling}, {least}, 1024)"
        if not self._passes.only_reduces_rows:
            return most
        # A few rows for each SM make one wave, which leaves room for the next kernel. More rows
        # make several waves of blocks that end quickly.
        is_middling = "$splits == 1 and not $is_large"
        if self._passes.finds_positions:
            is_middling += " and $aligned"
        in_one_wave = "$room if $aligned else max($room, 24 // $sm_rows * 32)"
        return f"(({in_one_wave}) if $sm_rows <= 3 else 1024) if {is_middling} else {most}"

    def _single_lets(self) -> dict[str, str]:
        """Return the lets that say whether a thread takes single elements in place of vectors.

        That is quicker in a small array whose rows are not aligned, since their ends then need no
        care. If the rows are tiny, the array may be somewhat larger.
        """
        if not self._has_single_kernel:
            return {"is_single": "false", "single_lanes": "1"}
        lanes = f"next_pow2(max(1, cdiv($cols, {_SINGLE_ITEMS})))"
        if self._passes.merges:
            tiny_cols, tiny_threads = _SINGLE_ITEMS, 5 * 2**15 if self._holds else 2**19
        else:
            tiny_cols, tiny_threads = 2 * _SINGLE_ITEMS, 2**20
        longest = 64 if self._holds else 1024 * _SINGLE_ITEMS
        suits = f"0 < $cols <= {longest}"
        if self._has_pair_kernel:
            suits += " and $cols != 2"
        return {
            "is_single": f"""
                not $aligned and $splits == 1 and {suits}
                and $rows * {lanes} <= ({tiny_threads} if $cols <= {tiny_cols} else 2**17)""",
            "single_lanes": f"""
                cdiv($cols, 2 if $cols <= 64 and $rows * $cols <= 2**16 else {_SINGLE_ITEMS})""",
        }

    def _short_lets(self) -> dict[str, str]:
        """Return the lets that say whether rows are short, and how many lanes then share one."""
        passes, width = self._passes, self._width
        longest_held = self._aligned_items * (4 if passes.merges else 32)
        longest_staged = self._longest_staged()
        is_short = (
            f"$splits == 1 and 0 < $cols <= ({longest_held} if $aligned else {longest_staged})"
        )
        # A small array is spread thinly, and a middling one makes several waves of blocks.
        held_items = str(self._aligned_items)
        if self._holds:
            held_items = f"({width} if $depth == 1 else {held_items})"
        most_staged = max(1, self._staged_items)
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
        return {
            "is_short": is_short if self._has_short_kernels else "false",
            "staged_share": f"min({most_staged}, 32 if $rows * $cols >= 3 * 2**19 else 16)",
            "short_items": f"{held_items} if $aligned else {staged_items}",
            "short_lanes": f"min(32, next_pow2(max({least}, cdiv($cols, $short_items))))",
        }

    def _longest_staged(self) -> str:
        """The trip through shared memory costs the most for small elements and several passes."""
        if not self._staged_items:
            return "0"
        if self._holds:
            return "88 if $rows * $cols >= 2**21 else 64"
        if self._width <= 4:
            return "256"
        return "256 if $rows * $cols >= 2**22 else 64" if self._passes.merges else "32"

    def _rows_per_thread(self) -> str:
        waves = "$rows * $lanes // (1024 * target.sms)"
        staged_waves, most = waves, "8"
        if self._passes.merges:
            staged_waves = "cdiv($rows * $lanes, 1024 * target.sms)"
            most = "4 if $rows * $lanes >= 2**21 or $cols <= 3 else 2"
        return f"""
            1 if not $short else clamp({waves}, 1, {self._aligned_rows}) if $aligned else
            max(1, min({staged_waves}, {most}, $staged_share * $lanes // max(1, $cols)))"""

    def _limits(self) -> list[Limit]:
        is_in_warp = f"$splits == 1 and {is_power_of_two('$lanes', 32)}"
        return [
            *split_limits(self._choices, "$rows * $splits"),
            Limit(
                "lanes",
                f"$lanes % 32 == 0 and 0 < $lanes <= 1024 or {is_in_warp}",
                "`lanes` must be a multiple of 32 up to 1024, or with no split a smaller power of"
                " two, and is {$lanes}",
            ),
            Limit(
                "splits",
                "$chunk < 2**31",
                "a block takes under 2**31 elements, and this split gives it {$chunk}",
            ),
        ]

    def _launches(self) -> list[Launch]:
        width, passes = self._width, self._passes
        launches = self._short_launches() if self._has_short_kernels else []
        if self._has_single_kernel:
            single = _kernel("single_rows", 1, _SINGLE_ITEMS, aligned=True, holds=True)
            launches.append(_launch(single, "$singly"))
        looped = _kernel("looped_rows", width, self._odd_vectors, aligned=False, holds=False)
        if self._holds:
            launches += self._held_launches()
            launches.append(_launch(looped, "not ($short or $singly or $held)"))
        else:
            aligned = _kernel("aligned_rows", width, self._vectors, aligned=True, holds=False)
            launches.append(_launch(aligned, "not $short and $aligned"))
            launches.append(_launch(looped, "not ($short or $singly or $aligned)"))
        for merges in range(1, passes.merges + 1):
            is_split = merges < passes.count
            launches.append(_launch(looped, "$finish == 'second-kernel'", merges, is_split))
        return launches

    def _held_launches(self) -> list[Launch]:
        sizes = [("", self._vectors, "$held")]
        if self._vectors > _LEAN_VECTORS:
            is_lean = f"($splits == 1 and $vectors <= $lanes * {_LEAN_VECTORS})"
            sizes = [
                ("lean_", _LEAN_VECTORS, f"$held and {is_lean}"),
                ("", self._vectors, f"$held and not {is_lean}"),
            ]
        launches = []
        for prefix, vectors, when in sizes:
            aligned = _kernel(f"{prefix}aligned_rows", self._width, vectors, True, holds=True)
            odd = _kernel(f"{prefix}odd_rows", self._width, vectors, False, holds=True)
            launches.append(_launch(aligned, f"{when} and $aligned"))
            launches.append(_launch(odd, f"{when} and not $aligned"))
        return launches

    def _short_launches(self) -> list[Launch]:
        tile = f"{self._width}, {_SHORT_VECTORS}, {self._aligned_rows}, true"
        held = Kernel("short_rows", f"run_short_rows<{tile}>", "RowSchedule", "256, 3")
        launches = [_launch(held, "$short and $aligned")]
        is_staged = "$short and not $aligned"
        if self._has_pair_kernel:
            pairs = Kernel("pair_rows", "run_short_rows<2, 1, 4, false>", "RowSchedule", "256, 3")
            launches.append(_launch(pairs, "$in_pairs"))
            is_staged += " and not $in_pairs"
        if self._staged_items:
            staged = Kernel("short_odd_rows", "run_staged_rows", "RowSchedule", "256, 4")
            elements = "round_up($block_rows * $rows_per_thread * $cols, 16)"
            smem = f"{elements} * {self._staged_bytes} + {16 * len(self._passes.own_buffers)}"
            launches.append(_launch(staged, is_staged)._replace(smem=smem))
        return launches

    def _notes(self) -> Notes:
        passes = self._passes
        notes = [
            (
                "$short",
                "rows of {$cols} are short, so {$lanes} lane(s) of a warp take {$rows_per_thread}"
                " at a time",
            ),
            ("not $short and $splits == 1", "each row gets {$lanes} threads of one block"),
            (
                "$splits > 1",
                "each row gets {$splits} blocks of {$lanes} threads, {$chunk} elements apiece",
            ),
            (
                "$short and not $aligned and not $in_pairs",
                "the rows are not aligned, so they pass through shared memory",
            ),
            ("$singly", "the array is small and its rows are not aligned, so elements move singly"),
            (
                "not ($short or $singly or $aligned)",
                "the rows are not aligned, so some loads are narrow",
            ),
        ]
        why_split = "{$rows} row(s) cannot keep {target.sms} SMs busy"
        if self._holds:
            notes += [
                (
                    "$held or $singly or $in_pairs or $short and $aligned",
                    f"a row stays in registers for its {passes.count} passes",
                ),
                (
                    "not ($held or $singly or $short)",
                    f"a row is loaded again for each of its {passes.count} passes, since its"
                    " threads do not hold it",
                ),
            ]
            why_split = "a row is too long for one block, or " + why_split
        return notes + split_notes(self._choices, why_split) if passes.merges else notes


def _kernel(name: str, width: int, vectors: int, aligned: bool, holds: bool) -> Kernel:
    tile = f"{width}, {vectors}, {aligned}, {holds}".lower()
    return Kernel(name, f"run_rows<kb::RowTile<{tile}>>", "RowSchedule", "1024, 1")


def _launch(kernel: Kernel, when: str, merges_before: int = 0, is_split: bool = True) -> Launch:
    parts = "$splits" if is_split else "1"
    names = ("rows", "cols", "chunk", "rows_per_thread", "merge", "partial_count")
    schedule = {name: f"${name}" for name in names}
    schedule |= {"is_dense": "$dense", "parts": parts, "merges_before": str(merges_before)}
    schedule["early_blocks"] = "0" if merges_before else "$early_blocks"
    grid = f"cdiv($rows, $block_rows * $rows_per_thread) * {parts}"
    lanes = "$lanes" if is_split else "min(round_up(cdiv($splits, 4), 32), $lanes)"
    cluster = "$splits if $finish == 'cluster' else 1"
    return Launch(kernel, when, grid, (lanes, "$block_rows"), schedule, cluster)
