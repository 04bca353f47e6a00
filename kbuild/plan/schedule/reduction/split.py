"""How a reduction is spread over the GPU, as planning expressions.

`$name` stands for `reduction.name`. The rules may use `$outer`, `$length`, `$inner`, `$width`
(elements in a 16-byte load), `$unroll` (loads in flight per thread) and `$max_cluster`. Their
constants come from sweeps on Hopper; docs/reductions.md gives the reasons.

The rules define these, beside some intermediate values:

    tiles        rows, or groups of neighbouring columns: the blocks that there are with no split
    covers_gpu   whether those blocks already keep every SM busy
    wanted       the split that suits the shape
    chunk        the elements of the reduced axis that one block takes
    lanes        the threads that share a short row, or that lie across a tile's columns
    per_warp     whether rows are so short that a warp takes one or more (only for rows)
    threads      the block's size
    blocks       the grid's size
    held         the results that one block computes
    slots        the partial results that a block keeps in shared memory for each of those
    merge_lanes  the results that one block of the merge kernel computes

With a fixed split, `$threads` and the lanes depend on the reduced axis alone. They decide the order
of a sum, and its bits must not change with the number of rows or columns beside it.
"""

from __future__ import annotations

from typing import NamedTuple

# In the order of kb::Finish, where 0 stands for no split.
FINISHES = ("second-kernel", "last-block", "cluster")

Notes = list[tuple[str, str]]  # a condition, and what `kbuild plan` says when it holds


class SplitRules(NamedTuple):
    lets: dict[str, str]
    lets_for_fixed_split: dict[str, str]  # these replace some of `lets`
    notes: Notes


ROWS = SplitRules(
    lets={
        "tiles": "$outer",
        "loads": "cdiv($length, $width)",
        "covers_gpu": (
            "10 * $tiles >= 9 * target.sms and ($loads < 2**17 or $tiles >= 8 * target.sms)"
        ),
        # Whole batches of loads for blocks of 512, and about 16 blocks for each SM.
        "batches": "cdiv($loads, 512 * $unroll)",
        "wanted": "1 if $covers_gpu or $loads <= 8192"
        " else cdiv($batches, max(1, cdiv($batches * $tiles, 16 * target.sms)))",
        "chunk": "round_up(cdiv($length, $splits), 32 * $width)",
        "work": "cdiv($chunk, $width * $unroll)",
        "per_warp": "$splits == 1 and $work <= 64",
        "lanes": "min(32, prev_pow2(max($loads // $unroll, min(4, 2 * $loads // $width))))",
        "threads": "128 if $per_warp else"
        " clamp(next_pow2($work), 32, 1024 if $splits == 1 and $tiles <= target.sms else 512)",
        "blocks": "cdiv($outer * $lanes, $threads) if $per_warp else $tiles * $splits",
        "held": "1",
        "slots": "$threads // 32",
        "merge_lanes": "1",
    },
    lets_for_fixed_split={"threads": "128 if $per_warp else clamp(next_pow2($work), 32, 512)"},
    notes=[
        ("$per_warp", "rows of {$length} are short, so each gets {$lanes} lane(s) of a warp"),
        ("$splits == 1 and not $per_warp", "each row gets a block of {$threads} threads"),
        (
            "$splits > 1",
            "each row gets {$splits} blocks of {$threads} threads, {$chunk} elements apiece",
        ),
    ],
)

COLUMNS = SplitRules(
    lets={
        "packs": "$outer * cdiv($inner, $width)",
        "lanes": "min(next_pow2($packs), max(2 * $width, 8, 256 // next_pow2(cdiv($length, 32))))",
        "tiles": "cdiv($packs, $lanes)",
        "is_large": "$packs * $length >= 2**24",
        "covers_gpu": "$tiles >= 8 * target.sms if $is_large else 10 * $tiles >= 9 * target.sms",
        # Whole batches of loads for blocks of 256: one wave of them, or many for a large input.
        "batches": "cdiv($length * $lanes, 256 * $unroll)",
        "goal": "16 * target.sms // (1 if $is_large else $unroll)",
        "wanted": "1 if $covers_gpu or $batches <= 4"
        " else cdiv($batches, cdiv($batches, max(1, $goal // max($tiles, 1))))",
        "chunk": "cdiv($length, $splits)",
        "threads": "512 if $splits == 1 and $tiles <= target.sms and $batches > 1 else 256",
        "blocks": "$tiles * $splits",
        "held": "$lanes * $width",
        "slots": "$threads // max($lanes, 32)",
        "merge_lanes": "32 if $splits <= 16 else 8 if $splits <= 128 else 4",
    },
    lets_for_fixed_split={"lanes": "8", "threads": "256"},
    notes=[
        (
            "true",
            "each of {$tiles} tile(s) of {$held} columns gets {$splits} block(s) of {$threads}"
            " threads, {$chunk} rows apiece",
        ),
    ],
)

# A block counts its elements in 32 bits, so very long axes are split whatever else holds.
AUTO_SPLITS = "max(1, cdiv($length, 2**30), $wanted)"
AUTO_CLUSTER_SPLITS = "clamp($wanted, 1, $max_cluster)"
AUTO_FINISH = "second-kernel"
# A condition and its message, which keep the tuner from timing absurd splits.
WORTH_TRYING = (
    "$splits == 1 or ($splits <= $length and $blocks <= 256 * target.sms)",
    "a split of {$splits} is too fine: it makes {$blocks} blocks, on an axis of {$length}",
)

AUTO_NOTES: Notes = [
    ("$splits > 1", "split, because {$tiles} block(s) cannot keep {target.sms} SMs busy"),
    ("$splits == 1 and $covers_gpu", "not split: there is already work for all {target.sms} SMs"),
    (
        "$splits == 1 and not $covers_gpu",
        "not split: merging parts of an axis of {$length} would cost more than it saves",
    ),
]
FIXED_NOTES: Notes = [("true", "the recipe fixes the split at {$splits}")]
TUNED_NOTES: Notes = [("true", "the lock or --set gives a split of {$splits}")]
FINISH_NOTES: Notes = [
    ("$finish == 'second-kernel'", "a second kernel merges the partial results"),
    ("$finish == 'last-block'", "the last block to finish merges the partial results"),
    ("$finish == 'cluster'", "a cluster merges the partial results through shared memory"),
]
