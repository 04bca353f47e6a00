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
        self._has_short_kernels = bool(passes.domain.rows) and not choices.has_fixed_order
        # In rows of two, the loops of several passes would cost more than their work.
        self._has_pair_kernel = self._has_short_kernels and self._holds

        # This is the most short rows that a thread takes if they are aligned.
        most = 2 if self._holds else 4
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
            "rows_per_thread": f"""
                clamp($rows * $lanes // (1024 * target.sms), 1,
                {self._aligned_rows} if $aligned else
                min({4 if passes.merges else 32}, $staged_share * $lanes // max(1, $cols)))
                if $short else 1""",
            "in_pairs": "$short and not $aligned and $cols == 2 and $lanes == 1"
            if self._has_pair_kernel
            else "false",
            "early_blocks": early_blocks(passes, "$rows"),
        }
        if not passes.merges:
            lets["finish"] = "'none'"
        if self._holds:
            lets["held"] = f"""
                not $short and $partial_count == 0 and $part_vectors <= $lanes * {self._vectors}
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
            "goal": f"target.sms * (32 if {has_waves} else 8 if $rows * $vectors > 2**24 else 4)",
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

    def _lanes(self) -> dict[str, str]:
        """Return the lets that decide how many threads of a block share a row."""
        passes, width, vectors = self._passes, self._width, self._vectors
        # `depth` is the vectors that a thread takes. Its fixed cost is that of several, but a small
        # array is spread thinly, so that all the SMs have a part in it.
        shallowest, deepest = "1", str(vectors)
        if passes.merges and not self._holds:
            shallowest, deepest = "4 if $splits > 1 else 2", "8 if $aligned else 16"
        depth = f"clamp(cdiv($rows * $vectors, 768 * target.sms), {shallowest}, {deepest})"
        # Eight lanes load a whole cache line. Holding a row that is not aligned takes a lane for
        # each element of its ends, which in a large array pays only if those have enough to do.
        fills_edge_lanes = f"$vectors >= {4 * width + 4}" if self._holds else "false"
        least = f"""
            32 if $splits > 1 else (8 if $vectors > 20 else 4) if $aligned else
            4 if $depth >= 4 and not {fills_edge_lanes} else {2 * width}"""
        # One warp needs no barrier, but it would wait for a weight's vectors one after another.
        loads_late = passes.held_inputs != passes.vector_inputs
        in_one_warp = f"32 * min({2 if loads_late else '5 if $aligned else 4'}, {vectors})"
        if not passes.merges:
            in_one_warp = "32"  # There is no barrier to save.
        # The next kernel's blocks take whatever room there is, so they spread evenly over the SMs
        # only if all of them fit at once. That matters in a single wave of middling length.
        room = "1024"
        if passes.only_reduces_rows:
            is_middling = "$splits == 1 and 2**20 <= $rows * $vectors <= 3 * 2**20"
            if passes.finds_positions:
                is_middling += " and $aligned"
            room = f"(512 if {is_middling} else 1024)"
        most = (
            f"clamp(prev_pow2(max(1, {room} * target.sms // max(1, $rows * $splits))), 128, 1024)"
        )
        if self._holds:
            fits = f"$part_vectors <= {1024 * vectors}"
            alone = "1024 if $rows * $splits <= target.sms else 512"
            most = f"max(512, cdiv($part_vectors, {vectors})) if {fits} else {alone}"
        if self._choices.has_fixed_order:
            depth, least, most = str(vectors), "32 if $splits > 1 else 1", "512"
        return {
            "depth": depth,
            **self._short_lets(),
            "needed": f"""
                cdiv($part_vectors, $depth) if $part_vectors > {in_one_warp}
                else min(32, cdiv($part_vectors, $depth))""",
            "wanted_lanes": f"""
                $short_lanes if $is_short else
                next_pow2(max($needed, {least})) if $needed <= 32 else
                round_up(min($needed, {most}), 32)""",
            "lanes": "$wanted_lanes",
            "short": f"""
                $is_short and $lanes <= 32
                and $cols <= $lanes * ($short_items if $aligned else {self._staged_items})""",
        }

    def _short_lets(self) -> dict[str, str]:
        """Return the lets that say whether rows are short, and how many lanes then share one."""
        passes, width = self._passes, self._width
        held_items = _SHORT_VECTORS * width
        longest_held = held_items * (4 if passes.merges else 32)
        # In a small array, each further pass through shared memory would add to the latency.
        longest_staged = "256"
        if self._holds:
            longest_staged = f"""
                256 if $rows * $cols >= 2**23 else 160 if $rows * $cols >= 2**18 else {4 * width}"""
        if not self._staged_items:
            longest_staged = "0"
        is_short = (
            f"$splits == 1 and 0 < $cols <= ({longest_held} if $aligned else {longest_staged})"
        )
        # A small array is spread thinly, and a middling one makes several waves of blocks.
        staged_share = f"min({max(1, self._staged_items)}, 32 if $rows * $cols >= 2**23 else 16)"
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
            "staged_share": staged_share,
            "short_items": f"{held_items} if $aligned else {staged_items}",
            "short_lanes": f"min(32, next_pow2(max({least}, cdiv($cols, $short_items))))",
        }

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

        def kernel(name: str, vectors: int, aligned: bool, holds: bool) -> Kernel:
            tile = f"{width}, {vectors}, {aligned}, {holds}".lower()
            return Kernel(name, f"run_rows<kb::RowTile<{tile}>>", "RowSchedule", "1024, 1")

        launches = self._short_launches() if self._has_short_kernels else []
        aligned = kernel("aligned_rows", self._vectors, aligned=True, holds=self._holds)
        # This one needs registers for its loop, its edges and its narrow loads.
        in_flight = self._choices.unroll or passes.vectors_within(4, registers=16)
        looped = kernel("looped_rows", in_flight, aligned=False, holds=False)
        if self._holds:
            odd = kernel("odd_rows", self._vectors, aligned=False, holds=True)
            launches.append(_launch(aligned, "$held and $aligned"))
            launches.append(_launch(odd, "$held and not $aligned"))
            launches.append(_launch(looped, "not $short and not $held"))
        else:
            launches.append(_launch(aligned, "not $short and $aligned"))
            launches.append(_launch(looped, "not $short and not $aligned"))
        for merges in range(1, passes.merges + 1):
            is_split = merges < passes.count
            launches.append(_launch(looped, "$finish == 'second-kernel'", merges, is_split))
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
            ("not $short and not $aligned", "the rows are not aligned, so some loads are narrow"),
        ]
        why_split = "{$rows} row(s) cannot keep {target.sms} SMs busy"
        if self._holds:
            notes += [
                (
                    "$held or $in_pairs or $short and $aligned",
                    f"a row stays in registers for its {passes.count} passes",
                ),
                (
                    "not $held and not $short",
                    f"a row is loaded again for each of its {passes.count} passes, since its"
                    " threads do not hold it",
                ),
            ]
            why_split = "a row is too long for one block, or " + why_split
        return notes + split_notes(self._choices, why_split) if passes.merges else notes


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
