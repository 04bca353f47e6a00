"""How a reduction is spread over the GPU, as planning expressions.

`$name` stands for `reduction.name`. The rules may use `$outer`, `$length`, `$inner`, `$width`
(elements in a 16-byte load), `$unroll` (loads in flight per thread) and `$max_cluster`.

With a fixed split, `$threads` and `$lanes` depend on the reduced axis alone. They decide the
order of a sum, so its bits must not change with the number of rows or columns beside it.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    lets: dict[str, str]
    fixed: dict[str, str]  # what replaces some of `lets` when the recipe fixes the split
    notes: list[tuple[str, str]]  # a condition, and what `kbuild plan` says when it holds


ROWS = Rules(
    lets={
        "loads": "cdiv($length, $width)",
        "tiles": "$outer",
        "wanted": "1 if $outer >= 2 * target.sms else"
        " min(4 * target.sms // max($outer, 1), $loads // (512 * $unroll))",
        "chunk": "round_up(cdiv($length, $splits), 8 * $width)",
        "work": "cdiv(cdiv($length, $splits), $width * $unroll)",
        "lanes": "clamp(next_pow2($work), 1, 32)",
        "per_warp": "$splits == 1 and $work <= 32",
        "threads": "256 if $per_warp else clamp(next_pow2($work), 32, 256)",
        "blocks": "cdiv($outer * $lanes, $threads) if $per_warp else $outer * $splits",
        "slots": "$threads // 32",
        "held": "1",
    },
    fixed={},
    notes=[
        (
            "$per_warp",
            "rows of {$length} are short, so they share warps: {$lanes} lane(s) per row",
        ),
        (
            "$splits == 1 and not $per_warp",
            "a block of {$threads} threads per row",
        ),
        ("$splits > 1", "{$splits} blocks of {$threads} threads per row, {$chunk} elements each"),
    ],
)

COLUMNS = Rules(
    lets={
        "packs": "$outer * cdiv($inner, $width)",
        "lanes": "min(next_pow2($packs), max(8, 256 // next_pow2(cdiv($length, $unroll))))",
        "threads": "256",
        "tiles": "cdiv($packs, $lanes)",
        "wanted": "1 if $tiles >= 2 * target.sms else"
        " min(4 * target.sms // max($tiles, 1), $length * $lanes // (512 * $unroll))",
        "chunk": "cdiv($length, $splits)",
        "blocks": "$tiles * $splits",
        "slots": "$threads // max($lanes, 32)",
        "held": "$lanes * $width",
    },
    fixed={"lanes": "8"},
    notes=[
        (
            "true",
            "{$tiles} tile(s) of {$held} columns; {$splits} block(s) of {$threads} threads"
            " per tile, {$chunk} rows each",
        ),
    ],
)

# A block counts its elements in 32 bits, so very long axes are split whatever else holds.
AUTO_SPLITS = "max(1, cdiv($length, 2**30), $wanted)"
AUTO_CLUSTER_SPLITS = "clamp($wanted, 1, $max_cluster)"
AUTO_FINISH = "'last-block'"

AUTO_NOTES = [
    ("$splits > 1", "split, because {$tiles} block(s) would leave most of {target.sms} SMs idle"),
    (
        "$splits == 1 and $blocks >= target.sms",
        "not split: {$blocks} blocks cover {target.sms} SMs",
    ),
    (
        "$splits == 1 and $blocks < target.sms",
        "not split: merging parts of an axis of {$length} would cost more than it saves",
    ),
]
FIXED_NOTES = [("true", "the recipe fixes the split at {$splits}")]
FINISH_NOTES = [
    ("$finish == 'second-kernel'", "a second kernel merges the partial results"),
    ("$finish == 'last-block'", "the last block to finish merges the partial results"),
    ("$finish == 'cluster'", "a cluster merges the partial results through shared memory"),
]
