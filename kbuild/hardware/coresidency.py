"""Whether a kernel's blocks can start on an SM that holds another kernel's.

An SM divides its memory between L1 and shared memory only while it is idle. The first kernel sets
the division, and a second starts beside it only if it accepts that. The driver's rules are not
documented: these were fitted on an H100, to tests/support/recorded/sharing-fit.csv.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from kbuild.hardware.occupancy import (
    PARTITIONS,
    RESERVED_SHARED,
    BlockResources,
    occupancy,
    share_of,
    step_for,
)
from kbuild.hardware.target import Target

MEASURED_ARCH = 90
_KB = 1024
_MOST_HEADROOM = 132 * _KB


@dataclass(frozen=True)
class SharedSizes:
    """A kernel's view of the size of shared memory. A set has the values that it may be."""

    chosen: frozenset[int]  # on an idle SM
    least: int  # that it accepts on a busy one
    most: frozenset[int]


def shared_sizes(demand: BlockResources, target: Target) -> SharedSizes:
    blocks, each = occupancy(replace(demand, carveout=None), target).blocks, demand.allocated_shared
    own, needed = each - RESERVED_SHARED, blocks * each

    def stepped(*sizes: int) -> frozenset[int]:
        return frozenset(step_for(size, target) for size in sizes)

    # A kernel with no shared memory still gets some, unless very few of its blocks fit.
    spare = [8 * _KB] if blocks == 1 else [16 * _KB, 32 * _KB] if blocks <= 4 else [32 * _KB]
    if demand.carveout is None:
        # It insists on room for its full occupancy, and takes about twice that if it can.
        doubled = (2 * needed + 1, needed + blocks * own)
        sizes = [max(needed, min(size, _MOST_HEADROOM)) for size in doubled] if own else spare
        return SharedSizes(stepped(*sizes), step_for(needed, target), stepped(target.shared_per_sm))
    asked = max(share_of(demand.carveout, target), each)
    # The percentage counts the kernel's own bytes, and each block's reserved ones come on top.
    chosen = stepped(*(max(asked, size) for size in ([asked // own * each] if own else spare)))
    return SharedSizes(chosen, step_for(min(asked, needed), target), chosen)


@dataclass(frozen=True)
class CoresidencyAnswer:
    shares: bool | None  # None if the model cannot tell
    reason: str


def _kb(sizes: frozenset[int] | int) -> str:
    listed = sorted(sizes) if isinstance(sizes, frozenset) else [sizes]
    return " or ".join(str(size // _KB) for size in listed) + " KB"


def _lacking(first: BlockResources, held: int, second: BlockResources, target: Target) -> str:
    """What one block of `second` lacks beside `held` of `first`, whatever the setting."""
    warps, most = held * first.warps, target.threads_per_sm // 32
    if held >= occupancy(first, target).limits["blocks"]:
        return "block slots"
    if warps + second.warps > most:
        return f"warps: {warps} + {second.warps} is over {most}"
    if (size := held * first.allocated_shared + second.allocated_shared) > target.shared_per_sm:
        return f"shared memory: {size} bytes is over {target.shared_per_sm}"
    # Warps are dealt evenly to the partitions, and the odd ones where there is most room.
    room = target.registers_per_sm // PARTITIONS
    used = max(
        (warps + part) // PARTITIONS * first.warp_registers
        + (second.warps + PARTITIONS - 1 - part) // PARTITIONS * second.warp_registers
        for part in range(PARTITIONS)
    )
    return f"registers: {used} is over the {room} of a quarter of an SM" * (used > room)


def predict(
    first: BlockResources, held: int, second: BlockResources, target: Target
) -> CoresidencyAnswer:
    """For an SM that holds `held` blocks of `first`. The reason calls them {first} and {second}."""
    if lack := _lacking(first, held, second, target):
        return CoresidencyAnswer(
            False, f"beside {held} block(s) of {{first}}, {{second}} lacks {lack}"
        )
    if target.arch.number != MEASURED_ARCH:
        reason = (
            f"their resources fit, but the driver's rules are known only for sm_{MEASURED_ARCH}"
        )
        return CoresidencyAnswer(None, reason)
    sizes, accepted = shared_sizes(first, target).chosen, shared_sizes(second, target)
    together = held * first.allocated_shared + second.allocated_shared
    outcomes = {
        max(accepted.least, together) <= size <= most
        for size, most in itertools.product(sizes, accepted.most)
    }
    reason = f"{{first}} sets the SM to {_kb(sizes)} of shared memory, and "
    if len(outcomes) == 1 and accepted.least <= max(sizes) < together:
        return CoresidencyAnswer(False, reason + f"their blocks need {together} bytes")
    if second.carveout is None:
        reason += f"{{second}} wants at least {_kb(accepted.least)}, for its full occupancy"
    elif accepted.most == {accepted.least}:
        reason += f"{{second}} takes only {_kb(accepted.least)} at {second.carveout}%"
    else:
        span = f"{accepted.least // _KB} to {_kb(accepted.most)}"
        reason += f"{{second}} takes {span} at {second.carveout}%"
    return CoresidencyAnswer(outcomes.pop() if len(outcomes) == 1 else None, reason)
