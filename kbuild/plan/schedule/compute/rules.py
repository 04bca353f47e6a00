"""How a stage is spread over the GPU, as planning expressions and the kernels that they choose.

The modules that end in `_rules.py` have the rules themselves, and docs/compute-schedules.md gives
their reasons. In them `$name` is one of the stage's lets. The lowering gives `$cols`, `$aligned`,
`$dense`, and either `$rows` or, down columns, `$groups` and `$length`. It gives `$aligned_pairs`
and `$has_small_strides` to the stages whose kernels need those.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kbuild.base.errors import Location
from kbuild.plan.schedule.compute.passes import Passes

FINISHES = ("second-kernel", "last-block", "cluster")  # as in kb::Merge, where 0 is no split


class Choices(NamedTuple):
    """What the recipe, the lock or --set has decided in place of the rules."""

    lets: Mapping[str, str]  # These replace the rules' `splits`, `lanes` or `threads`.
    places: Mapping[str, Location]  # where the recipe gives each of those
    finish: str = "auto"
    unroll: int | None = None  # the vectors that a thread loads at a time
    # If so, the order of a sum depends on the reduced axis and these choices, and on nothing else.
    has_fixed_order: bool = False

    @property
    def are_in_recipe(self) -> bool:
        """Whether the recipe itself gives some lets or an `unroll`, so no knob can undo them."""
        return bool(self.places or self.unroll)

    @property
    def shapes_the_grid(self) -> bool:
        """Whether they give lanes or a split, which rules out the kernels that have neither."""
        return "lanes" in self.lets or "splits" in self.lets


class Kernel(NamedTuple):
    name: str
    call: str  # the function of the engine's headers
    schedule: str  # the type of its second argument
    bounds: str
    header: str


class Launch(NamedTuple):
    kernel: Kernel
    when: str
    grid: str
    block: tuple[str, str]
    schedule: Mapping[str, str]
    cluster: str = "1"
    smem: str = "0"


class Limit(NamedTuple):
    """A condition on one of the choices."""

    let: str
    test: str
    message: str


Notes = list[tuple[str, str]]  # a condition, and what `kbuild plan` says when it holds


class Rules(NamedTuple):
    lets: dict[str, str]
    limits: list[Limit]
    notes: Notes
    launches: list[Launch]
    partials: list[str]  # the shape of the partial results in scratch
    arrivals: str  # how many counters it has


class Shortcut(NamedTuple):
    """Kernels in which no threads share a row. They take some shapes from a stage's other ones."""

    when: str  # the let that says whether they take this shape
    threads: str
    blocks: str
    lets: dict[str, str]
    notes: Notes
    launches: list[Launch]

    def ahead_of(self, general: Rules) -> Rules:
        """Return rules that fall back to the `general` ones, whose grid is then the shortcut's."""
        grid = {
            "wanted_splits": "1",
            "wanted_lanes": "1",
            "block_rows": self.threads,
            "blocks": self.blocks,
        }
        lets = overridden(general.lets | self.lets, self.when, grid)
        notes = [(f"not {self.when} and ({when})", note) for when, note in general.notes]
        launches = [
            each._replace(when=f"not {self.when} and ({each.when})") for each in general.launches
        ]
        return general._replace(
            lets=lets, notes=self.notes + notes, launches=self.launches + launches
        )


def overridden(lets: dict[str, str], when: str, values: Mapping[str, str]) -> dict[str, str]:
    """Return lets that have these `values` if `when` holds, and otherwise those that they had."""
    return lets | {name: f"{value} if {when} else {lets[name]}" for name, value in values.items()}


def is_power_of_two(name: str, most: int) -> str:
    return f"(1 <= {name} <= {most} and {name} == next_pow2({name}))"


def _element_bytes(passes: Passes) -> int:
    """Return the size of one element of each of the inputs that rows do not share."""
    own_inputs = [name for name in passes.vector_inputs if not passes.is_shared(name)]
    return max(1, sum(passes.program.buffers[name].dtype.size for name in own_inputs))


def bulk_prefetch_lets(passes: Passes, rows: str) -> dict[str, str]:
    """Return the lets of kb::EarlyPrefetch's bulk. They need `$blocks`.

    The memory idles for about a microsecond between two kernels, which is time for a few megabytes.
    Any more would only compete with the loads, unless it is the whole of the inputs.
    """
    element_bytes = _element_bytes(passes)
    most_whole = (4 if passes.domain.down else 6) * 2**20 // element_bytes
    most_of_more = (8 if passes.element_stores else 5) * 2**19 // element_bytes
    return {
        "bulk_elements": f"""
            0 if arch < 90 or not $dense else
            {rows} * $cols if {rows} * $cols <= {most_whole} else {most_of_more}""",
        "bulk_share": "round_up(cdiv($bulk_elements, clamp($blocks, 1, 2 * target.sms)), 64)",
    }


def prefetch_lets(passes: Passes, rows: str) -> dict[str, str]:
    """Return all the lets of kb::EarlyPrefetch. They also need `$lanes` and `$block_rows`."""
    most_bytes = 2**25 if passes.count > 1 else 2**22 + 2**21
    most_vectors = most_bytes // max(4, 4 * passes.held_registers)
    return {
        "early_blocks": f"""
            1024 * target.sms // max(1, $lanes * $block_rows)
            if arch >= 90 and {rows} * $vectors <= {most_vectors} else 0""",
        **bulk_prefetch_lets(passes, rows),
    }


BULK_PREFETCH_MEMBERS = {
    "prefetch.bulk_elements": "$bulk_elements",
    "prefetch.bulk_blocks": "cdiv($bulk_elements, max(1, $bulk_share))",
    "prefetch.bulk_share": "$bulk_share",
}
PREFETCH_MEMBERS = {"prefetch.blocks": "$early_blocks", **BULK_PREFETCH_MEMBERS}
NEXT_START_MEMBERS = {"next.is_late": "$starts_next_late"}
LATE_START_NOTE = (
    "$starts_next_late",
    "an SM has room for only some of the next kernel's blocks, so those wait for this one's loads",
)


def is_crowded(passes: Passes, rows: str, threads: str, sm_threads: str = "1024") -> str:
    """Return whether a launch of `$blocks` gains from a late kb::NextStart.

    An SM holds 1024 threads of a kernel that takes 64 registers. So a launch of somewhat over half
    as many leaves room for only a part of the next. A small array gains more from its prefetch.
    """
    room = f"{sm_threads} // max(1, {threads}) * target.sms"
    return f"""
        10 * $blocks <= 8 * ({room}) < 16 * $blocks
        and {rows} * $cols > {5 * 2**20 // _element_bytes(passes)}"""


def split_lets(choices: Choices, may_use_last_block: bool = True) -> dict[str, str]:
    """Return the lets that say how a reduction is split and merged.

    They need `$wanted_splits`, and `$prefers_cluster`.
    """
    finish = repr(choices.finish)
    if choices.finish == "auto" and choices.has_fixed_order:
        finish = "'second-kernel'"  # Every card has this one.
    elif choices.finish == "auto" or (choices.finish == "last-block" and not may_use_last_block):
        finish = "'cluster' if $prefers_cluster and $splits <= $max_cluster else 'second-kernel'"
    codes = (f"{code} if $finish == {name!r} else " for code, name in enumerate(FINISHES, 1))
    is_cluster = choices.finish == "cluster"
    return {
        "max_cluster": "min(8, target.max_cluster) if arch >= 90 else 1",
        "splits": "min($wanted_splits, $max_cluster)" if is_cluster else "$wanted_splits",
        "finish": f"'none' if $splits == 1 else {finish}",
        "merge": f"{''.join(codes)}0",
        "partial_count": "$splits if $finish in ('second-kernel', 'last-block') else 0",
    }


def split_limits(choices: Choices, blocks: str) -> list[Limit]:
    limits = [
        Limit("splits", "$splits >= 1", "`split` must be at least 1, and is {$splits}"),
        Limit(
            "splits",
            "$finish != 'cluster' or $splits <= $max_cluster",
            "a cluster cannot merge {$splits} splits: here it has at most {$max_cluster} block(s)",
        ),
        Limit(
            "threads",
            f"{is_power_of_two('$threads', 1024)} and $threads >= 32",
            "`threads` must be a power of two from 32 to 1024, and is {$threads}",
        ),
    ]
    if "splits" in choices.lets and not choices.has_fixed_order:
        # This keeps the tuner from timing absurd splits.
        message = f"a split of {{$splits}} is too fine: it makes {{{blocks}}} blocks"
        limits.append(Limit("splits", f"$splits == 1 or {blocks} <= 256 * target.sms", message))
    return limits


def split_notes(choices: Choices, why_split: str) -> Notes:
    if choices.has_fixed_order:
        reason = ("true", "the recipe fixes the split at {$splits}")
    elif "splits" in choices.lets:
        reason = ("true", "the lock or --set gives a split of {$splits}")
    else:
        reason = ("$splits > 1", f"split, because {why_split}")
    return [
        reason,
        ("$finish == 'second-kernel'", "the next kernel merges the partial results"),
        ("$finish == 'last-block'", "the last block to finish merges the partial results"),
        ("$finish == 'cluster'", "a cluster merges the partial results through shared memory"),
    ]
