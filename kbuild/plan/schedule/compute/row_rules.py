"""The rules for a stage that works along rows, as in compute_rows.cuh.

short_row_rules.py has those for rows that only a few lanes take, tiny_row_rules.py for rows that
one thread takes, and flat_rules.py for a stage with no reduction.
"""

from __future__ import annotations

from kbuild.plan.schedule.compute.flat_rules import flat
from kbuild.plan.schedule.compute.passes import Passes
from kbuild.plan.schedule.compute.rules import (
    LATE_START_NOTE,
    NEXT_START_MEMBERS,
    PREFETCH_MEMBERS,
    Choices,
    Kernel,
    Launch,
    Limit,
    Notes,
    Rules,
    is_crowded,
    is_power_of_two,
    prefetch_lets,
    split_lets,
    split_limits,
    split_notes,
)
from kbuild.plan.schedule.compute.short_row_rules import ShortRowRules
from kbuild.plan.schedule.compute.tiny_row_rules import tiny_rows

_SINGLE_ITEMS = 4  # that a thread takes from a row of a small array that is not aligned
# If the rows are not aligned, an SM holds this many threads of a mere sum or extreme of words, and
# of any other light reduction of one input.
_MERE_THREADS, _LIGHT_THREADS = 1536, 1280
_LEAN_VECTORS = 4  # A thread that holds no more than these needs few registers.


def along_rows(passes: Passes, choices: Choices, is_first_stage: bool) -> Rules:
    general = _RowRules(passes, choices, is_first_stage).rules()
    if passes.is_elementwise:
        return flat(passes, choices).ahead_of(general)
    if passes.has_tiny_rows and not choices.has_fixed_order:
        return tiny_rows(passes, choices).ahead_of(general)
    return general


class _RowRules:
    def __init__(self, passes: Passes, choices: Choices, is_first_stage: bool) -> None:
        self._is_first_stage = is_first_stage
        self._passes = passes
        self._choices = choices
        self._width = passes.width
        # With several passes, a thread keeps its share of the row in registers. It then takes a
        # large share, so that a block can be small.
        self._holds = passes.count > 1
        most = 8 if self._holds or passes.is_light_reduction else 4
        self._vectors = choices.unroll or passes.vectors_within(most)
        # The kernel for rows that are not aligned needs registers for its edges and narrow loads.
        odd_registers = 32 if passes.only_reduces_rows else 16
        self._odd_vectors = choices.unroll or passes.vectors_within(4, odd_registers)
        # The flat kernels leave so few shapes that the looped one can take them all.
        self._only_loops = passes.is_elementwise
        self._has_single_kernel = not (self._holds or choices.has_fixed_order or self._only_loops)
        has_short_kernels = passes.domain.rows and passes.merges and not choices.has_fixed_order
        self._short = ShortRowRules(passes) if has_short_kernels else None
        self._is_mere_in_words = passes.is_mere_reduction and not passes.has_small_elements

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
            "block_threads": "min($threads, 256) if $short else $threads",
            "block_rows": "1 if $splits > 1 else max(1, $block_threads // max(1, $lanes))",
            "blocks": "cdiv($rows, $block_rows * $rows_per_thread) * $splits",
            **prefetch_lets(passes, "$rows"),
            "starts_next_late": self._starts_next_late(),
            "is_brief": "false" if self._is_first_stage else "$blocks <= 8",
        }
        if not passes.merges:
            lets["finish"] = "'none'"
        if self._holds:
            lets["held"] = f"""
                not $short and $partial_count == 0
                and $part_vectors <= $lanes * {self._vectors}
                and ($aligned or $lanes >= {2 * self._width})"""
        reducers = len(passes.row_reducers)
        partials = [*([str(reducers)] if reducers > 1 else []), "$rows", "$partial_count"]
        arrivals = "$rows if $finish == 'last-block' else 0"
        return Rules(lets, self._limits(), self._notes(), self._launches(), partials, arrivals)

    def _starts_next_late(self) -> str:
        if not self._passes.only_reduces_rows:
            return "false"
        sm_threads = (
            f"(1024 if $aligned else {_MERE_THREADS})" if self._is_mere_in_words else "1024"
        )
        crowded = is_crowded(self._passes, "$rows", "$lanes * $block_rows", sm_threads)
        return f"not ($short or $singly) and $splits == 1 and {crowded}"

    def _wanted_splits(self) -> dict[str, str]:
        vectors = self._vectors
        if not self._passes.merges:
            wanted = f"max(1, cdiv($vectors, 128 * min($depth, {vectors})))"
            return {"wanted_splits": wanted, "prefers_cluster": "false"}
        # With one pass, several waves of small blocks end more evenly than one wave does.
        sm_blocks = "32 if not $aligned and $rows * $vectors >= 2**22 else 16"
        least_part = 1024  # in vectors
        if self._holds:
            sm_blocks, least_part = "8 if $rows * $vectors > 2**24 else 4", 512
        lets = {
            "covers_gpu": """
                10 * $rows >= 8 * target.sms and ($vectors < 2**17 or $rows >= 8 * target.sms)""",
            "goal": f"target.sms * ({sm_blocks})",
            "spread": f"""
                max(1, cdiv($cols, 2**30),
                1 if $covers_gpu else min(cdiv($vectors, {least_part}), $goal // max(1, $rows)))""",
        }
        if not self._holds:
            return lets | self._one_pass_splits()
        return lets | {
            "holding_splits": f"""
                1 if $covers_gpu and $vectors <= {512 * vectors} else
                next_pow2(max(1, cdiv($vectors, {256 * vectors})))""",
            "idle_splits": """
                1 if $vectors <= 1024 else
                min(next_pow2(cdiv($vectors, 512)),
                prev_pow2(max(1, target.sms // max(1, $rows))))""",
            # A few clusters would leave so many SMs idle that a second read of the rows is quicker.
            "prefers_cluster": f"""
                $vectors <= min({1024 * vectors} * $max_cluster, 11_000 * ($rows + 1))""",
            "wanted_splits": """
                min(max($holding_splits, $idle_splits), $max_cluster) if $prefers_cluster
                else $spread""",
        }

    def _one_pass_splits(self) -> dict[str, str]:
        # With little to compute, a quarter of the SMs end sooner than all would with a merge.
        longest_whole, cluster_part = "2048", "3072"
        if self._passes.is_light:
            longest_whole = "(28_000 if 4 * $rows >= target.sms else 2048)"
        if self._passes.is_mere_reduction:
            cluster_part = "(7168 if $rows > 1 else 3072)"
        return {
            "has_few_rows": "5 * $rows <= target.sms",
            # A cluster saves a launch, but a GPU holds fewer blocks when they are in clusters.
            "prefers_cluster": f"""
                $max_cluster > 1 and $rows * $vectors <= (2**18 if $has_few_rows else 450_000)
                and ($vectors <= {cluster_part} * $max_cluster
                or 3 * $rows * $max_cluster >= target.sms)""",
            # A few small blocks for each SM would spread unevenly, so each gets one large block.
            "has_block_for_each_sm": """
                $has_few_rows and not $prefers_cluster
                and 1024 * target.sms < $rows * $vectors <= 5120 * target.sms""",
            "wanted_splits": f"""
                1 if $vectors <= {longest_whole} else
                min($spread, $max_cluster) if $prefers_cluster else
                target.sms // $rows if $has_block_for_each_sm else $spread""",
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
        lets = {}
        if self._holds:
            is_large = "$rows * $vectors >= 2**22"
            shallowest = "2 if $partial_count else 1"
            wants_large_blocks = "false"
            is_long = "$is_large and $vectors > 1024 or $splits > 1"
            if self._passes.merges_rows_slowly and not self._passes.element_stores:
                is_long += " or not $aligned"
            deepest = f"{vectors} if {is_long} else {min(vectors, _LEAN_VECTORS)}"
        else:
            # A thread that has more vectors than it loads at a time waits for each batch in turn.
            # A short row's lanes are rounded up to a power of two, so they get fewer than these.
            is_large = "$rows * $vectors > 3 * 2**20"
            shallowest = "4 if $splits > 1 else 2"
            # With more than two vectors in each thread, these blocks could share an SM.
            wants_large_blocks = "$has_block_for_each_sm and $splits > 1"
            short_odd_depth = "(4 if $rows * $vectors <= 2**19 else 6)"
            if self._passes.merges_rows_slowly:
                short_odd_depth = "12"
            deepest = f"""
                (min(6, {vectors}) if $aligned else {short_odd_depth}) if $vectors <= 128 else
                ({vectors} if $aligned else 4) * (2 if $takes_two_batches else 1)"""
            longest_odd_batch = 3072 if self._is_mere_in_words else 2048
            lets["takes_two_batches"] = f"""
                $is_large and not $aligned or $splits == 1 and $rows > target.sms
                and $vectors > ({512 * vectors} if $aligned else {longest_odd_batch})"""
        return {
            "is_large": is_large,
            **lets,
            # With `room` lanes for each row, the next kernel's blocks fit beside these and start
            # early. If only some did, the others would crowd onto the first SMs to finish.
            "sm_rows": "max(1, cdiv($rows, target.sms))",
            "share": f"""
                1024 if 2 * $rows <= target.sms else
                max(1, {768 if self._holds else 512} // $sm_rows)""",
            "room": "prev_pow2($share) if $share < 32 else $share // 32 * 32",
            "depth": f"""
                2 if {wants_large_blocks} else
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
        short = self._short
        return {
            **self._depth_lets(),
            **(short.narrow_lets() if short else {"wants_narrow": "false"}),
            "is_single": self._is_single(),
            **(short.lane_lets() if short else {"is_short": "false", "short_lanes": "1"}),
            "needed": f"""
                cdiv($cols, {_SINGLE_ITEMS}) if $is_single else
                cdiv($part_vectors, $depth) if $part_vectors > {in_one_warp}
                else min(32, cdiv($part_vectors, $depth))""",
            "whole_warps": f"""
                round_up($needed if $is_single else min($needed, {self._most_lanes()}), 32)""",
            "wanted_lanes": f"""
                $short_lanes if $is_short else
                next_pow2(max($needed, {self._least_lanes()})) if $needed <= 32 else
                {self._uncrowded_warps()}""",
            "lanes": "$wanted_lanes",  # [reduction] may limit it.
            "singly": f"$is_single and $cols <= $lanes * {_SINGLE_ITEMS}",
            **(short.kernel_lets() if short else {"short": "false", "rows_per_thread": "1"}),
        }

    def _uncrowded_warps(self) -> str:
        """Return the lanes that either leave room for the next kernel, or else fill the SMs.

        A light reduction of one input has so little to do that it can take fewer lanes, and a mere
        sum or extreme of words can also take more.
        """
        is_light = self._passes.is_light_reduction and len(self._passes.held_inputs) == 1
        if not is_light or self._holds or self._choices.has_fixed_order:
            return "$whole_warps"
        sm_threads, filling = _LIGHT_THREADS, "$whole_warps"
        if self._is_mere_in_words:
            sm_threads = _MERE_THREADS
            filling = "clamp(round_up(1150 * target.sms // $rows, 32), $whole_warps, 768)"
        return f"""
            $whole_warps if $aligned or $is_single or $splits > 1
            or not $rows <= {sm_threads} // $whole_warps * target.sms < 2 * $rows else
            {filling} if $rows * $vectors > 3 * 2**17 else
            clamp({sm_threads * 5 // 12} * target.sms // $rows // 32 * 32, 32, 1024)"""

    def _least_lanes(self) -> str:
        if self._choices.has_fixed_order:
            return "32 if $splits > 1 else 1"
        # Eight lanes load a whole cache line. Four would also store many sectors in halves if a
        # row has an odd number of vectors.
        needs_eight = "$vectors > 20"
        if self._passes.element_stores:
            needs_eight += " or $vectors > 9 and $vectors % 2 == 1"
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
        if self._passes.only_reduces_rows:
            # Many rows get small blocks, which lose less time in their merges. If each SM has only
            # a long row or two, they get the `room`, so that the next kernel's spread evenly.
            return """
                1024 if $rows * $splits <= target.sms else 512 if $splits > 1 else
                (256 if $sm_rows >= 16 and $vectors <= 8192 else 512) if $is_large else
                ($room if $aligned else 512) if $sm_rows <= 2 and $takes_two_batches else 1024"""
        return "clamp(prev_pow2(max(1, 1024 * target.sms // max(1, $rows * $splits))), 128, 1024)"

    def _is_single(self) -> str:
        """Return whether a thread takes single elements in place of vectors.

        That is quicker in a small array whose rows are not aligned, since their ends then need no
        care.
        """
        if not self._has_single_kernel:
            return "false"
        return f"""
            not ($aligned or $wants_narrow) and $splits == 1 and 0 < $cols <= {1024 * _SINGLE_ITEMS}
            and $rows * next_pow2(cdiv($cols, {_SINGLE_ITEMS})) <= 2**17"""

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
        launches = [
            _launch(kernel, when)._replace(smem=smem)
            for kernel, when, smem in (self._short.kernels() if self._short else [])
        ]
        if self._has_single_kernel:
            single = _kernel("single_rows", 1, _SINGLE_ITEMS, aligned=True, holds=True)
            launches.append(_launch(single, "$singly"))
        looped = _kernel("looped_rows", width, self._odd_vectors, aligned=False, holds=False)
        if self._holds:
            launches += self._held_launches()
            launches.append(_launch(looped, "not ($short or $held)"))
        elif self._only_loops:
            launches.append(_launch(looped, "true"))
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

    def _notes(self) -> Notes:
        passes = self._passes
        notes = [
            *(self._short.notes() if self._short else []),
            ("not $short and $splits == 1", "each row gets {$lanes} threads of one block"),
            (
                "$splits > 1",
                "each row gets {$splits} blocks of {$lanes} threads, {$chunk} elements apiece",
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
                    "$held or $short and not $staged" if self._short else "$held",
                    f"a row stays in registers for its {passes.count} passes",
                ),
                (
                    "not ($held or $short)",
                    f"a row is loaded again for each of its {passes.count} passes, since its"
                    " threads do not hold it",
                ),
            ]
            why_split = "a row is too long for one block, or " + why_split
        if passes.merges:
            notes += [*split_notes(self._choices, why_split), LATE_START_NOTE]
        return notes


def _kernel(name: str, width: int, vectors: int, aligned: bool, holds: bool) -> Kernel:
    tile = f"{width}, {vectors}, {aligned}, {holds}".lower()
    return Kernel(
        name, f"run_rows<kb::RowTile<{tile}>>", "RowSchedule", "1024, 1", "compute_rows.cuh"
    )


def _launch(kernel: Kernel, when: str, merges_before: int = 0, is_split: bool = True) -> Launch:
    parts = "$splits" if is_split else "1"
    names = ("rows", "cols", "chunk", "rows_per_thread", "merge", "partial_count")
    schedule = {name: f"${name}" for name in names}
    schedule |= {"is_dense": "$dense", "parts": parts, "merges_before": str(merges_before)}
    if not merges_before:
        schedule |= PREFETCH_MEMBERS | NEXT_START_MEMBERS | {"is_brief": "$is_brief"}
    elif not is_split:
        schedule["is_brief"] = "true"
    grid = f"cdiv($rows, $block_rows * $rows_per_thread) * {parts}"
    lanes = "$lanes" if is_split else "min(round_up(cdiv($splits, 4), 32), $lanes)"
    cluster = "$splits if $finish == 'cluster' else 1"
    return Launch(kernel, when, grid, (lanes, "$block_rows"), schedule, cluster)
