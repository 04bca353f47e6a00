"""The rules for a stage that works along rows. Its kernels are those of compute_rows.cuh."""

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

_SHORT_ITEMS = 8  # the single elements that a thread takes from each short row that is not aligned
_SHORT_VECTORS = 2  # and the vectors, from one that is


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

        # These are the most short rows that a thread takes, if they are aligned and if not.
        most = 2 if self._holds else 4
        self._aligned_rows = max(1, passes.vectors_within(_SHORT_VECTORS * most) // _SHORT_VECTORS)
        sizes = (passes.program.buffers[name].dtype.size for name in passes.held_inputs)
        widths = (max(1, size // 4) for size in sizes)
        widest_value = max((each.value_bytes // 4 for each in passes.row_reducers), default=1)
        self._odd_rows = max(1, 32 // (_SHORT_ITEMS * max(sum(widths), widest_value)))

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
                {self._aligned_rows} if $aligned else {self._odd_rows}) if $short else 1""",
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
        lets = {
            "covers_gpu": """
                10 * $rows >= 8 * target.sms and ($vectors < 2**17 or $rows >= 8 * target.sms)""",
            "goal": "target.sms * (8 if $rows * $vectors > 2**24 else 4)",
            "spread": """
                max(1, cdiv($cols, 2**30),
                1 if $covers_gpu else min(cdiv($vectors, 1024), $goal // max(1, $rows)))""",
        }
        if not self._holds:
            return lets | {
                # A cluster saves a launch, but a GPU holds fewer blocks when they are in clusters.
                "prefers_cluster": """
                    $max_cluster > 1 and $rows * $vectors <= 700_000
                    and ($vectors <= 3072 * $max_cluster or $rows * $max_cluster >= target.sms)""",
                "wanted_splits": """
                    1 if $vectors <= 2048 else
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
        # each element of its ends, which a large array does better without.
        least = f"""
            32 if $splits > 1 else (8 if $vectors > 20 else 4) if $aligned else
            4 if $depth >= 4 else {2 * width}"""
        # One warp needs no barrier, but it would wait for a weight's vectors one after another.
        loads_late = passes.held_inputs != passes.vector_inputs
        in_one_warp = f"32 * min({2 if loads_late else '5 if $aligned else 4'}, {vectors})"
        most = "clamp(prev_pow2(max(1, 1024 * target.sms // max(1, $rows * $splits))), 128, 1024)"
        if self._holds:
            fits = f"$part_vectors <= {1024 * vectors}"
            most = f"max(512, cdiv($part_vectors, {vectors})) if {fits} else 512"
        if self._choices.has_fixed_order:
            depth, least, most = str(vectors), "32 if $splits > 1 else 1", "512"
        # Neighbouring lanes must store neighbouring elements, or a sector is written several times.
        least_short = "1"
        if passes.element_stores:
            least_short = f"2 if $cols > ({width} if $aligned else 4) else 1"
        is_short = (
            "$splits == 1 and $cols <= $short_items * (4 if $aligned else 16 if $depth < 4 else 8)"
        )
        return {
            "depth": depth,
            "short_items": f"{_SHORT_VECTORS * width} if $aligned else {_SHORT_ITEMS}",
            "is_short": is_short if self._has_short_kernels else "false",
            "needed": f"""
                cdiv($part_vectors, $depth) if $part_vectors > {in_one_warp}
                else min(32, cdiv($part_vectors, $depth))""",
            "wanted_lanes": f"""
                next_pow2(max({least_short}, cdiv($cols, $short_items))) if $is_short else
                next_pow2(max($needed, {least})) if $needed <= 32 else
                round_up(min($needed, {most}), 32)""",
            "lanes": "$wanted_lanes",
            "short": "$is_short and $lanes <= 32 and $cols <= $lanes * $short_items",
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

        def short_kernel(name: str, tile: str) -> Kernel:
            return Kernel(name, f"run_short_rows<{tile}>", "RowSchedule", "256, 3")

        launches = []
        if self._has_short_kernels:
            tile = f"{width}, {_SHORT_VECTORS}, {self._aligned_rows}, true"
            launches.append(_launch(short_kernel("short_rows", tile), "$short and $aligned"))
            odd = short_kernel("short_odd_rows", f"{_SHORT_ITEMS}, 1, {self._odd_rows}, false")
            launches.append(_launch(odd, "$short and not $aligned"))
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
            ("$short and not $aligned", "the rows are not aligned, so their elements move singly"),
            ("not $short and not $aligned", "the rows are not aligned, so some loads are narrow"),
        ]
        why_split = "{$rows} row(s) cannot keep {target.sms} SMs busy"
        if self._holds:
            notes += [
                ("$held or $short", f"a row stays in registers for its {passes.count} passes"),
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
    schedule |= {"parts": parts, "merges_before": str(merges_before)}
    schedule["early_blocks"] = "0" if merges_before else "$early_blocks"
    grid = f"cdiv($rows, $block_rows * $rows_per_thread) * {parts}"
    lanes = "$lanes" if is_split else "min(round_up(cdiv($splits, 4), 32), $lanes)"
    cluster = "$splits if $finish == 'cluster' else 1"
    return Launch(kernel, when, grid, (lanes, "$block_rows"), schedule, cluster)
